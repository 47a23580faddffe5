"""3-D convolutions. The same kernels serve all six passes: each convolution is the other's input gradient.

All are products with a patch matrix that is never built. Its rows are (channel, tap) and its columns are positions,
and each row is a stretch of a slab that `slab.py` describes. Vectors run along the positions, so any number of
channels fills them, and nothing is transposed on the way in or out.
"""
