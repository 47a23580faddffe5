"""The statistics of groups of channels, from the sums of their patches. Vectors run along the channels.

As in `statistics`, a group is first summed as it is. If it proves to lie far from zero, or its squares leave the type's
range, it gets another frame u = x * scale - centre and is summed again. No group's frames depend on another's.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block
from fastnorm._ops.norm.patches import MOST_COEFFICIENTS, ChannelGrid
from fastnorm._ops.norm.statistics import gain_and_rstd, is_far, scale_for_moments, scale_for_statistics
from fastnorm._runtime import tuning
from fastnorm._simd.control import blocks, cases, loop, when
from fastnorm._simd.element import FLOAT64, Element
from fastnorm._simd.memory import Pointer, Span, padded
from fastnorm._simd.shuffle import any_lane, fold
from fastnorm._simd.value import (
    F64,
    Bool,
    Float,
    Int,
    Value,
    Var,
    as_value,
    constant,
    is_finite,
    lanes_of,
    maximum,
    select,
    sqrt,
)

# In standard deviations. A line allows less, but here the second look is a trip to memory, and many channels take it.
_NEAR = 2.0
# The rows of a ledger's float64 table. Each part's sums follow the totals.
_STALE, _MEAN, _SPREAD, _GAIN, _TOTALS = range(5)


class Statistics(NamedTuple):
    """Float64 arrays with an element for each group of each sample. Either may be null."""

    mean: Pointer
    spread: Pointer
    is_variance: Int  # or else the spread is rstd


class Moments(NamedTuple):
    """h = (u - shift) * gain, and the same in the terms of x."""

    shift: Value
    gain: Value
    mean: Value
    variance: Value
    rstd: Value


def ledger_sizes(width: Int, parts: Int, sums: int, element: Element) -> tuple[Int, Int]:
    """The elements of the two tables of a ledger for this many channels."""
    return (_TOTALS + (1 + parts) * sums) * padded(width, FLOAT64), MOST_COEFFICIENTS * padded(width, element.wide)


def _spans(start: Int, stop: Int, registers: int = 1) -> Iterator[Span]:
    """All are masked: tables are small, and so a body is emitted once."""
    lanes = registers * lanes_of(F64)
    return (Span(at, lanes, count) for at, count in blocks(start, stop, lanes))


class Ledger(NamedTuple):
    """What is known of `width` channels of one sample, from `channel` on."""

    grid: ChannelGrid
    sample: Int
    channel: Int
    width: Int
    sums: int  # of a channel
    numbers: Block  # float64
    table: Block  # the coefficients, in the working type

    @property
    def share(self) -> Value:
        """Of one element in a group's mean."""
        return 1 / as_value(self.grid.each * self.grid.rows * self.grid.length).to(F64)

    @property
    def gain(self) -> Pointer:
        """Room for the gradient to keep it in."""
        return self.numbers.at(_GAIN).data

    def spans(self) -> Iterator[Span]:
        return _spans(0, self.width)

    def total(self, index: Int) -> Pointer:
        return self.numbers.at(_TOTALS + index).data

    def partials(self, part: Int) -> Block:
        return self.numbers.at(_TOTALS + (1 + part) * self.sums)

    def parameter(self, array: Pointer, span: Span, default: float) -> Value:
        return array.get(span.moved(self.channel), default).to(F64)

    def set_coefficients(self, span: Span, *values: Value, first: int = 2) -> None:
        for index, value in enumerate(values, first):
            self.table.at(index).data[span] = value

    def _frame(self, span: Span) -> list[Value]:
        return [self.table.at(index).data[span].to(F64) for index in range(2)]

    def _groups(self) -> Iterator[tuple[Value, Value]]:
        """Each group's index among the statistics, and its first channel here."""
        each = self.grid.each
        index = Var((self.sample * self.grid.channels + self.channel) // each)
        for first in loop(0, self.width, each):
            yield index.get(), first
            index += 1

    def _fill_group(self, row: Pointer, first: Int, value: Value) -> None:
        for span in _spans(first, first + self.grid.each):
            row[span] = value

    def pool(self, first_total: int) -> None:
        """Give each channel its group's sums of this total and the next."""
        for index in loop(first_total, select(self.grid.each > 1, first_total + 2, 0)):
            row = self.total(index)
            for first in loop(0, self.width, self.grid.each):
                total = Var(constant(0, F64, lanes_of(F64)))
                for span in _spans(first, first + self.grid.each):
                    total += row[span]
                self._fill_group(row, first, fold(total))

    def _given(self, given: Statistics, span: Span, eps: Float) -> tuple[Value, Value]:
        """The mean and rstd, which mean nothing unless they were given."""
        spread = Var(self.numbers.at(_SPREAD).data[span])
        with when(given.is_variance != 0):
            spread.set(1 / sqrt(spread + eps))
        return self.numbers.at(_MEAN).data[span], spread.get()

    def open(self, given: Statistics, eps: Float, needs_sums: Bool) -> None:
        """Choose the first frames."""
        for row, array in (_MEAN, given.mean), (_SPREAD, given.spread):
            with when(array.present):
                for index, first in self._groups():
                    self._fill_group(self.numbers.at(row).data, first, array[index])
        kind = self.table.data.element.kind
        for span in self.spans():
            self.numbers.at(_STALE).data[span] = select(needs_sums, 1.0, 0.0)
            for is_given in cases(given.mean.present & given.spread.present):
                scale, centre = constant(1, F64), constant(0, kind)
                if is_given:
                    mean, rstd = self._given(given, span, eps)
                    scale = scale_for_statistics(mean, rstd, kind)
                    centre = (mean * scale).to(kind)
                self.set_coefficients(span, scale, select(is_finite(centre), centre, 0), first=0)

    def is_stale(self) -> Value:
        """Whether any channel has not been summed in its present frame."""
        found = Var(False)
        for span in self.spans():
            found.set(found | any_lane(self.numbers.at(_STALE).data[span] != 0))
        return found.get()

    def merge(self) -> None:
        """Add the parts in order, and pool the sums of u and u * u."""
        for index in loop(self.sums):
            for span in _spans(0, self.width, tuning.Lines.UNROLL):
                total = Var(self.partials(0).at(index).data[span])
                for part in loop(1, self.grid.parts):
                    total += self.partials(part).at(index).data[span]
                self.total(index)[span] = total
        self.pool(0)

    def reframe(self, eps: Float, may_rescale: Bool, may_centre: Bool) -> None:
        kind, share = self.table.data.element.kind, self.share
        for span in self.spans():
            shift, square = (self.total(index)[span] * share for index in range(2))
            scale, centre = self._frame(span)
            factor = select(may_rescale, scale_for_moments(square, eps, kind).to(F64), 1)
            moves = is_far(shift, square, _NEAR) & (factor == 1) & may_centre
            self.set_coefficients(span, scale * factor, select(moves, centre + shift, centre), first=0)
            self.numbers.at(_STALE).data[span] = select(moves | (factor != 1), constant(1, F64), 0)

    def moments(self, span: Span, given: Statistics, eps: Float) -> Moments:
        """As far as they are not given, from the totals."""
        scale, centre = self._frame(span)
        unit = 1 / scale
        shift, square = (Var(self.total(index)[span] * self.share) for index in range(2))
        variance = maximum(square - shift * shift, 0)
        gain, rstd = map(Var, gain_and_rstd(variance, scale, as_value(eps)))
        with when(given.mean.present):
            shift.set(self.numbers.at(_MEAN).data[span] * scale - centre)
        with when(given.spread.present):
            rstd.set(self._given(given, span, eps)[1])
            gain.set(rstd * unit)
        return Moments(shift.get(), gain.get(), (centre + shift) * unit, variance * unit * unit, rstd.get())

    def note(self, span: Span, moments: Moments, wanted: Statistics) -> None:
        self.numbers.at(_MEAN).data[span] = moments.mean
        self.numbers.at(_SPREAD).data[span] = select(wanted.is_variance != 0, moments.variance, moments.rstd)

    def report(self, wanted: Statistics) -> None:
        """Write what was noted."""
        for row, array in (_MEAN, wanted.mean), (_SPREAD, wanted.spread):
            with when(array.present):
                for index, first in self._groups():
                    array[index] = self.numbers.at(row).data[first]
