"""The three ways in which a kernel runs along the axis that it normalises, behind one interface.

What is known of a `Row` is a scalar. Of a `Band` of short rows, or of `Columns`, it is a vector with one lane for
each line. Code written on `Value`s serves all three.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from fastnorm._runtime import tuning
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.control import blocks, cases, loop
from fastnorm._simd.memory import Pointer, Span, output_spans, spans
from fastnorm._simd.shuffle import fold, fold_each, from_lanes, widened
from fastnorm._simd.value import F64, Bool, Int, Kind, Value, Var, ceil_div, constant, lanes_of, maximum, pairwise

BAND = 4  # rows, whose folded sums make one short vector
_LOWEST = float("-inf")


class Place(NamedTuple):
    """One vector's worth of a line."""

    span: Span
    row: Int | None = None  # of `Columns`
    member: int | None = None  # of a `Band`

    @property
    def parameter(self) -> Span | Int:
        """The index of this place's weight."""
        return self.span if self.row is None else self.row

    def pick(self, statistic: Value) -> Value:
        return statistic.lane(self.member) if self.member is not None and statistic.lanes else statistic


Places: TypeAlias = Sequence[Place]  # places that share their weight
Terms: TypeAlias = Callable[
    [Places, Sequence[Sequence[Value]]], Sequence[Sequence[Value]]
]  # each place's sums, updated


def each(terms: Callable[[Place, Sequence[Value]], Sequence[Value]]) -> Terms:
    return lambda places, sums: [terms(*pair) for pair in zip(places, sums, strict=True)]


class Cells(NamedTuple):
    """One array's part of a line."""

    members: Sequence[Pointer]
    stride: Int = 0  # between the rows of `Columns`

    def _find(self, place: Place) -> tuple[Pointer, Span]:
        return self.members[place.member or 0], place.span.moved(0 if place.row is None else place.row * self.stride)

    def or_else(self, condition: Bool, other: "Cells") -> "Cells":
        """These cells if `condition` holds. Only for prefetching, since the other's stride and type are lost."""
        pairs = zip(self.members, other.members, strict=True)
        return self._replace(members=[mine.where(condition, theirs.view(mine.element)) for mine, theirs in pairs])

    def read(self, place: Place) -> Value:
        data, span = self._find(place)
        return data[span]

    def write(self, place: Place, value: Value) -> None:
        data, span = self._find(place)
        data[span] = value

    def write_beside(self, leader: "Cells", place: Place, value: Value) -> None:
        """Write at a place that was chosen for `leader`, and so may not be aligned for streaming here."""
        mine, other = self.members[0], leader.members[0]
        alike = mine.element is other.element and (mine.address ^ other.address) & (CACHE_LINE - 1) == 0
        for streaming in cases(place.span.streaming and alike):
            self.write(place._replace(span=place.span._replace(streaming=streaming)), value)

    def prefetch(self, place: Place, ahead: Int = 0) -> None:
        """Once for each cache line, as far as unrolling can tell."""
        data, span = self._find(place)
        if (
            span.count is None or place.row is not None
        ) and span.turn * span.lanes * data.element.size % CACHE_LINE == 0:
            for lane in range(0, span.lanes, CACHE_LINE // data.element.size):
                data.prefetch(span.at + ahead + lane)


def zeros(many: int, kind: Kind, lanes: int) -> list[Var]:
    return [Var(constant(0, kind, lanes)) for _ in range(many)]


def _add(places: Places, chains: Sequence[Sequence[Var]], terms: Terms) -> None:
    for place, sums, updated in zip(places, chains, terms(places, chains), strict=True):
        for chain, total in zip(sums, updated, strict=True):
            chain.set(place.span.keep(total, chain))


def part_length(length: Int) -> Int:
    """A row's sums are made in parts of this length, whether one thread makes them or many."""
    return tuning.Lines.PART * ceil_div(length, tuning.Lines.PART * tuning.Lines.MOST_PARTS)


class Row(NamedTuple):
    """`length` contiguous elements."""

    length: Int
    kind: Kind

    @property
    def statistic(self) -> Span | int:
        """The index of this line's statistics."""
        return 0

    @property
    def written(self) -> tuple[Int, Int]:
        """The first element that `sweep` visits, and their number."""
        return 0, self.length

    def sweep(self, out: Cells, streaming: Int = 0) -> Iterator[Places]:
        return sweep_range(out, *self.written, self.kind, streaming)

    def part_sums(self, first: Int, count: Int, many: int, terms: Terms, registers: int) -> list[Value]:
        lanes, unroll = registers * lanes_of(self.kind), tuning.Lines.UNROLL // (1 if many < 3 else 2) // registers
        totals = zeros(many, F64, lanes_of(F64))
        for start, length in blocks(first, first + count, tuning.Lines.CHAIN * unroll * lanes):
            chains = [zeros(many, self.kind, lanes) for _ in range(unroll)]
            for span in spans(length, lanes, unroll, start):
                _add([Place(span)], [chains[span.turn]], terms)
            for total, turns in zip(totals, zip(*chains, strict=True), strict=True):
                total += widened(pairwise(turns), F64)
        return [fold(total) for total in totals]

    def sums(self, many: int, terms: Terms, registers: int = 1) -> list[Value]:
        """Float64 sums, in an order that depends on the length alone. A place has this many `registers`."""
        totals = [Var(constant(-0.0, F64)) for _ in range(many)]
        for first, count in blocks(0, self.length, part_length(self.length)):
            for total, partial in zip(totals, self.part_sums(first, count, many, terms, registers), strict=True):
                total += partial
        return [total.get() for total in totals]

    def part_largest(self, first: Int, count: Int, cells: Cells) -> Value:
        peaks = [Var(constant(_LOWEST, self.kind, lanes_of(self.kind))) for _ in range(tuning.Lines.UNROLL)]
        for span in spans(count, lanes_of(self.kind), tuning.Lines.UNROLL, first):
            peaks[span.turn].set(maximum(peaks[span.turn], span.keep(cells.read(Place(span)), _LOWEST)))
        return fold(pairwise(peaks, maximum), maximum)

    def largest(self, cells: Cells) -> Value:
        """Leaving out NaN."""
        return self.part_largest(0, self.length, cells)

    def first(self, cells: Cells) -> Value:
        return cells.members[0][0]


def sweep_range(out: Cells, first: Int, count: Int, kind: Kind, streaming: Int) -> Iterator[Places]:
    data = out.members[0]
    registers = data.element.wide.size // data.element.size  # narrowing two at once saves shuffles
    unroll = tuning.Lines.UNROLL // registers
    for span in output_spans(data + first, count, registers * lanes_of(kind), streaming, unroll):
        yield [Place(span.moved(first))]


class Band(NamedTuple):
    """Short rows side by side: they share their loops, their weights, and one vector's square root and division."""

    length: Int
    kind: Kind
    real: Int  # members; the others read zeros and write to scratch

    @property
    def statistic(self) -> Span:
        return Span(0, BAND, self.real)

    def sweep(self, out: Cells, streaming: Int = 0) -> Iterator[Places]:
        return self._sweep(0, self.length)

    def _sweep(self, first: Int, count: Int) -> Iterator[Places]:
        for span in spans(count, lanes_of(self.kind), start=first):
            yield [Place(span, member=member) for member in range(BAND)]

    def sums(self, many: int, terms: Terms, registers: int = 1) -> list[Value]:
        lanes, totals = lanes_of(self.kind), zeros(many, F64, BAND)
        for first, count in blocks(0, self.length, tuning.Lines.CHAIN * lanes):
            chains = [zeros(many, self.kind, lanes) for _ in range(BAND)]
            for places in self._sweep(first, count):
                _add(places, chains, terms)
            for total, members in zip(totals, zip(*chains, strict=True), strict=True):
                total += fold_each(members).to(F64)
        return [total.get() for total in totals]

    def largest(self, cells: Cells) -> Value:
        peaks = [Var(constant(_LOWEST, self.kind, lanes_of(self.kind))) for _ in range(BAND)]
        for places in self._sweep(0, self.length):
            for place, peak in zip(places, peaks, strict=True):
                peak.set(maximum(peak, place.span.keep(cells.read(place), _LOWEST)))
        return fold_each(peaks, maximum)

    def first(self, cells: Cells) -> Value:
        return from_lanes([member[0] for member in cells.members])


class Columns(NamedTuple):
    """The lines that run down `length` rows from the lanes of one span."""

    length: Int
    kind: Kind
    statistic: Span

    def sweep(self, out: Cells, streaming: Int = 0) -> Iterator[Places]:
        return self._sweep(0, self.length)

    def _sweep(self, start: Int, stop: Int) -> Iterator[Places]:
        span = self.statistic
        for whole in cases(span.length == span.lanes):
            for row in loop(start, stop):
                yield [Place(Span(0, span.lanes) if whole else span, row)]

    def sums(self, many: int, terms: Terms, registers: int = 1) -> list[Value]:
        totals = zeros(many, F64, self.statistic.lanes)
        for first, count in blocks(0, self.length, tuning.Lines.CHAIN):
            chains = zeros(many, self.kind, self.statistic.lanes)
            for places in self._sweep(first, first + count):
                _add(places, [chains], terms)
            for total, chain in zip(totals, chains, strict=True):
                total += chain.to(F64)
        return [total.get() for total in totals]

    def largest(self, cells: Cells) -> Value:
        peak = Var(constant(_LOWEST, self.kind, self.statistic.lanes))
        for (place,) in self._sweep(0, self.length):
            peak.set(maximum(peak, cells.read(place)))
        return peak.get()

    def first(self, cells: Cells) -> Value:
        return cells.members[0][self.statistic]


class Line(Protocol):
    @property
    def length(self) -> Int: ...
    @property
    def kind(self) -> Kind: ...
    @property
    def statistic(self) -> Span | int: ...
    def sweep(self, out: Cells, streaming: Int = 0) -> Iterator[Places]: ...
    def sums(self, many: int, terms: Terms, registers: int = 1) -> list[Value]: ...
    def largest(self, cells: Cells) -> Value: ...
    def first(self, cells: Cells) -> Value: ...
