"""GGUF's Q5_0: blocks of 32 integers from -16 to 15 with a float16 scale."""

from fastnorm._ops.gemm.quantized.format import Format
from fastnorm._ops.gemm.quantized.parts import Numbers, Plane
from fastnorm._simd.element import FLOAT16


class Q5(Format):
    name, stored_zero = "q5_0", 16
    parts = Numbers(FLOAT16), Plane(1, lowest=4), Plane(4, run=16)


FORMAT = Q5()
