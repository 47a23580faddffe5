"""How a kernel finds the rows of an array of any strides. All strides count elements."""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._runtime import tuning
from fastnorm._simd.control import Merged, cases, loop, repeat_while, when
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Bool, Float, Int, Value, Var, as_value, minimum, round_up

PIECE = tuning.Copies.PIECE


class Walk(NamedTuple):
    """Axes that one flat index runs through, in C order."""

    stride: Int  # of the outermost
    inner_axes: Int = 0
    table: Pointer | None = None  # size and stride of each inner one, the innermost first

    def offset(self, index: Int) -> Value:
        if self.table is None:
            return as_value(index) * self.stride
        rest, offset = Var(index), Var(0)
        with when(self.inner_axes != 0, likely=False):
            for axis in loop(self.inner_axes):
                outer, position = divmod(rest.get(), self.table[2 * axis])
                offset += position * self.table[2 * axis + 1]
                rest.set(outer)
        return offset + rest * self.stride


class Rows(NamedTuple):
    """An input as a list of rows, which a kernel always sees as contiguous."""

    data: Pointer
    walk: Walk
    step: Int | None = None  # None promises 1

    @property
    def is_contiguous(self) -> Bool:
        return self.step is None or self.step == 1

    def buffer(self, count: Int) -> Buffer:
        """Room for `row` to gather into."""
        return Buffer(self.data.element, count, self.step is not None and self.step != 1)

    def row(self, index: Int, count: Int, buffer: Pointer, first: Int = 0) -> Pointer:
        """`count` elements of a row from its `first`: where they lie, or gathered into `buffer`."""
        start: Pointer = self.data + self.walk.offset(index)
        if self.step is None:
            return start + first
        start += self.step * first
        with when(self.step != 1, likely=False):
            gather(buffer, start, self.step, count)
        return start.where(self.step == 1, buffer)

    def band(self, first: Int, real: Int, height: int, count: Int, buffer: Pointer) -> list[Pointer]:
        """`height` rows, of which only the first `real` may be read. Evenly spaced ones cost an addition each."""
        addresses = Merged()
        for is_even in cases(self.is_contiguous & (self.walk.inner_axes == 0)):
            if is_even:
                rows = [self.data + (first + i) * self.walk.stride for i in range(height)]
            else:
                rows = [self.row(first + minimum(real - 1, i), count, buffer + i * count) for i in range(height)]
            addresses.set(*(row.address for row in rows))
        return [Pointer.at_address(address, self.data.element) for address in addresses.get()]


@outlined
def gather(buffer: Pointer, start: Pointer, step: Int, count: Int) -> None:
    lanes = start.element.wide.lanes
    for repeated in cases(step == 0):
        if repeated:
            value = start.stored(0)
            for span in spans(count, lanes, unroll=4):
                buffer.store(span, value)
        else:
            for index in loop(count):
                buffer.store(index, start.stored(index * step))


def pieces(start: Int, stop: Int, width: Int, longest: Int) -> Iterator[tuple[Value, Value, Value]]:
    """Cut a range of the elements of rows `width` long into (row, first column, count)."""
    row, column = (Var(index) for index in divmod(as_value(start), width))
    left = Var(stop - start)
    with repeat_while(lambda: left > 0):
        count = minimum(minimum(width - column, left), longest)
        yield row.get(), column.get(), count
        left += -count
        column += count
        with when(column == width):
            row += 1
            column.set(0)


def fill(out: Pointer, count: Int, value: Float = 0.0) -> None:
    """Fill scratch, which has room for whole vectors."""
    lanes = out.element.lanes
    for at in loop(0, round_up(count, lanes), lanes):
        out[Span(at, lanes)] = value
