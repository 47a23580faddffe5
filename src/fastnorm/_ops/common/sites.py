"""Where the lines of each unit of work lie in a job's arrays."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fastnorm._ops.common.lines import BAND, Band, Cells, Columns, Line, Row
from fastnorm._ops.common.rows import Rows, Walk, fill, gather, pieces
from fastnorm._ops.common.split_row import Rounds, SplitRow
from fastnorm._simd.control import loop, when
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, Kind, Value, ceil_div, lanes_of, minimum, round_up, select


class Planes(NamedTuple):
    """An input as a list of matrices, to be taken as `Columns`."""

    data: Pointer
    walk: Walk
    stride: Int
    step: Int

    def buffer(self, count: Int) -> Buffer:
        return Buffer(self.data.element, count, self.step != 1)


def column_lanes(kind: Kind) -> int:
    """A cache line of float32, and at least two registers to hide latency."""
    return max(2 * lanes_of(kind), 16)


def spare_size(length: Int) -> Int:
    """The float64 elements of scratch that stand in for the missing members of a last band, to read and to write."""
    return 2 * round_up(length, lanes_of(FLOAT64.kind))


class Site(NamedTuple):
    line: Line
    inputs: list[Cells | None]
    outer: Int  # the index of the first row, or of the plane
    column: Int = 0
    width: Int = 1  # of a plane
    spare: Pointer | None = None

    def output(self, out: Pointer) -> Cells:
        """Of a contiguous array."""
        line = self.line
        if isinstance(line, Columns):
            return Cells([out + (self.outer * line.length * self.width + self.column)], self.width)
        first = out + self.outer * line.length
        if not isinstance(line, Band) or self.spare is None:
            return Cells([first])
        return Cells(
            [(first + i * line.length).where(i < line.real, self.spare.view(out.element)) for i in range(BAND)]
        )

    def statistics(self, array: Pointer) -> Pointer:
        return array + (self.outer * self.width + self.column)


class Grid(NamedTuple):
    """How an array divides into lines. A unit is a row, a part of one, a band of rows, or a vector of columns."""

    length: Int
    width: Int | None = None  # of a plane, for columns
    rows: Int | None = None  # their number, for bands
    ahead: Int = 0  # from an element to its like in the next unit, for prefetching; 0 for none
    rounds: Rounds | None = None  # for split rows, which are contiguous

    def outers(self, start: Int, stop: Int) -> Iterator[tuple[Value, tuple[Value, Value] | None]]:
        """Each unit; or if rows are split, each index above the parts, with its first part and their number."""
        if self.rounds is None:
            return ((unit, None) for unit in loop(start, stop))
        return (
            (row, (first, count)) for row, first, count in pieces(start, stop, self.rounds.parts, self.rounds.parts)
        )

    def scratch(self, *inputs: Rows | Planes | None) -> list[Buffer]:
        """For `Sites`: the spare lines of a band, then room to gather each input."""
        given = [source for source in inputs if source]
        lines = column_lanes(given[0].data.element.kind) if self.width is not None else 1 if self.rows is None else BAND
        spare = Buffer(FLOAT64, spare_size(self.length), self.rows is not None)
        return [spare, *(source.buffer(lines * self.length) for source in given)]


class Sites:
    """Finds units in some inputs, gathering strided rows into scratch."""

    def __init__(self, grid: Grid, inputs: Sequence[Rows | Planes | None], scratch: Sequence[Pointer]) -> None:
        self._grid, self._inputs, (self._zeros, *self._buffers) = grid, inputs, scratch
        self._kind = next(filter(None, inputs)).data.element.kind

    def __call__(self, start: Int, stop: Int) -> Iterator[Site]:
        for index, parts in self._grid.outers(start, stop):
            yield self.at(index, parts)

    def at(self, unit: Value, parts: tuple[Value, Value] | None = None) -> Site:
        if self._grid.width is not None:
            return self._columns(unit, self._grid.width)
        if self._grid.rows is not None:
            return self._band(unit, self._grid.rows)
        site = self._row(unit)
        if self._grid.rounds and parts:
            return site._replace(line=SplitRow.of(Row(self._grid.length, self._kind), unit, self._grid.rounds, parts))
        return site

    def _each_input(self, find: Callable[[Any, Pointer], Cells]) -> list[Cells | None]:
        buffers = iter(self._buffers)
        return [find(source, next(buffers)) if source else None for source in self._inputs]

    def _row(self, unit: Value) -> Site:
        def find(source: Rows, buffer: Pointer) -> Cells:
            return Cells([source.row(unit, self._grid.length, buffer)])

        return Site(Row(self._grid.length, self._kind), self._each_input(find), unit)

    def _band(self, unit: Value, rows: Int) -> Site:
        length, first = self._grid.length, unit * BAND
        real = minimum(rows - first, BAND)
        with when(real < BAND, likely=False):
            fill(self._zeros, length)

        def find(source: Rows, buffer: Pointer) -> Cells:
            members = source.band(first, real, BAND, length, buffer)
            return Cells([row.where(i < real, self._zeros.view(row.element)) for i, row in enumerate(members)])

        spare = self._zeros + spare_size(length) // 2
        return Site(Band(length, self._kind, real), self._each_input(find), first, spare=spare)

    def _columns(self, unit: Value, width: Int) -> Site:
        lanes = column_lanes(self._kind)
        outer, block = divmod(unit, ceil_div(width, lanes))
        column = block * lanes
        length, count = self._grid.length, minimum(width - column, lanes)

        def find(source: Planes, buffer: Pointer) -> Cells:
            start = source.data + (source.walk.offset(outer) + column * source.step)
            with when(source.step != 1, likely=False):
                for row in loop(length):
                    gather(buffer + row * lanes, start + row * source.stride, source.step, count)
            return Cells([start.where(source.step == 1, buffer)], select(source.step == 1, source.stride, lanes))

        return Site(Columns(length, self._kind, Span(0, lanes, count)), self._each_input(find), outer, column, width)
