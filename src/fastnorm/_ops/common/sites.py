"""Where the lines of each unit of work lie in a job's arrays."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.common.lines import BAND, Band, Columns, Line, Row, Strip
from fastnorm._ops.common.rows import Rows, Walk, fill, gather
from fastnorm._simd.control import loop, when
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.memory import Data, Pointer, Scratch, Span
from fastnorm._simd.value import Int, Kind, ceil_div, lanes_of, minimum, round_up, select


class Planes(NamedTuple):
    """An input as a list of matrices, to be taken as `Columns`."""

    data: Data
    walk: Walk
    stride: Int
    step: Int

    def buffer(self, scratch: Scratch, count: Int) -> Pointer:
        return Rows(self.data, self.walk, self.step).buffer(scratch, count)


def column_lanes(kind: Kind) -> int:
    """A cache line of float32, and at least two registers to hide latency."""
    return max(2 * lanes_of(kind), 16)


def spare_size(length: Int) -> Int:
    """The float64 elements of scratch that stand in for the missing members of a last band, to read and to write."""
    return 2 * round_up(length, lanes_of(FLOAT64.kind))


class Site(NamedTuple):
    line: Line
    inputs: list[Strip | None]
    outer: Int  # the index of the first row, or of the plane
    column: Int = None
    width: Int = None  # of a plane
    spare: Pointer | None = None

    def output(self, out: Pointer) -> Strip:
        """Of a contiguous array."""
        line = self.line
        if isinstance(line, Columns):
            return Strip([out + (self.outer * line.length * self.width + self.column)], self.width)
        first = out + self.outer * line.length
        if isinstance(line, Row) or self.spare is None:
            return Strip([first])
        return Strip(
            [(first + i * line.length).where(i < line.real, self.spare.view(out.element)) for i in range(BAND)]
        )

    def statistics(self, array: Pointer) -> Pointer:
        return array + (self.outer if self.width is None else self.outer * self.width + self.column)


class Grid(NamedTuple):
    """How an array divides into lines. A unit is a row, a band of rows, or one vector of a plane's columns."""

    length: Int
    width: Int = None  # of a plane, for columns
    rows: Int = None  # their number, for bands
    ahead: Int = 0  # from an element to its like in the next unit, for prefetching; 0 for none


class Sites:
    """Finds units in some inputs, gathering strided rows into scratch."""

    def __init__(self, grid: Grid, inputs: Sequence[Rows | Planes | None], scratch: Scratch) -> None:
        self._grid, self._inputs = grid, inputs
        self._kind = next(filter(None, inputs)).data.element.kind
        lines = column_lanes(self._kind) if grid.width is not None else 1 if grid.rows is None else BAND
        self._buffers = [source and source.buffer(scratch, lines * grid.length) for source in inputs]
        self._zeros = scratch.take(FLOAT64, 0 if grid.rows is None else spare_size(grid.length))

    def __call__(self, start: Int, stop: Int) -> Iterator[Site]:
        find = self._columns if self._grid.width is not None else self._row if self._grid.rows is None else self._band
        return map(find, loop(start, stop))

    def _read(self, source: Data, buffer: Data, row: Int) -> Pointer:
        return source.row(row, self._grid.length, buffer)

    def _row(self, unit: Int) -> Site:
        pairs = zip(self._inputs, self._buffers, strict=True)
        strips = [source and Strip([self._read(source, buffer, unit)]) for source, buffer in pairs]
        return Site(Row(self._grid.length, self._kind), strips, unit)

    def _band(self, unit: Int) -> Site:
        length, first = self._grid.length, unit * BAND
        real = minimum(self._grid.rows - first, BAND)
        with when(real < BAND, likely=False):
            fill(self._zeros, length)

        def strip(source: Data, buffer: Data) -> Strip:
            rows = source.band(first, real, BAND, length, buffer)
            return Strip([row.where(i < real, self._zeros.view(row.element)) for i, row in enumerate(rows)])

        strips = [source and strip(source, buffer) for source, buffer in zip(self._inputs, self._buffers, strict=True)]
        return Site(Band(length, self._kind, real), strips, first, spare=self._zeros + spare_size(length) // 2)

    def _columns(self, unit: Int) -> Site:
        width, lanes = self._grid.width, column_lanes(self._kind)
        outer, block = divmod(unit, ceil_div(width, lanes))
        column = block * lanes

        length, count = self._grid.length, minimum(width - column, lanes)

        def strip(source: Data, buffer: Data) -> Strip:
            start = source.data + (source.walk.offset(outer) + column * source.step)
            with when(source.step != 1, likely=False):
                for row in loop(length):
                    gather(buffer + row * lanes, start + row * source.stride, source.step, count)
            return Strip([start.where(source.step == 1, buffer)], select(source.step == 1, source.stride, lanes))

        strips = [source and strip(source, buffer) for source, buffer in zip(self._inputs, self._buffers, strict=True)]
        return Site(Columns(length, self._kind, Span(0, lanes, count)), strips, outer, column, width)
