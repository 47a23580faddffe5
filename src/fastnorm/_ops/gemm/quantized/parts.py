"""The parts of a stored superblock: numbers that scale its weights, and planes of the bits of their codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnorm._simd.element import Element


@dataclass(frozen=True)
class Numbers:
    """One for the whole superblock, or one for each of its blocks. They are stored little-endian."""

    element: Element
    count: int = 1

    @property
    def nbytes(self) -> int:
        return self.count * self.element.size

    @property
    def fields(self) -> Sequence["Numbers"]:
        """What a panel keeps of it."""
        return [self]

    def read(self, stored: np.ndarray) -> Sequence[np.ndarray]:
        """An array for each field. As everywhere here, the last axis is one superblock's."""
        return [stored.copy().view(self.element.dtype.newbyteorder("<"))]

    def write(self, fields: Sequence[np.ndarray]) -> np.ndarray:
        return fields[0].astype(self.element.dtype.newbyteorder("<"), order="C").view(np.uint8)


class Plane(NamedTuple):
    """Some bits of each code. A run of codes takes the lowest bits of as many bytes, and the next run those above."""

    bits: int
    run: int = 1
    lowest: int = 0  # the place of its bits in a code

    @property
    def mask(self) -> int:
        """Its bits in each byte of a word, as the lowest."""
        return ((1 << self.bits) - 1) * 0x01010101

    def _runs(self, array: np.ndarray, together: int) -> tuple[np.ndarray, int]:
        """In words if they can be, which NumPy is faster on; and the mask for them."""
        runs = np.ascontiguousarray(array).reshape(-1, together, self.run)
        return (runs, self.mask & 0xFF) if self.run % 4 else (runs.view(np.uint32), self.mask)

    def write(self, codes: np.ndarray) -> np.ndarray:
        if self.bits == 8:
            return codes
        runs, mask = self._runs(codes, 8 // self.bits)
        packed = runs[:, 0] >> self.lowest & mask
        for index in range(1, runs.shape[1]):
            packed |= (runs[:, index] >> self.lowest & mask) << index * self.bits
        return packed.view(np.uint8).reshape(*codes.shape[:-1], codes.shape[-1] * self.bits // 8)

    def read(self, stored: np.ndarray) -> np.ndarray:
        """Its bits of the codes, in their place."""
        if self.bits == 8:
            return stored
        runs, mask = self._runs(stored, 1)
        codes = np.empty((len(runs), 8 // self.bits, runs.shape[2]), runs.dtype)
        for index in range(codes.shape[1]):
            codes[:, index] = (runs[:, 0] >> index * self.bits & mask) << self.lowest
        return codes.view(np.uint8).reshape(*stored.shape[:-1], stored.shape[-1] * 8 // self.bits)


Part = Numbers | Plane


def part_bytes(part: Part, weights: int) -> int:
    return weights * part.bits // 8 if isinstance(part, Plane) else part.nbytes


def read_parts(parts: Sequence[Part], stored: np.ndarray, weights: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The fields and the codes of superblocks of this many weights."""
    fields, planes, at = list[np.ndarray](), [], 0
    for part in parts:
        own = stored[..., at : (at := at + part_bytes(part, weights))]
        if isinstance(part, Plane):
            planes.append(part.read(own))
        else:
            fields += part.read(own)
    return fields, sum(planes[1:], planes[0])


def write_parts(parts: Sequence[Part], fields: Sequence[np.ndarray], codes: np.ndarray) -> np.ndarray:
    rest = iter(fields)
    stored = [
        part.write(codes) if isinstance(part, Plane) else part.write([next(rest) for _ in part.fields])
        for part in parts
    ]
    return np.concatenate(stored, axis=-1) if len(stored) > 1 else stored[0]
