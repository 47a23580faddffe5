"""GGUF's Q8_0: blocks of 32 signed bytes with a float16 scale."""

import numpy as np

from fastnorm._ops.gemm.quantized.format import FINEST_HALF_SCALE, RoundingFormat, half_scales, nearest


class Q8(RoundingFormat):
    name, smallest_row = "q8_0", 127 * FINEST_HALF_SCALE

    def round(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scales = half_scales(np.abs(blocks).max(-1) / np.float32(127))
        return scales, nearest(blocks, scales, -127, 127)


FORMAT = Q8()
