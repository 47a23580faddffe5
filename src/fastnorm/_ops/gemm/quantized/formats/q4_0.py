"""GGUF's Q4_0: blocks of 32 integers from -8 to 7 with a float16 scale."""

import numpy as np

from fastnorm._ops.gemm.quantized.format import FINEST_HALF_SCALE, RoundingFormat, half_scales, nearest
from fastnorm._ops.gemm.quantized.parts import Numbers, Plane
from fastnorm._simd.element import FLOAT16


class Q4(RoundingFormat):
    name, stored_zero = "q4_0", 8
    parts = Numbers(FLOAT16), Plane(4, run=16)
    smallest_row = 8 * FINEST_HALF_SCALE

    def round(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # The scale's sign gives the largest weight the longer side of the range.
        low, high = blocks.min(-1), blocks.max(-1)
        scales = half_scales(np.where(-low > high, low, high) / np.float32(-8))
        return scales, nearest(blocks, scales, -8, 7)


FORMAT = Q4()
