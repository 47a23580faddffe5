"""GGUF's Q4_K: 8 blocks of 32 codes of 4 bits. Each has a 6-bit scale and minimum, in units that they share."""

from collections.abc import Sequence

import numpy as np

from fastnorm._ops.gemm.quantized.format import Floats, Format
from fastnorm._ops.gemm.quantized.parts import Numbers, Part, Plane
from fastnorm._simd.element import BYTE, FLOAT16


class SixBitPairs(Numbers):
    """Eight scales and eight minima in 12 bytes, which a panel keeps in 16.

    The first four of each have a byte, whose top bits complete the nibbles of the last four.
    """

    @property
    def fields(self) -> Sequence[Numbers]:
        return [Numbers(BYTE, 8)] * 2

    def read(self, stored: np.ndarray) -> Sequence[np.ndarray]:
        *firsts, nibbles = np.split(stored, 3, axis=-1)
        return [
            np.concatenate([first & 63, first >> 6 << 4 | nibbles >> shift & 15], axis=-1)
            for first, shift in zip(firsts, (0, 4), strict=True)
        ]

    def write(self, fields: Sequence[np.ndarray]) -> np.ndarray:
        scales, minima = (field[..., 4:] & 15 for field in fields)
        firsts = (field[..., :4] | field[..., 4:] >> 4 << 6 for field in fields)
        return np.concatenate([*firsts, scales | minima << 4], axis=-1)


HEADER = Numbers(FLOAT16), Numbers(FLOAT16), SixBitPairs(BYTE, 12)


class Q4K(Format):
    name, blocks, has_offsets = "q4_k", 8, True
    parts: Sequence[Part] = *HEADER, Plane(4, run=32)

    def scale(self, fields: Sequence[Floats]) -> Floats:
        return fields[0] * fields[2]

    def minimum(self, fields: Sequence[Floats]) -> Floats:
        return -(fields[1] * fields[3])


FORMAT = Q4K()
