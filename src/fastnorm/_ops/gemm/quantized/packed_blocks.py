"""A quantised weight between its three forms: floats, stored superblocks and panels."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.common.stored import aligned_zeros
from fastnorm._ops.gemm.quantized.format import Format, RoundingFormat
from fastnorm._ops.gemm.quantized.formats import ROUNDING_FORMATS
from fastnorm._ops.gemm.quantized.parts import part_bytes, read_parts, write_parts
from fastnorm._simd.element import UINT32
from fastnorm._simd.value import ceil_div

_SLICE_ELEMENTS = 1 << 18  # converted at once, so that NumPy's temporaries stay small and in cache
_LARGEST_SCALE = 2.0**100  # a block's integer sum is below 2**28, and meets this scale before that of x


def format_named(parameter: str, name: Any, known: Mapping[str, Format] = ROUNDING_FORMATS) -> Format:
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"{parameter} is {name!r}, expected one of {tuple(known)}")
    return known[name]


def _padded(array: np.ndarray, *shape: int) -> np.ndarray:
    spare = [(0, size - own) for size, own in zip(shape, array.shape, strict=True)]
    return array if array.shape == shape else np.pad(array, spare)


def _turned(codes: np.ndarray, *shape: int) -> np.ndarray:
    """Each panel's matrix of groups, transposed."""
    return codes.view(np.uint32).reshape(shape).swapaxes(1, 2).copy().view(np.uint8)


def _are_sound(scales: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):  # damage may have made a signalling NaN
        return bool((np.abs(scales.astype(np.float64)) <= _LARGEST_SCALE).all())


class Layout(NamedTuple):
    """Of one weight. Rows pass between its forms as fields and integers, each (row, stored superblock, number)."""

    format: Format
    features: int
    depth: int

    @property
    def block(self) -> int:
        return self.format.block_of(max(self.depth, 1))

    @property
    def superblock(self) -> int:
        return self.block * self.format.blocks

    @property
    def superblocks(self) -> int:
        """Of a panel. Without depth, one of zeros lets the epilogue apply."""
        return max(ceil_div(self.depth, self.superblock), 1)

    @property
    def _stored_shape(self) -> tuple[int, int]:
        """The superblocks of a row, and their length."""
        return (ceil_div(self.depth, self.superblock), self.superblock) if self.format.block else (1, self.depth)

    @property
    def stored_row_bytes(self) -> int:
        count, size = self._stored_shape
        return count * sum(part_bytes(part, size) for part in self.format.parts)

    def _slices(self) -> Iterator[tuple[slice, slice]]:
        """Some rows, and their panels."""
        width = panel_width(UINT32)
        together = max(1, _SLICE_ELEMENTS // (width * self.superblock * self.superblocks))
        for first in range(0, ceil_div(self.features, width), together):
            yield slice(first * width, min((first + together) * width, self.features)), slice(first, first + together)

    def _views(self, panels: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Of each field, as (panel, column, superblock, number), and of the codes."""
        width, fields = panel_width(UINT32), self.format.fields
        *pieces, codes = np.split(panels, np.cumsum([width * field.nbytes for field in fields]), axis=-1)
        return [
            piece.view(field.element.dtype).reshape(len(panels), -1, field.count, width).transpose(0, 3, 1, 2)
            for piece, field in zip(pieces, fields, strict=True)
        ], codes

    def _write(self, panels: np.ndarray, fields: Sequence[np.ndarray], integers: np.ndarray) -> None:
        format, width, (count, size) = self.format, panel_width(UINT32), self._stored_shape
        rows, (views, packed) = len(panels) * width, self._views(panels)
        for view, field in zip(views, fields, strict=True):
            whole = _padded(field, rows, self.superblocks if format.block else 1, field.shape[2])
            view[...] = whole.reshape(len(panels), width, *whole.shape[1:])
        integers = _padded(integers.reshape(len(integers), count * size), rows, self.superblocks * self.superblock)
        codes = np.add(integers.view(np.uint8), np.uint8(format.zero), order="C")
        steps = _turned(codes, len(panels), width, -1).reshape(-1, format.step * width)
        packed[...] = write_parts(format.planes, [], steps).reshape(packed.shape)

    def _read(self, panels: np.ndarray, rows: slice) -> tuple[list[np.ndarray], np.ndarray]:
        """With the padding of the last stored superblock."""
        format, width, (count, size) = self.format, panel_width(UINT32), self._stored_shape
        real, (views, packed) = rows.stop - rows.start, self._views(panels)
        _, steps = read_parts(
            format.planes, packed.reshape(-1, format.step * width * format.bits // 8), format.step * width
        )
        codes = _turned(steps, len(panels), -1, width).reshape(len(panels) * width, -1)[:real, : count * size]
        fields = [view.reshape(-1, *view.shape[2:])[:real, :count] for view in views]
        return fields, (codes - np.uint8(format.zero)).view(np.int8).reshape(real, count, size)

    def _new_panels(self) -> np.ndarray:
        nbytes = self.format.header_bytes + self.format.code_bytes(self.superblock)
        shape = ceil_div(self.features, panel_width(UINT32)), self.superblocks, nbytes
        return aligned_zeros(shape, np.dtype(np.uint8))  # type: ignore[arg-type]

    def _check_not_tiny(self, peaks: np.ndarray, least: float, first_row: int) -> None:
        """A tiny block is negligible in an ordinary row, but a tiny row is all that its output has."""
        if (tiny := np.flatnonzero((peaks > 0) & (peaks < least))).size:
            raise ValueError(
                f"row {first_row + tiny[0]} of weight reaches only {peaks[tiny[0]]:.3g}, expected 0 or at least "
                f"{least:.3g}: the float16 scales of {self.format} would lose its digits, which 'int8' keeps"
            )

    def from_floats(self, weight: np.ndarray) -> np.ndarray:
        assert isinstance(self.format, RoundingFormat)
        panels, (count, size) = self._new_panels(), self._stored_shape
        for rows, part in self._slices():
            with np.errstate(all="ignore"):
                floats = _padded(weight[rows].astype(np.float32, order="C"), rows.stop - rows.start, count * size)
                scales, integers = self.format.round(floats.reshape(len(floats), count, size))
            if not (np.isfinite(floats).all() and _are_sound(scales)):
                with np.errstate(invalid="ignore"):
                    largest = np.abs(weight[rows].astype(np.float64)).max()
                raise ValueError(f"weight holds {largest:.3g}, expected finite values that {self.format} can scale")
            self._check_not_tiny(np.abs(floats).max(-1, initial=0), self.format.smallest_row, rows.start)
            self._write(panels[part], [scales[..., None]], integers)
        return panels

    def from_stored(self, name: str, stored: np.ndarray) -> np.ndarray:
        panels, (count, size) = self._new_panels(), self._stored_shape
        for rows, part in self._slices():
            shape = rows.stop - rows.start, count, sum(part_bytes(each, size) for each in self.format.parts)
            fields, codes = read_parts(self.format.parts, stored[rows].reshape(shape), size)
            if not all(_are_sound(field) for field in fields if field.dtype.kind == "f"):
                raise ValueError(f"{name} holds a scale that is not finite or is too large: the data is damaged")
            self._write(panels[part], fields, (codes - np.uint8(self.format.stored_zero)).view(np.int8))
        return panels

    def to_floats(self, panels: np.ndarray) -> np.ndarray:
        weight, (count, size) = np.empty((self.features, self.depth), np.float32), self._stored_shape
        for rows, part in self._slices():
            fields, integers = self._read(panels[part], rows)
            blocks = integers.reshape(len(integers), count, self.format.blocks, size // self.format.blocks)
            floats = self.format.weights(
                [field.astype(np.float32)[..., None] for field in fields], blocks.astype(np.float32)
            )
            weight[rows] = floats.reshape(len(floats), -1)[:, : self.depth]
        return weight

    def to_stored(self, panels: np.ndarray) -> np.ndarray:
        stored = np.empty((self.features, self.stored_row_bytes), np.uint8)
        for rows, part in self._slices():
            fields, integers = self._read(panels[part], rows)
            codes = integers.view(np.uint8) + np.uint8(self.format.stored_zero)
            stored[rows] = write_parts(self.format.parts, fields, codes).reshape(len(codes), -1)
        return stored
