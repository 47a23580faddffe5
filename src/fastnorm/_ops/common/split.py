"""Merging the partial sums of a split sum, in float64 and in order. A unit is one element of the result."""

from typing import NamedTuple

from fastnorm._simd.control import loop, when
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.shuffle import any_lane
from fastnorm._simd.value import F64, Int, Value, Var, as_value, is_finite, lanes_of, select

SHRINK = 2.0**-64  # a sum that overflows on its way is tried once more on terms this much smaller


class Merge(NamedTuple):
    partials: Pointer  # (part, element)
    parts: Int
    stride: Int
    divisor: Int
    shrinkage: Int  # what the partial sums have been divided by already
    out: Pointer


def merge(job: Merge, start: Value, stop: Value) -> None:
    divisor = as_value(job.divisor).to(F64) / as_value(job.shrinkage).to(F64)

    def add_up(span: Span, factor: float) -> Value:
        total = Var(job.partials[span].to(F64) * factor)
        for part in loop(1, job.parts):
            total += job.partials[span.moved(part * job.stride)].to(F64) * factor
        with when(divisor * factor != 1):
            total.set(total / (divisor * factor))
        return total.get()

    for span in spans(stop - start, 4 * lanes_of(F64), start=start):
        result = Var(add_up(span, 1.0))
        with when(any_lane(~is_finite(result)), likely=False):
            result.set(select(is_finite(result), result, add_up(span, SHRINK)))
        job.out[span] = result
