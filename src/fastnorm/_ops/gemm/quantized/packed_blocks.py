"""A quantised weight between its three forms: floats, stored blocks and panels."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.common.stored import aligned_zeros
from fastnorm._ops.gemm.quantized.format import GROUP, STEP, Format
from fastnorm._ops.gemm.quantized.formats import FORMATS
from fastnorm._simd.element import UINT32
from fastnorm._simd.value import ceil_div

_SLICE_ELEMENTS = 1 << 18  # converted at once, so that NumPy's temporaries stay small and in cache
_LARGEST_SCALE = 2.0**100  # a block's integer sum is below 2**28, and meets this scale before that of x


def format_named(parameter: str, name: Any, known: Mapping[str, Format] = FORMATS) -> Format:
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"{parameter} is {name!r}, expected one of {tuple(known)}")
    return known[name]


def _padded(array: np.ndarray, *shape: int) -> np.ndarray:
    spare = [(0, size - own) for size, own in zip(shape, array.shape, strict=True)]
    return array if array.shape == shape else np.pad(array, spare)


def _are_sound(scales: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):  # damage may have made a signalling NaN
        return bool((np.abs(scales.astype(np.float64)) <= _LARGEST_SCALE).all())


class Layout(NamedTuple):
    """Of one weight. Rows pass between its forms as scales (row, stored block) and integers (row, depth)."""

    format: Format
    features: int
    depth: int

    @property
    def block(self) -> int:
        return self.format.block_of(max(self.depth, 1))

    @property
    def blocks(self) -> int:
        """Of a panel. Without depth, one block of zeros lets the epilogue apply."""
        return max(ceil_div(self.depth, self.block), 1)

    @property
    def _stored_shape(self) -> tuple[int, int]:
        """The blocks of a row, and their length."""
        size = self.format.stored_block
        return (ceil_div(self.depth, size), size) if size else (1, self.depth)

    @property
    def stored_row_bytes(self) -> int:
        count, size = self._stored_shape
        return count * (self.format.scale.size + size * self.format.bits // 8)

    def _slices(self) -> Iterator[tuple[slice, slice]]:
        """Some rows, and their panels."""
        width = panel_width(UINT32)
        together = max(1, _SLICE_ELEMENTS // (width * self.block * self.blocks))
        for first in range(0, ceil_div(self.features, width), together):
            yield slice(first * width, min((first + together) * width, self.features)), slice(first, first + together)

    def _views(self, panels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Views of the scales (panel, column, block) and of the codes' words (panel, column, block, word)."""
        width = panel_width(UINT32)
        scales, codes = np.split(panels, [width * self.format.scale.size], axis=-1)
        words = codes.view(np.uint32).reshape(len(panels), self.blocks, -1, width)
        return scales.view(self.format.scale.dtype).swapaxes(1, 2), np.moveaxis(words, -1, 1)

    def _write(self, panels: np.ndarray, scales: np.ndarray, integers: np.ndarray) -> None:
        rows = len(panels) * panel_width(UINT32)
        scales = _padded(scales, rows, self.blocks if self.format.stored_block else 1)
        codes = _padded(integers, rows, self.blocks * self.block).view(np.uint8) + np.uint8(self.format.zero)
        words = np.ascontiguousarray(self.format.to_bytes(codes.reshape(-1, STEP))).view(f"u{GROUP}")
        for field, source in zip(self._views(panels), (scales, words), strict=True):
            field[...] = source.reshape(*field.shape[:-1], -1)

    def _read(self, panels: np.ndarray, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """With the padding of the last stored block."""
        scales, words = (field.copy().reshape(-1, *field.shape[2:]) for field in self._views(panels))
        codes = self.format.from_bytes(words.view(np.uint8).reshape(-1, STEP * self.format.bits // 8))
        integers = (codes - np.uint8(self.format.zero)).view(np.int8).reshape(len(scales), -1)
        (count, size), real = self._stored_shape, rows.stop - rows.start
        return scales[:real, :count], integers[:real, : count * size].reshape(real, count, size)

    def _new_panels(self) -> np.ndarray:
        shape = ceil_div(self.features, panel_width(UINT32)), self.blocks, self.format.panel_block_bytes(self.block)
        return aligned_zeros(shape, np.dtype(np.uint8))  # type: ignore[arg-type]

    def _check_not_tiny(self, peaks: np.ndarray, first_row: int) -> None:
        """A tiny block is negligible in an ordinary row, but a tiny row is all that its output has."""
        least = self.format.smallest_row
        if (tiny := np.flatnonzero((peaks > 0) & (peaks < least))).size:
            raise ValueError(
                f"row {first_row + tiny[0]} of weight reaches only {peaks[tiny[0]]:.3g}, expected 0 or at least "
                f"{least:.3g}: the float16 scales of {self.format} would lose its digits, which 'int8' keeps"
            )

    def from_floats(self, weight: np.ndarray) -> np.ndarray:
        panels, (count, size) = self._new_panels(), self._stored_shape
        for rows, part in self._slices():
            with np.errstate(all="ignore"):
                floats = _padded(weight[rows].astype(np.float32, order="C"), rows.stop - rows.start, count * size)
                scales, integers = self.format.round(floats.reshape(len(floats), count, size))
            if not (np.isfinite(floats).all() and _are_sound(scales)):
                with np.errstate(invalid="ignore"):
                    largest = np.abs(weight[rows].astype(np.float64)).max()
                raise ValueError(f"weight holds {largest:.3g}, expected finite values that {self.format} can scale")
            self._check_not_tiny(np.abs(floats).max(-1, initial=0), rows.start)
            self._write(panels[part], scales, integers.reshape(len(floats), count * size))
        return panels

    def from_stored(self, name: str, stored: np.ndarray) -> np.ndarray:
        panels, (count, size), scale = self._new_panels(), self._stored_shape, self.format.scale
        for rows, part in self._slices():
            shape = rows.stop - rows.start, count, scale.size + size * self.format.bits // 8
            heads, packed = np.split(stored[rows].reshape(shape), [scale.size], axis=-1)
            scales = heads.copy().view(scale.dtype.newbyteorder("<"))[..., 0]
            if not _are_sound(scales):
                raise ValueError(f"{name} holds a scale that is not finite or is too large: the data is damaged")
            integers = (self.format.from_bytes(packed) - np.uint8(self.format.stored_zero)).view(np.int8)
            self._write(panels[part], scales, integers.reshape(len(scales), count * size))
        return panels

    def to_floats(self, panels: np.ndarray) -> np.ndarray:
        weight = np.empty((self.features, self.depth), np.float32)
        for rows, part in self._slices():
            scales, integers = self._read(panels[part], rows)
            weight[rows] = (scales.astype(np.float32)[..., None] * integers).reshape(len(scales), -1)[:, : self.depth]
        return weight

    def to_stored(self, panels: np.ndarray) -> np.ndarray:
        stored = np.empty((self.features, self.stored_row_bytes), np.uint8)
        for rows, part in self._slices():
            scales, integers = self._read(panels[part], rows)
            heads = scales[..., None].astype(scales.dtype.newbyteorder("<"), order="C").view(np.uint8)
            packed = self.format.to_bytes(integers.view(np.uint8) + np.uint8(self.format.stored_zero))
            stored[rows] = np.concatenate([heads, packed], axis=-1).reshape(len(scales), -1)
        return stored
