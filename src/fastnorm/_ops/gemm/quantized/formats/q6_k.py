"""GGUF's Q6_K: 16 blocks of 16 integers from -32 to 31. Each has a signed byte that multiplies a shared scale."""

from collections.abc import Sequence

from fastnorm._ops.gemm.quantized.format import Floats, Format
from fastnorm._ops.gemm.quantized.parts import Numbers, Plane
from fastnorm._simd.element import FLOAT16, INT8


class Q6K(Format):
    name, block, blocks, stored_zero = "q6_k", 16, 16, 32
    parts = Plane(4, run=64), Plane(2, run=32, lowest=4), Numbers(INT8, 16), Numbers(FLOAT16)

    def scale(self, fields: Sequence[Floats]) -> Floats:
        return fields[1] * fields[0]


FORMAT = Q6K()
