"""Convolutions of 1 to 3 axes. All are planned as 3-D, and each convolution is the other's input gradient.

All are products with a patch matrix that is never built: its elements are read from a slab, a cache-sized copy of the
input. Vectors run either along `positions` or along output `channels`, and `method_plan.py` chooses.
"""
