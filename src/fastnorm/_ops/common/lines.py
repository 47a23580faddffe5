"""The three ways in which a kernel runs along the axis that it normalises, behind one interface.

What is known of a `Row` is a scalar. Of a `Band` of short rows, or of `Columns`, it is a vector with one lane for
each line. Code written on `Value`s serves all three.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.control import blocks, cases, loop
from fastnorm._simd.memory import Pointer, Span, output_spans, spans
from fastnorm._simd.shuffle import fold, fold_each, from_lanes, widened
from fastnorm._simd.value import F64, Int, Kind, Value, Var, constant, lanes_of, maximum, pairwise

BAND = 4
_CHAIN = 16  # the terms that a lane adds in the working type before its sum moves to float64
_UNROLL = 4
_LOWEST = float("-inf")


class Place(NamedTuple):
    """One vector's worth of a line."""

    span: Span
    row: Int = None  # of `Columns`
    member: int | None = None  # of a `Band`

    @property
    def parameter(self) -> Span | Value:
        """The index of this place's weight."""
        return self.span if self.row is None else self.row

    def pick(self, statistic: Value) -> Value:
        return statistic.lane(self.member) if self.member is not None and statistic.lanes else statistic


Step: TypeAlias = Sequence[Place]  # places that share their weight
Terms: TypeAlias = Callable[[Step, Sequence[Sequence[Value]]], Sequence[Sequence[Value]]]  # each place's sums, updated


def each(terms: Callable[[Place, Sequence[Value]], Sequence[Value]]) -> Terms:
    return lambda step, sums: [terms(*pair) for pair in zip(step, sums, strict=True)]


class Strip(NamedTuple):
    """One array's part of a line."""

    members: Sequence[Pointer]
    stride: Int = None  # between the rows of `Columns`

    def _find(self, place: Place) -> tuple[Pointer, Span]:
        return self.members[place.member or 0], place.span.moved(0 if place.row is None else place.row * self.stride)

    def or_else(self, condition: Value, other: "Strip") -> "Strip":
        """This strip if `condition` holds. Only for prefetching, since the other's stride and type are lost."""
        pairs = zip(self.members, other.members, strict=True)
        return self._replace(members=[mine.where(condition, theirs.view(mine.element)) for mine, theirs in pairs])

    def read(self, place: Place) -> Value:
        data, span = self._find(place)
        return data[span]

    def write(self, place: Place, value: Value) -> None:
        data, span = self._find(place)
        data[span] = value

    def write_beside(self, leader: "Strip", place: Place, value: Value) -> None:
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
        ) and span.slot * span.lanes * data.element.size % CACHE_LINE == 0:
            for lane in range(0, span.lanes, CACHE_LINE // data.element.size):
                data.prefetch(span.at + ahead + lane)


def _zeros(many: int, kind: Kind, lanes: int) -> list[Var]:
    return [Var(constant(0, kind, lanes)) for _ in range(many)]


def _add(step: Step, chains: Sequence[Sequence[Var]], terms: Terms) -> None:
    for place, sums, updated in zip(step, chains, terms(step, chains), strict=True):
        for chain, total in zip(sums, updated, strict=True):
            chain.set(place.span.keep(total, chain))


class Row(NamedTuple):
    """`length` contiguous elements."""

    length: Int
    kind: Kind
    registers: int = 1  # of one place, in `sums`

    @property
    def statistic(self) -> Span | int:
        """The index of this line's statistics."""
        return 0

    def steps(self, out: Strip, streaming: Int = 0) -> Iterator[Step]:
        data = out.members[0]
        registers = data.element.wide.size // data.element.size  # narrowing two at once saves shuffles
        for span in output_spans(data, self.length, registers * lanes_of(self.kind), streaming, _UNROLL // registers):
            yield [Place(span)]

    def sums(self, many: int, terms: Terms) -> list[Value]:
        """Float64 sums, in an order that depends on the length alone."""
        lanes, unroll = self.registers * lanes_of(self.kind), (_UNROLL if many < 3 else _UNROLL // 2) // self.registers
        totals = _zeros(many, F64, lanes_of(F64))
        for first, count in blocks(0, self.length, _CHAIN * unroll * lanes):
            chains = [_zeros(many, self.kind, lanes) for _ in range(unroll)]
            for span in spans(count, lanes, unroll, first):
                _add([Place(span)], [chains[span.slot]], terms)
            for total, parts in zip(totals, zip(*chains, strict=True), strict=True):
                total += widened(pairwise(parts), F64)
        return [fold(total) for total in totals]

    def largest(self, strip: Strip) -> Value:
        """Leaving out NaN."""
        peaks = [Var(constant(_LOWEST, self.kind, lanes_of(self.kind))) for _ in range(_UNROLL)]
        for span in spans(self.length, lanes_of(self.kind), _UNROLL):
            peaks[span.slot].set(maximum(peaks[span.slot], span.keep(strip.read(Place(span)), _LOWEST)))
        return fold(pairwise(peaks, maximum), maximum)

    def first(self, strip: Strip) -> Value:
        return strip.members[0][0]


class Band(NamedTuple):
    """Short rows side by side: they share their loops, their weights, and one vector's square root and division."""

    length: Int
    kind: Kind
    real: Int  # members; the others read zeros and write to scratch

    @property
    def statistic(self) -> Span:
        return Span(0, BAND, self.real)

    def steps(self, out: Strip, streaming: Int = 0) -> Iterator[Step]:
        return self._steps(0, self.length)

    def _steps(self, first: Int, count: Int) -> Iterator[Step]:
        for span in spans(count, lanes_of(self.kind), start=first):
            yield [Place(span, member=member) for member in range(BAND)]

    def sums(self, many: int, terms: Terms) -> list[Value]:
        lanes, totals = lanes_of(self.kind), _zeros(many, F64, BAND)
        for first, count in blocks(0, self.length, _CHAIN * lanes):
            chains = [_zeros(many, self.kind, lanes) for _ in range(BAND)]
            for step in self._steps(first, count):
                _add(step, chains, terms)
            for total, members in zip(totals, zip(*chains, strict=True), strict=True):
                total += fold_each(members).to(F64)
        return [total.get() for total in totals]

    def largest(self, strip: Strip) -> Value:
        peaks = [Var(constant(_LOWEST, self.kind, lanes_of(self.kind))) for _ in range(BAND)]
        for step in self._steps(0, self.length):
            for place, peak in zip(step, peaks, strict=True):
                peak.set(maximum(peak, place.span.keep(strip.read(place), _LOWEST)))
        return fold_each(peaks, maximum)

    def first(self, strip: Strip) -> Value:
        return from_lanes([member[0] for member in strip.members])


class Columns(NamedTuple):
    """The lines that run down `length` rows from the lanes of one span."""

    length: Int
    kind: Kind
    statistic: Span

    def steps(self, out: Strip, streaming: Int = 0) -> Iterator[Step]:
        return self._steps(0, self.length)

    def _steps(self, start: Int, stop: Int) -> Iterator[Step]:
        span = self.statistic
        for whole in cases(span.count == span.lanes):
            for row in loop(start, stop):
                yield [Place(Span(0, span.lanes) if whole else span, row)]

    def sums(self, many: int, terms: Terms) -> list[Value]:
        totals = _zeros(many, F64, self.statistic.lanes)
        for first, count in blocks(0, self.length, _CHAIN):
            chains = _zeros(many, self.kind, self.statistic.lanes)
            for step in self._steps(first, first + count):
                _add(step, [chains], terms)
            for total, chain in zip(totals, chains, strict=True):
                total += chain.to(F64)
        return [total.get() for total in totals]

    def largest(self, strip: Strip) -> Value:
        peak = Var(constant(_LOWEST, self.kind, self.statistic.lanes))
        for (place,) in self._steps(0, self.length):
            peak.set(maximum(peak, strip.read(place)))
        return peak.get()

    def first(self, strip: Strip) -> Value:
        return strip.members[0][self.statistic]


Line: TypeAlias = Row | Band | Columns
