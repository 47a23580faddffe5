"""The two ways in which a kernel runs along the axis that it normalises, behind one interface.

What is known of a `Row` is a scalar; of `Columns`, a vector with one lane for each. Code written on `Value`s
serves both.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from fastnorm._kernels.rows import Rows, Walk
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.control import blocks, cases, loop
from fastnorm._simd.memory import Data, Pointer, Span, output_spans, spans
from fastnorm._simd.shuffle import fold, widened
from fastnorm._simd.value import F64, Int, Kind, Value, Var, ceil_div, constant, lanes_of, maximum, minimum, pairwise

Terms: TypeAlias = Callable[["Place", Sequence[Value]], Sequence[Value]]  # (place, sums so far) -> new sums

MOST_TOGETHER = 8  # lines that go through one pass before the next
_CHAIN = 16  # the terms that a lane adds in the working type before its sum moves to float64
_UNROLL = 4


class Place(NamedTuple):
    """One vector's worth of a line."""

    span: Span
    row: Int = None  # of `Columns`

    def of(self, array: "Strip") -> Span:
        return self.span if self.row is None else self.span.moved(self.row * array.stride)

    @property
    def parameter(self) -> Span | Value:
        """The index of this place's weight."""
        return self.span if self.row is None else self.row


class Strip(NamedTuple):
    """One array's part of a line, indexed by `Place`."""

    data: Pointer
    stride: Int = None  # between the rows of `Columns`

    def read(self, place: Place) -> Value:
        return self.data[place.of(self)]

    def write(self, place: Place, value: Value) -> None:
        self.data[place.of(self)] = value

    def write_beside(self, leader: "Strip", place: Place, value: Value) -> None:
        """Write at a place that was chosen for `leader`, and so may not be aligned for streaming here."""
        alike = (self.data.address ^ leader.data.address) & (CACHE_LINE - 1) == 0
        for streaming in cases(place.span.streaming and self.data.element is leader.data.element and alike):
            self.write(place._replace(span=place.span._replace(streaming=streaming)), value)

    def prefetch(self, place: Place, ahead: Int) -> None:
        span, size = place.of(self), self.data.element.size
        if span.slot * span.lanes * size % CACHE_LINE == 0:
            for lane in range(0, span.lanes, CACHE_LINE // size):
                self.data.prefetch(span.at + ahead + lane)


class Row(NamedTuple):
    """`count` contiguous elements."""

    count: Int
    kind: Kind

    def statistic(self, array: Pointer) -> Value:
        return array[0]

    def record(self, array: Pointer, value: Value) -> None:
        array[0] = value

    def places(self, out: Pointer, streaming: Int = 0) -> Iterator[Place]:
        for span in output_spans(out, self.count, lanes_of(self.kind), streaming, unroll=2):
            yield Place(span)

    def sums(self, many: int, terms: Terms) -> list[Value]:
        """Float64 sums, in an order that depends on the count alone."""
        lanes, unroll = lanes_of(self.kind), _UNROLL if many < 3 else _UNROLL // 2
        totals = [Var(constant(0, F64, lanes_of(F64))) for _ in range(many)]
        for first, count in blocks(0, self.count, _CHAIN * unroll * lanes):
            chains = [[Var(constant(0, self.kind, lanes)) for _ in totals] for _ in range(unroll)]
            for span in spans(count, lanes, unroll, first):
                for chain, total in zip(chains[span.slot], terms(Place(span), chains[span.slot]), strict=True):
                    chain.set(span.keep(total, chain))
            for total, parts in zip(totals, zip(*chains, strict=True), strict=True):
                total += widened(pairwise(parts), F64)
        return [fold(total) for total in totals]

    def largest(self, strip: Strip) -> Value:
        """Leaving out NaN."""
        peaks = [Var(constant(float("-inf"), self.kind, lanes_of(self.kind))) for _ in range(_UNROLL)]
        for span in spans(self.count, lanes_of(self.kind), _UNROLL):
            peaks[span.slot].set(maximum(peaks[span.slot], span.keep(strip.read(Place(span)), float("-inf"))))
        return fold(pairwise(peaks, maximum), maximum)

    def first(self, strip: Strip) -> Value:
        return strip.data[0]


class Columns(NamedTuple):
    """The lines that run down `count` rows from the lanes of one span."""

    count: Int
    kind: Kind
    span: Span

    def statistic(self, array: Pointer) -> Value:
        return array[self.span]

    def record(self, array: Pointer, value: Value) -> None:
        array[self.span] = value

    def places(self, out: Pointer, streaming: Int = 0) -> Iterator[Place]:
        return self._places(0, self.count)

    def _places(self, start: Int, stop: Int) -> Iterator[Place]:
        for whole in cases(self.span.count == self.span.lanes):
            for row in loop(start, stop):
                yield Place(Span(0, self.span.lanes) if whole else self.span, row)

    def sums(self, many: int, terms: Terms) -> list[Value]:
        totals = [Var(constant(0, F64, self.span.lanes)) for _ in range(many)]
        for first, count in blocks(0, self.count, _CHAIN):
            chains = [Var(constant(0, self.kind, self.span.lanes)) for _ in totals]
            for place in self._places(first, first + count):
                for chain, total in zip(chains, terms(place, chains), strict=True):
                    chain.set(total)
            for total, chain in zip(totals, chains, strict=True):
                total += chain.to(F64)
        return [total.get() for total in totals]

    def largest(self, strip: Strip) -> Value:
        peak = Var(constant(float("-inf"), self.kind, self.span.lanes))
        for place in self._places(0, self.count):
            peak.set(maximum(peak, strip.read(place)))
        return peak.get()

    def first(self, strip: Strip) -> Value:
        return strip.data[self.span]


Line: TypeAlias = Row | Columns


class Planes(NamedTuple):
    """An input as a list of matrices with contiguous rows, to be taken as `Columns`."""

    data: Data
    walk: Walk
    stride: Int


def column_lanes(kind: Kind) -> int:
    """A cache line of float32, and at least two registers to hide latency."""
    return max(2 * lanes_of(kind), 16)


class Site(NamedTuple):
    """Where one unit's line lies in every array of a job."""

    line: Line
    outer: Int  # the index of the row or plane
    column: Int = None
    width: Int = None  # of a plane

    @classmethod
    def find(cls, unit: Int, count: Int, width: Int, kind: Kind) -> "Site":
        """A `width` of None means rows."""
        if width is None:
            return cls(Row(count, kind), unit)
        lanes = column_lanes(kind)
        outer, block = divmod(unit, ceil_div(width, lanes))
        span = Span(0, lanes, minimum(width - block * lanes, lanes))
        return cls(Columns(count, kind, span), outer, block * lanes, width)

    def input(self, source: Rows | Planes, buffer: Pointer) -> Strip:
        if isinstance(source, Rows):
            return Strip(source.row(self.outer, self.line.count, buffer))
        return Strip(source.data + (source.walk.offset(self.outer) + self.column), source.stride)

    def output(self, out: Pointer) -> Strip:
        if self.width is None:
            return Strip(out + self.outer * self.line.count)
        return Strip(out + (self.outer * self.line.count * self.width + self.column), self.width)

    def statistics(self, array: Pointer) -> Pointer:
        return array + (self.outer if self.width is None else self.outer * self.width + self.column)
