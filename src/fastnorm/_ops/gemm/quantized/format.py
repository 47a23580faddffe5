"""What a quantised format is: how it stores a weight, what its numbers mean, and how a panel holds them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.gemm.quantized.parts import Numbers, Part, Plane
from fastnorm._runtime import tuning
from fastnorm._simd import dot
from fastnorm._simd.element import FLOAT16, UINT32
from fastnorm._simd.value import Int, Value, ceil_div

GROUP = 4  # weights along the depth that share a lane
PIECE = 32  # of `x` that is rounded at once; it divides every block but one of half its size
FINEST_HALF_SCALE = 2.0**-22  # below it, float16 may make a scale more than a quarter too large

Floats = TypeVar("Floats", np.ndarray, Value)  # float32, so that one formula serves NumPy and the kernels


class Format:
    """In a block, a weight is a scale times an integer, plus perhaps an offset. The defaults are those of GGUF's Q8_0.

    Stored, a row is a list of superblocks, each the `parts` of a few blocks. In a panel, a superblock has the numbers
    of each field for each column, and then for each step, each word of its codes for each column.
    """

    name: str
    parts: Sequence[Part] = Numbers(FLOAT16), Plane(8)
    block: int | None = 32  # the terms of one integer sum; None if a whole row has one scale
    blocks = 1  # of a superblock
    stored_zero = 0  # the code of the integer 0
    has_offsets = False
    shares_scale_of_x = False  # among a superblock's blocks

    def scale(self, fields: Sequence[Floats]) -> Floats:
        return fields[0]

    def minimum(self, fields: Sequence[Floats]) -> Floats:
        """If it has offsets, the weight of the code 0."""
        return fields[1]

    def offset(self, fields: Sequence[Floats]) -> Floats:
        """If it has any, the weight of the integer 0."""
        minimum = self.minimum(fields)
        return self.scale(fields) * self.stored_zero + minimum if self.stored_zero else minimum

    def weights(self, fields: Sequence[Floats], integers: Floats) -> Floats:
        if self.has_offsets:
            return self.scale(fields) * (integers + self.stored_zero) + self.minimum(fields)
        return self.scale(fields) * integers

    @property
    def fields(self) -> list[Numbers]:
        return [field for part in self.parts if isinstance(part, Numbers) for field in part.fields]

    @property
    def planes(self) -> list[Plane]:
        """Those of a step in a panel, where a run is a group of every column."""
        return [part._replace(run=GROUP * panel_width(UINT32)) for part in self.parts if isinstance(part, Plane)]

    @property
    def bits(self) -> int:
        return sum(plane.bits for plane in self.planes)

    @property
    def step(self) -> int:
        """The terms that the tile's loop takes at once, which fill whole words of each plane."""
        return GROUP * max(2, *(8 // plane.bits for plane in self.planes))

    @property
    def limits_pairs(self) -> bool:
        """Whether `x` is rounded a little more coarsely, for the faster dot product that this allows."""
        return False

    @property
    def codes(self) -> range:
        """Those in a panel."""
        is_signed = self.bits == 8 and not (dot.needs_unsigned_weights() or self.limits_pairs)
        return range(-128, 128) if is_signed else range(1 << self.bits)

    @property
    def zero(self) -> int:
        """The code of the integer 0 in a panel."""
        return self.codes[128] if self.bits == 8 else self.stored_zero

    @property
    def sums_in_halves(self) -> bool:
        """Whether the tile takes a `ShortDot`: half of a block's products then always fit in 16 bits."""
        largest = max(self.zero - self.codes[0], self.codes[-1] - self.zero) * dot.LARGEST_VALUE
        return dot.can_limit_pairs() and self.block is not None and largest * self.block // 2 < 1 << 15

    def block_of(self, depth: int) -> int:
        sizes = range(PIECE, tuning.Quantized.BLOCK + 1, PIECE)
        return self.block or min(sizes, key=lambda n: ceil_div(depth, n) * (n + tuning.Quantized.RESCALE_COST))

    @property
    def header_bytes(self) -> int:
        """Of a superblock's fields in a panel."""
        return panel_width(UINT32) * sum(field.nbytes for field in self.fields)

    def code_bytes(self, terms: Int) -> Int:
        """In a panel."""
        return panel_width(UINT32) * self.bits // 8 * terms

    def __repr__(self) -> str:
        return self.name


class RoundingFormat(Format, ABC):
    """One that floats can be rounded to. Its only field is a scale."""

    smallest_row = 0.0  # the least that a row's largest magnitude may be, unless it is 0

    @abstractmethod
    def round(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A scale for each block of float32 weights along the last axis, and their int8 integers."""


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
