"""What a quantised format is: how it rounds a weight, how it stores it, and how the integer tile loads it."""

from abc import ABC, abstractmethod

import numpy as np

from fastnorm._ops.common.matrices import panel_width
from fastnorm._runtime import tuning
from fastnorm._simd import dot
from fastnorm._simd.element import FLOAT16, UINT32, Element
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.value import Int, Value, ceil_div

GROUP = 4  # weights along the depth that share a lane
STEP = 2 * GROUP  # of the tile's loop
PIECE = 32  # of `x` that is rounded at once; it divides every block
FINEST_HALF_SCALE = 2.0**-22  # below it, float16 may make a scale more than a quarter too large


class Format(ABC):
    """A weight is a scale times an integer. The defaults are those of 8-bit integers in GGUF's blocks.

    Stored, a row is a list of blocks, each a scale and then its codes. In a panel, a block has a scale for each column,
    and then for each step and each column the codes of its groups.
    """

    name: str
    bits = 8
    scale: Element = FLOAT16
    stored_block: int | None = 32  # the weights that share a scale; None for a whole row
    stored_zero = 0  # the code of 0
    smallest_row = 0.0  # the least that a row's largest magnitude may be, unless it is 0

    @abstractmethod
    def round(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A scale for each block of float32 weights along the last axis, and their int8 integers."""

    def to_bytes(self, codes: np.ndarray) -> np.ndarray:
        """Along the last axis, which is a block or a step."""
        return codes

    def from_bytes(self, packed: np.ndarray) -> np.ndarray:
        return packed

    @property
    def limits_pairs(self) -> bool:
        """Whether `x` is rounded a little more coarsely, for the faster dot product that this allows."""
        return False

    @property
    def codes(self) -> range:
        """Those in a panel, where the middle one stands for 0."""
        return range(256) if dot.needs_unsigned_weights() or self.limits_pairs else range(-128, 128)

    def load(self, step: Pointer, group: int, columns: Span) -> Value:
        """A group's codes, one to a byte."""
        return step[columns.moved(group * panel_width(UINT32))]

    @property
    def zero(self) -> int:
        return self.codes[len(self.codes) // 2]

    def block_of(self, depth: int) -> int:
        """The terms of one integer sum, which also share a scale of `x`."""
        sizes = range(PIECE, tuning.Quantized.BLOCK + 1, PIECE)
        return self.stored_block or min(sizes, key=lambda n: ceil_div(depth, n) * (n + tuning.Quantized.RESCALE_COST))

    def panel_block_bytes(self, block: Int) -> Int:
        return panel_width(UINT32) * (self.scale.size + block * self.bits // 8)

    def __repr__(self) -> str:
        return self.name


def half_scales(scales: np.ndarray) -> np.ndarray:
    """In float16. A subnormal one is rounded away from zero, since its few digits could clip the largest weight."""
    half = np.finfo(np.float16)
    spacing = np.float32(half.smallest_subnormal)
    widened = np.copysign(np.ceil(np.abs(scales) / spacing) * spacing, scales)
    return np.where(np.abs(scales) < half.smallest_normal, widened, scales).astype(np.float16)


def nearest(blocks: np.ndarray, scales: np.ndarray, low: int, high: int) -> np.ndarray:
    """The best integers for scales that are already rounded to their stored type."""
    divisors = np.where(scales == 0, np.inf, scales).astype(np.float32)
    return np.clip(np.rint(blocks / divisors[..., None]), low, high).astype(np.int8)
