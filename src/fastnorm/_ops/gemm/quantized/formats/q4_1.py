"""GGUF's Q4_1: blocks of 32 codes of 4 bits, with a float16 scale and minimum."""

from fastnorm._ops.gemm.quantized.format import Format
from fastnorm._ops.gemm.quantized.parts import Numbers, Plane
from fastnorm._simd.element import FLOAT16


class Q4WithMinimum(Format):
    name, has_offsets = "q4_1", True
    parts = Numbers(FLOAT16), Numbers(FLOAT16), Plane(4, run=16)


FORMAT = Q4WithMinimum()
