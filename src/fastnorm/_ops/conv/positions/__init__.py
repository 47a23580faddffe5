"""Vectors along positions. Any number of channels fills them, and channels-first data needs no transposing.

The patch matrix is the right operand. Its rows are (channel, tap), and each is a contiguous range of a slab.
"""
