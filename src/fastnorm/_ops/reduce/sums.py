"""Sums over any axes, kept in float64 between short trees in the working type.

A unit leaves a finished result, or if the summed length is cut into parts, a float64 partial sum to be merged.
A sum that comes out infinite or NaN is tried once more on shrunken terms, since a tree may overflow on its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._ops.common.lines import BAND, each
from fastnorm._ops.common.rows import PIECE, Rows, Walk, fill, pieces
from fastnorm._ops.common.sites import Grid, Sites
from fastnorm._ops.common.split import SHRINK
from fastnorm._runtime import tuning
from fastnorm._simd.control import cases, loop, repeat_while, switch, when
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.memory import Pointer, Span, advance, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import any_lane, fold, fold_each, widened
from fastnorm._simd.value import (
    F64,
    I64,
    Float,
    Int,
    Value,
    Var,
    as_value,
    ceil_div,
    constant,
    is_finite,
    lanes_of,
    minimum,
    pairwise,
    select,
    unravel,
)

TREE = tuning.Sums.TREE
_SLACK = 32  # lets the sums of a block be read and written in whole vectors


class Sum(NamedTuple):
    """out[outer, column] = sum over rows of x[outer, row, column]"""

    x: Rows  # of the first outer index
    outer: Walk
    rows: Int
    width: Int
    part: Int  # rows (`SumDown`) or elements (`SumAlong`) in a unit
    shrinkage: Int  # a power of two, which keeps the sum for a mean in range
    divisor: Int
    out: Pointer
    partials: Pointer  # null, or where the parts go in place of `out`
    part_stride: Int
    out_walk: Walk

    @property
    def scale(self) -> Value:
        return 1 / as_value(self.shrinkage).to(F64)

    def terms(self, outer: Int) -> Rows:
        return self.x._replace(data=self.x.data + self.outer.offset(outer))

    def targets(self, part: Int, outer: Int) -> Iterator[tuple[Pointer, Float]]:
        """Where a unit's results go, and what they are divided by."""
        offset = self.out_walk.offset(outer)
        for is_partial in cases(self.partials.present):
            if is_partial:
                yield self.partials + (part * self.part_stride + offset), 1.0
            else:
                yield self.out + offset, as_value(self.divisor).to(F64) * self.scale


class SumAlong(NamedTuple):
    """For a summed innermost axis: the columns are summed too. A unit is (outer, part)."""

    sum: Sum

    def scratch(self) -> list[Buffer]:
        return [self.sum.x.buffer(PIECE)]


def sum_along(along: SumAlong, start: Value, stop: Value, buffer: Pointer) -> None:
    job = along.sum
    lanes, length = job.x.data.element.lanes, job.rows * job.width

    def add_up(x: Rows, first: Int, end: Int, shrink: float) -> Value:
        total = Var(constant(0, F64, lanes_of(F64)))
        for row, column, count in pieces(first, end, job.width, select(x.step == 1, end - first, PIECE)):
            terms, piece = x.row(row, count, buffer, column), Var(constant(0, F64, lanes_of(F64)))
            whole = count & -(TREE * lanes) if shrink == 1 else 0
            run, each_turn = whole // tuning.Sums.STREAMS, TREE // tuning.Sums.STREAMS * lanes
            for at in loop(0, run, each_turn):
                places = [
                    at + stream * run + i for stream in range(tuning.Sums.STREAMS) for i in range(0, each_turn, lanes)
                ]
                piece += widened(pairwise([terms[Span(place, lanes)] for place in places]), F64)
            for span in spans(count - whole, lanes, start=whole):
                piece += widened(terms[span].to(F64) * shrink, F64)
            total += piece
        return fold(total) * (job.scale / shrink)

    for unit in loop(start, stop):
        outer, part = divmod(unit, ceil_div(length, job.part))
        x = job.terms(outer)
        first, end = part * job.part, minimum((part + 1) * job.part, length)
        total = Var(add_up(x, first, end, 1.0))
        with when(~is_finite(total), likely=False):
            total.set(add_up(x, first, end, SHRINK))
        for out, divisor in job.targets(part, outer):
            out[0] = total / divisor


class TinySum(NamedTuple):
    """Contiguous rows that lie evenly spaced."""

    x: Pointer
    rows: Int
    stride: Int
    length: Int
    divisor: Int
    out: Pointer


def sum_tiny_rows(job: TinySum, start: Value, stop: Value) -> None:
    """Each row is one tree over a few short vectors, with no loop of its own. A unit is a band of rows."""
    divisor = as_value(job.divisor).to(F64)
    for vectors in switch(ceil_div(job.length, TREE), range(1, tuning.Sums.TINY // TREE + 1)):
        whole = (vectors - 1) * TREE
        places = [*(Span(at, TREE) for at in range(0, whole, TREE)), Span(whole, TREE, job.length - whole)]

        def store_band(first: Int, real: Int | None) -> None:
            rows = [job.x + (first + (i if real is None else minimum(real - 1, i))) * job.stride for i in range(BAND)]

            def sums(shrink: float) -> Value:
                return fold_each([pairwise([row[place] * shrink for place in places]) for row in rows]).to(F64)

            results = Var(sums(1.0))
            with when(job.divisor != 1):
                results.set(results / divisor)
            with when(any_lane(~is_finite(results)), likely=False):
                results.set(select(is_finite(results), results, sums(SHRINK) / (divisor * SHRINK)))
            job.out[Span(first, BAND, real)] = results

        end = minimum(stop * BAND, job.rows)
        for first in loop(start * BAND, end & -BAND, BAND):
            store_band(first, None)
        with when(end % BAND != 0):
            store_band(end & -BAND, end % BAND)


class ShortSum(NamedTuple):
    grid: Grid
    x: Rows
    divisor: Int
    out: Pointer

    def scratch(self) -> list[Buffer]:
        return self.grid.scratch(self.x)


def sum_short_rows(job: ShortSum, start: Value, stop: Value, *scratch: Pointer) -> None:
    """One result for each row. A unit is a band of them."""
    for site in Sites(job.grid, [job.x], scratch)(start, stop):
        (x,) = filter(None, site.inputs)

        def result(shrink: float) -> Value:
            (total,) = site.line.sums(1, each(lambda place, sums: [sums[0] + x.read(place) * shrink]))
            return total / (as_value(job.divisor).to(F64) * shrink)

        results = Var(result(1.0))
        with when(any_lane(~is_finite(results)), likely=False):
            results.set(select(is_finite(results), results, result(SHRINK)))
        site.statistics(job.out)[site.line.statistic] = results


def _add_rows(
    x: Rows, first: Int, end: Int, column: Int, count: Int, sums: Pointer, buffer: Pointer, shrink: float
) -> None:
    lanes = x.data.element.lanes
    fill(sums, count + lanes)
    row = Var(first)
    for tree in (TREE, 4, 2, 1) if shrink == 1 else (1,):
        with repeat_while(lambda: row + tree <= end):
            rows = [x.row(row + i, count, buffer + i * count, column) for i in range(tree)]
            for span in spans(count, lanes):
                sums[Span(span.at, lanes)] += pairwise([terms[span] for terms in rows]).to(F64) * shrink
            row += tree


class SumDown(NamedTuple):
    """For a kept, or a short, innermost axis. A unit is (outer, part, block of columns)."""

    sum: Sum
    out_step: Int
    block: Int  # of a row's elements in a unit
    repeats: Int  # runs of the kept columns in a row
    group: Int  # neighbouring terms that make one kept column
    has_few_rows: Int  # evenly spaced and contiguous, like the results, and neither joined nor shrunk

    def scratch(self) -> list[Buffer]:
        sums = Buffer(FLOAT64, self.block + _SLACK)
        return [sums, sums, self.sum.x.buffer(TREE * self.block)]


def _scale(sums: Pointer, count: Int, scale: Value) -> Value:
    """Return whether any sum is not finite."""
    lanes = lanes_of(F64)
    witness = Var(constant(0, I64, lanes))  # x - x is 0 unless x is not finite
    for at in loop(0, count, lanes):
        scaled = sums[Span(at, lanes)] = sums[Span(at, lanes)] * scale
        witness.set(witness | (scaled - scaled).view(I64))
    return any_lane(witness != 0)


def _mend(sums: Pointer, retried: Pointer, count: Int, scale: Value) -> None:
    for at in loop(0, count, lanes_of(F64)):
        span = Span(at, lanes_of(F64))
        sums[span] = select(is_finite(sums[span]), sums[span], retried[span] * scale)


def _fold_columns(sums: Pointer, count: Value, repeats: Int, group: Int) -> Value:
    """Add up the sums that belong to one kept column, and return how many those are."""
    period = count // repeats
    for at in loop(period, count, period):
        for index in loop(period):
            sums[index] += sums[at + index]
    with when(group > 1):
        for index in loop(period // group):
            total = Var(sums[index * group])
            for term in loop(1, group):
                total += sums[index * group + term]
            sums[index] = total
    return period // group


def _sum_few_rows(job: Sum, x: Rows, column: Int, count: Int, out: Pointer) -> Value:
    """In one pass, with the order of `_add_rows` and the sums in registers. Return whether all are finite."""
    lanes, is_finite_so_far = 2 * x.data.element.lanes, Var(True)
    for span in spans(count, lanes):
        total, row, address = Var(constant(0, F64, lanes)), Var(0), Var((x.data + column).address)
        for tree in TREE, 4, 2, 1:
            with repeat_while(lambda: row + tree <= job.rows):
                rows = [advance(address, x.data.element, x.walk.stride) for _ in range(tree)]
                total += pairwise([terms[span] for terms in rows]).to(F64)
                row += tree
        is_finite_so_far.set(is_finite_so_far & is_finite(fold(total.get())))
        with when(job.divisor != 1):
            total.set(total / as_value(job.divisor).to(F64))
        out[span] = total
    return is_finite_so_far.get()


def sum_down(down: SumDown, start: Value, stop: Value, sums: Pointer, retried: Pointer, buffer: Pointer) -> None:
    job = down.sum
    for unit in loop(start, stop):
        outer, part, block = unravel(unit, ceil_div(job.rows, job.part), ceil_div(job.width, down.block))
        x, column = job.terms(outer), block * down.block
        count = minimum(job.width - column, down.block)
        extent = part * job.part, minimum((part + 1) * job.part, job.rows), column, count
        is_done = Var(False)
        with when(down.has_few_rows != 0):
            is_done.set(_sum_few_rows(job, x, column, count, job.out + (job.out_walk.offset(outer) + column)))
        with when(~is_done):
            _add_rows(x, *extent, sums, buffer, 1.0)
            with when(_scale(sums, count, job.scale), likely=False):
                _add_rows(x, *extent, retried, buffer, SHRINK)
                _mend(sums, retried, count, job.scale / SHRINK)
            kept = _fold_columns(sums, count, down.repeats, down.group)
            for out, divisor in job.targets(part, outer):
                _store(out + column // down.group * down.out_step, down.out_step, sums, kept, divisor)


def _store(out: Pointer, step: Int, sums: Pointer, count: Int, divisor: Float) -> None:
    for contiguous in cases(step == 1):
        if contiguous:
            for divides in cases(divisor != 1):
                for span in spans(count, out.element.lanes):
                    total = sums[Span(span.at, span.lanes)]
                    out[span] = total / divisor if divides else total
        else:
            for index in loop(count):
                out[index * step] = sums[index] / divisor
