"""GGUF's Q8_0: blocks of 32 signed bytes with a float16 scale."""

import numpy as np

from fastnorm._ops.gemm.quantized.format import Format, nearest


class Q8(Format):
    name = "q8_0"

    def round(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scales = (np.abs(blocks).max(-1) / np.float32(127)).astype(np.float16)
        return scales, nearest(blocks, scales, -127, 127)


FORMAT = Q8()
