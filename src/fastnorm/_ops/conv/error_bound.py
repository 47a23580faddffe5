"""Which sums of Winograd's method to keep. The others become NaN, and are then computed directly.

A sum's rounding error follows its whole filter and the largest pixel of its square. It is kept only if the magnitudes
of its own terms, sum(|w| |x|), are shown to outweigh that error 5000 times. Three lower bounds on them are tried, the
cheapest first:

1. For any unit > 0, |w| >= unit * (1 - hole), where hole = max(1 - |w| / unit, 0). By Cauchy and Schwarz, the terms
   come to at least unit * (sum(|x|) - norm(holes) * norm(x)). One factor is the filter's, and the other the window's.
2. The sum itself.
3. The terms, added one by one until they suffice.

A verdict depends on the sum's own filter and square alone, so no bit depends on how the work was cut.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block
from fastnorm._runtime import tuning
from fastnorm._simd.control import blocks, loop, repeat_while, when
from fastnorm._simd.element import Element
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.shuffle import any_lane, fold, split
from fastnorm._simd.value import (
    F32,
    Int,
    Kind,
    Value,
    Var,
    as_value,
    constant,
    fma,
    maximum,
    minimum,
    pairwise,
    select,
    sqrt,
)

_TOLERANCE = 2e-4 / 2**-24  # in roundings of the working type
# The error, in roundings of gain * norm(filter) * norm(largest pixel): for any sum, for each term that may round the
# way that the last did, and for each square root of the terms that follow a dominant one.
_ROUNDINGS, _PER_LIKE_TERM, _PER_ROOT = 8, 1.5, 2.0
_UNIT = 1 / 8  # of the mean |w|: trained filters then get their best bound


def _tiny(kind: Kind) -> float:
    """Above all that a sum of squares can lose to underflow."""
    return 2.0**-100 if kind == F32 else 2.0**-996


class Kernels(NamedTuple):
    """The weights of some output channels, as vectors of kernels. A kernel is the taps of one input channel."""

    data: Block  # a row for each tap
    taps: Int
    number: Int  # for each output channel
    apart: Int  # from an input channel to the next
    spans: Callable[[int], Iterator[Span]]  # of all but this many last input channels
    lanes: int
    share_a_filter: bool  # or else each lane is another output channel

    def sums(self, count: int) -> list[Var]:
        return [Var(constant(0, self.data.data.element.kind, self.lanes)) for _ in range(count)]

    def weights(self) -> Iterator[Pointer]:
        return (self.data.at(tap).data for tap in loop(self.taps))

    def merged(self, sums: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
        return fold(sums, combine) if self.share_a_filter else sums


def _roundings(kernels: Kernels, scale: Value, depth: Int, dominance: Value) -> Value:
    """Errors mostly cancel, and terms too. Both add up instead as far as each kernel resembles the next."""
    (cosines,) = kernels.sums(1)
    for span in kernels.spans(1):
        product, own, other = kernels.sums(3)
        for weights in kernels.weights():
            a, b = weights[span] * scale, weights[span.moved(kernels.apart)] * scale
            for total, left, right in (product, a, b), (own, a, a), (other, b, b):
                total.set(fma(left, right, total))
        cosines += span.keep(maximum(minimum(1, product / sqrt(own * other)), -1))  # the squares may underflow
    number, terms = (as_value(count).to(scale.kind) for count in (kernels.number, minimum(depth, tuning.Gemm.DEPTH)))
    likeness = maximum(kernels.merged(cosines) - 2 * sqrt(number), 0) / number  # beyond chance
    return _ROUNDINGS + _PER_LIKE_TERM * terms * likeness + _PER_ROOT * sqrt(terms) * dominance


class Gauge(NamedTuple):
    """What the bound needs of the weights of an output channel. A table of them has a row for each field."""

    unit: Value
    holes: Value
    noise: Value  # in units, for a reach of 1. It is infinite if every sum must be direct

    @classmethod
    def of(cls, kernels: Kernels, depth: Int) -> "Gauge":
        """For products of this depth."""
        total, zeros, holes, squares, peak = kernels.sums(5)
        for span in kernels.spans(0):
            for weights in kernels.weights():
                total += abs(weights[span])
                zeros.set(select(span.keep(weights[span], 1) == 0, 1, zeros))
        unit = kernels.merged(total) * (_UNIT / as_value(kernels.number * kernels.taps).to(total.kind))
        scale = 1 / unit
        for span in kernels.spans(0):
            (own,) = kernels.sums(1)
            for weights in kernels.weights():
                size = abs(weights[span]) * scale
                hole = span.keep(maximum(1 - size, 0))
                holes.set(fma(hole, hole, holes))
                own.set(fma(size, size, own))
            squares += own
            peak.set(maximum(peak, own))
        roundings = _roundings(kernels, scale, depth, kernels.merged(peak, maximum) / kernels.merged(squares))
        noise = sqrt(kernels.merged(squares)) * roundings / _TOLERANCE
        # The transforms would let a little through a weight of zero.
        is_fit = (kernels.merged(zeros) == 0) & (unit > _tiny(unit.kind)) & (unit < math.inf)
        fields = unit, sqrt(kernels.merged(holes)), noise
        return cls(*(select(is_fit, field, unfit) for field, unfit in zip(fields, (1, 0, math.inf), strict=True)))

    @classmethod
    def load(cls, table: Block, index: Int | Span) -> "Gauge":
        return cls(*(table.at(row).data[index] for row in range(3)))

    def store(self, table: Block, index: Int | Span) -> None:
        for row, value in enumerate(self):
            table.at(row).data[index] = value

    @classmethod
    def worst(cls, table: Block, channels: Int) -> "Gauge":
        """A window that has a margin with this has one with each of the channels."""
        zero = _zeros(table.data.element)
        fields = [Var(zero) for _ in cls._fields]
        for at, count in blocks(0, channels, zero.lanes):
            for field, value in zip(fields, cls.load(table, Span(at, zero.lanes, count)), strict=True):
                field.set(maximum(field, value))
        return cls(*(fold(field, maximum) for field in fields))


def _zeros(element: Element) -> Value:
    return constant(0, element.kind, element.lanes)


def any_is_fit(table: Block, channels: Int) -> Value:
    """Whether Winograd's method can serve any of these channels."""
    found, lanes = Var(False), table.data.element.lanes
    for at, count in blocks(0, channels, lanes):
        span = Span(at, lanes, count)
        found.set(found | any_lane(span.mask & (Gauge.load(table, span).noise < math.inf)))
    return found.get()


class Tally:
    """The sums of the magnitudes and of the squares of some inputs. A table of them has a row for each."""

    def __init__(self, kind: Kind, lanes: int) -> None:
        self.total, self.squares = (Var(constant(0, kind, lanes)) for _ in range(2))

    def add_input(self, x: Value) -> None:
        """One vector of them, or several."""
        vectors = split(x, self.total.lanes)
        self.total += pairwise([abs(vector) for vector in vectors])
        for vector in vectors:
            self.squares.set(fma(vector, vector, self.squares))

    def add_stored(self, table: Block, at: Int) -> None:
        span = Span(at, self.total.lanes)
        self.total += table.data[span]
        self.squares += table.at(1).data[span]

    @property
    def most_squares(self) -> Value:
        """No less than the true sum, even if that underflows; and never NaN, which a maximum could drop."""
        return minimum(math.inf, self.squares + minimum(self.total, _tiny(self.total.kind)))


class Inputs(NamedTuple):
    """What the bound needs of the inputs of an output position."""

    total: Value  # of their magnitudes
    norm: Value
    reach: Value  # the norm of the square's largest pixel, times the transforms' gain at this position

    @classmethod
    def load(cls, table: Block, index: Int | Span) -> "Inputs":
        return cls(*(table.at(row).data[index] for row in range(3)))

    def margin(self, gauge: Gauge) -> Value:
        """By how many units the first bound exceeds what is needed."""
        return self.total - fma(gauge.holes, self.norm, gauge.noise * self.reach)


class Summands(NamedTuple):
    """The terms of a vector of sums."""

    bias: Value
    steps: Int
    magnitudes: Callable[[Value], Value]  # the sum of those of one step


def discard_unproven(sums: Pointer, live: Value, gauge: Gauge, window: Inputs, terms: Summands, any_lost: Var) -> None:
    """Of the `live` lanes of one vector."""
    span, bias = Span(0, live.lanes), abs(terms.bias)
    fast, needed = sums[span], gauge.unit * gauge.noise * window.reach
    is_open = Var(live & ~(abs(fast - terms.bias) + bias > needed))
    is_open.set(is_open & ~(fma(window.margin(gauge), gauge.unit, bias) >= 0))
    with when(any_lane(is_open), likely=False):
        has_hope = (needed < math.inf) & (window.total > 0)
        seen, step = Var(bias), Var(0)
        with repeat_while(lambda: (step < terms.steps) & any_lane(is_open & has_hope)):
            seen += terms.magnitudes(step.get())
            is_open.set(is_open & ~(seen > needed))
            step += 1
        sums[span] = select(is_open, math.nan, fast)
        any_lost.set(any_lost | any_lane(is_open))
