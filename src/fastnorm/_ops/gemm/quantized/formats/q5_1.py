"""GGUF's Q5_1: blocks of 32 codes of 5 bits, with a float16 scale and minimum."""

from fastnorm._ops.gemm.quantized.format import Format
from fastnorm._ops.gemm.quantized.parts import Numbers, Plane
from fastnorm._simd.element import FLOAT16


class Q5WithMinimum(Format):
    name, has_offsets = "q5_1", True
    stored_zero = 16  # about which a block's sums fit in 16 bits
    parts = Numbers(FLOAT16), Numbers(FLOAT16), Plane(1, lowest=4), Plane(4, run=16)


FORMAT = Q5WithMinimum()
