"""GGUF's Q4_0: blocks of 32 integers from -8 to 7 with a float16 scale."""

import numpy as np

from fastnorm._ops.gemm.quantized.format import FINEST_HALF_SCALE, Format, half_scales, nearest
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.value import Value


class Q4(Format):
    """The first half of a run lies in the low nibbles, and the second in the high ones."""

    name, bits, stored_zero, codes = "q4_0", 4, 8, range(16)
    smallest_row = 8 * FINEST_HALF_SCALE

    def round(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # The scale's sign gives the largest weight the longer side of the range.
        low, high = blocks.min(-1), blocks.max(-1)
        scales = half_scales(np.where(-low > high, low, high) / np.float32(-8))
        return scales, nearest(blocks, scales, -8, 7)

    def to_bytes(self, codes: np.ndarray) -> np.ndarray:
        low, high = np.split(codes, 2, axis=-1)
        return low | high << 4

    def from_bytes(self, packed: np.ndarray) -> np.ndarray:
        return np.concatenate([packed & 15, packed >> 4], axis=-1)

    def load(self, step: Pointer, group: int, columns: Span) -> Value:
        return step[columns] >> 4 * group & 0x0F0F0F0F


FORMAT = Q4()
