"""Vectors along output channels, on a filter packed in panels. Channels-last data needs no transposing.

The patch matrix is the left operand. Its element [position, k] lies at rows[position] + offsets[k] in a slab of pixels,
where k runs through (channel, tap). The weight's gradient is the same product with the two tables exchanged.
"""
