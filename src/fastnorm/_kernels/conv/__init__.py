"""3-D convolutions. Two kernels serve all six passes: each convolution is the other's input gradient.

Both are products with a patch matrix that is never built. Its rows are (channel, tap) and its columns are positions,
and each row is a stretch of a slab that `slab.py` describes. Vectors run along the positions, so any number of
channels fills them, and nothing is transposed on the way in or out.
"""
