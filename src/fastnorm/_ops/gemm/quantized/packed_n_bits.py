"""The weight of ONNX's MatMulNBits: codes of a few bits, with a float32 scale and a zero point for each block."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnorm._ops.gemm.quantized.format import PIECE, Floats, Format
from fastnorm._ops.gemm.quantized.packed_blocks import Layout
from fastnorm._ops.gemm.quantized.parts import Numbers, Plane
from fastnorm._simd.element import FLOAT32, INT8


class _NBits(Format):
    """The file's block is a superblock here. A zero point is kept as an integer, whose 0 is the middle code."""

    shares_scale_of_x = True

    def __init__(self, bits: int, size: int, has_zeros: bool) -> None:
        self.name = f"{bits} bits in blocks of {size}{' with zero points' * has_zeros}"
        self.block, self.blocks = min(size, PIECE), max(size // PIECE, 1)
        self.stored_zero, self.has_offsets = 1 << bits - 1, has_zeros
        self.parts = Numbers(FLOAT32), *[Numbers(INT8)] * has_zeros, Plane(bits)

    def offset(self, fields: Sequence[Floats]) -> Floats:
        return -(fields[0] * fields[1])

    def weights(self, fields: Sequence[Floats], integers: Floats) -> Floats:
        return fields[0] * (integers - fields[1] if self.has_offsets else integers)


_format = functools.cache(_NBits)


class BlockLayout(NamedTuple):
    panels: Layout  # whose depth is that of whole blocks
    rounds_x: bool


@dataclass(frozen=True, eq=False)
class BlockWeight:
    arrays: tuple[np.ndarray]
    layout: BlockLayout

    def unpack(self) -> np.ndarray:
        """In float32, with the padding of the last block."""
        return self.layout.panels.to_floats(*self.arrays)

    def codes(self) -> np.ndarray:
        """As `pack_blocks` was given them."""
        panels = self.layout.panels
        size = panels.superblock * panels.format.parts[-1].bits // 8  # type: ignore[union-attr]
        stored = panels.to_stored(*self.arrays).reshape(panels.features, panels.depth // panels.superblock, -1)
        return stored[..., -size:].reshape(panels.features, -1)


def pack_blocks(
    codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, bits: int, block: int, rounds_x: bool
) -> BlockWeight:
    """`codes` is (features, bytes of a row), the first of a byte lowest. The others are (features, blocks).

    The zero points have a byte each, and are by default the middle code.
    """
    if bits not in (2, 4, 8) or block < 16 or block & block - 1:
        raise ValueError(f"bits and block are {bits} and {block}, expected 2, 4 or 8 and a power of two from 16")
    middle = 1 << bits - 1
    zeros = np.full(scales.shape, middle, np.uint8) if zeros is None else zeros
    if (types := (codes.dtype.name, scales.dtype.name, zeros.dtype.name)) != ("uint8", "float32", "uint8"):
        raise TypeError(f"codes, scales and zeros have the types {types}, expected uint8, float32 and uint8")
    if scales.ndim != 2 or zeros.shape != scales.shape:
        raise ValueError(f"scales and zeros have shapes {scales.shape} and {zeros.shape}, expected (features, blocks)")
    (features, count), size = scales.shape, block * bits // 8
    if codes.shape != (features, count * size):
        raise ValueError(f"codes has shape {codes.shape}, expected {(features, count * size)}")
    if zeros.max(initial=0) >= 2 * middle:
        raise ValueError(f"zeros holds {zeros.max()}, expected codes of {bits} bits")
    format = _format(bits, block, bool((zeros != middle).any()))
    fields = [scales[..., None], (zeros - np.uint8(middle)).view(np.int8)[..., None]][: len(format.fields)]
    parts = [field.write([numbers]) for field, numbers in zip(format.fields, fields, strict=True)]
    layout = Layout(format, features, count * block)
    stored = np.concatenate([*parts, codes.reshape(features, count, size)], axis=-1)
    return BlockWeight((layout.from_stored("scales", stored),), BlockLayout(layout, rounds_x))
