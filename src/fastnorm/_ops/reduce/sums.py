"""Sums over any axes, kept in float64 between short trees in the working type.

A unit leaves a finished result, or if the summed length is cut into chunks, a float64 share for a second step.
A sum that comes out infinite or NaN is tried once more on shrunken terms, since a tree may overflow on its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._ops.common.lines import each
from fastnorm._ops.common.rows import Rows, Walk, fill, pieces
from fastnorm._ops.common.sites import Grid, Sites
from fastnorm._simd.control import cases, loop, repeat_while, when
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.memory import Data, Pointer, Scratch, Span, spans
from fastnorm._simd.shuffle import any_lane, fold, widened
from fastnorm._simd.value import (
    F64,
    I64,
    Float,
    Int,
    Value,
    Var,
    ceil_div,
    constant,
    is_finite,
    lanes_of,
    minimum,
    pairwise,
    select,
    unravel,
)

TREE = 8  # terms added in the working type
PIECE = 2048  # the most elements of a strided row that are gathered at once
SLACK = 32  # lets the sums of a block be read and written in whole vectors
_STREAMS = 2  # parts of a long row that are read side by side, which keeps more cache lines in flight
_SHRINK = 2.0**-64


class Sum(NamedTuple):
    """out[outer, column] = sum over rows of x[outer, row, column]. `sum_along` sums the columns too."""

    x: Rows  # of the first outer index
    outer: Walk
    outers: Int
    rows: Int
    width: Int
    chunk: Int  # rows (`sum_down`) or elements (`sum_along`) in a unit
    scale: Float  # a power of two, which keeps the sum for a mean in range
    divisor: Float
    out: Data
    shares: Data  # null, or where the chunks go in place of `out`
    share_stride: Int
    out_walk: Walk
    # Only `sum_down` reads the rest. A row holds `repeats` runs of the kept columns, each column `group` terms wide.
    out_step: Int = 1
    block: Int = 1  # of a row's elements in a unit
    repeats: Int = 1
    group: Int = 1


def _targets(job: Sum, chunk: Int, outer: Int) -> Iterator[tuple[Pointer, Float]]:
    """Where a unit's results go, and what they are divided by."""
    offset = job.out_walk.offset(outer)
    for is_share in cases(job.shares.present):
        yield (job.shares + (chunk * job.share_stride + offset), 1.0) if is_share else (job.out + offset, job.divisor)


def sum_along(job: Sum, start: Int, stop: Int, scratch: Scratch) -> None:
    """For a summed innermost axis. A unit is (outer, chunk)."""
    element = job.x.data.element
    lanes, buffer = element.lanes, job.x.buffer(scratch, PIECE)
    length = job.rows * job.width

    def add_up(x: Rows, first: Int, end: Int, shrink: float) -> Value:
        total = Var(constant(0, F64, lanes_of(F64)))
        for row, column, count in pieces(first, end, job.width, select(x.step == 1, end - first, PIECE)):
            terms, piece = x.row(row, count, buffer, column), Var(constant(0, F64, lanes_of(F64)))
            whole = count & -(TREE * lanes) if shrink == 1 else 0
            run, each_turn = whole // _STREAMS, TREE // _STREAMS * lanes
            for at in loop(0, run, each_turn):
                places = [at + stream * run + i for stream in range(_STREAMS) for i in range(0, each_turn, lanes)]
                piece += widened(pairwise([terms[Span(place, lanes)] for place in places]), F64)
            for span in spans(count - whole, lanes, start=whole):
                piece += widened(terms[span].to(F64) * shrink, F64)
            total += piece
        return fold(total) * (job.scale / shrink)

    for unit in loop(start, stop):
        outer, chunk = divmod(unit, ceil_div(length, job.chunk))
        x = job.x._replace(data=job.x.data + job.outer.offset(outer))
        first, end = chunk * job.chunk, minimum((chunk + 1) * job.chunk, length)
        total = Var(add_up(x, first, end, 1.0))
        with when(~is_finite(total), likely=False):
            total.set(add_up(x, first, end, _SHRINK))
        for out, divisor in _targets(job, chunk, outer):
            out[0] = total / divisor


class ShortSum(NamedTuple):
    grid: Grid
    x: Rows
    divisor: Float
    out: Data


def sum_short_rows(job: ShortSum, start: Int, stop: Int, scratch: Scratch) -> None:
    """One result for each row. A unit is a band of them."""
    for site in Sites(job.grid, [job.x], scratch)(start, stop):
        (x,) = filter(None, site.inputs)

        def result(shrink: float) -> Value:
            (total,) = site.line.sums(1, each(lambda place, sums: [sums[0] + x.read(place) * shrink]))
            return total / (job.divisor * shrink)

        results = Var(result(1.0))
        with when(any_lane(~is_finite(results)), likely=False):
            results.set(select(is_finite(results), results, result(_SHRINK)))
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


def sum_down(job: Sum, start: Int, stop: Int, scratch: Scratch) -> None:
    """For a kept, or a short, innermost axis. A unit is (outer, chunk, block of columns)."""
    sums, retried = (scratch.take(FLOAT64, job.block + SLACK) for _ in range(2))
    buffer = job.x.buffer(scratch, TREE * job.block)
    for unit in loop(start, stop):
        outer, chunk, block = unravel(unit, ceil_div(job.rows, job.chunk), ceil_div(job.width, job.block))
        x = job.x._replace(data=job.x.data + job.outer.offset(outer))
        column = block * job.block
        count = minimum(job.width - column, job.block)
        extent = chunk * job.chunk, minimum((chunk + 1) * job.chunk, job.rows), column, count
        _add_rows(x, *extent, sums, buffer, 1.0)
        whole = Span(0, lanes_of(F64))
        witness = Var(constant(0, I64, whole.lanes))  # x - x is 0 unless x is not finite
        for at in loop(0, count, whole.lanes):
            scaled = sums[whole.moved(at)] = sums[whole.moved(at)] * job.scale
            witness.set(witness | (scaled - scaled).view(I64))
        with when(any_lane(witness != 0), likely=False):
            _add_rows(x, *extent, retried, buffer, _SHRINK)
            for at in loop(0, count, whole.lanes):
                total = sums[whole.moved(at)]
                sums[whole.moved(at)] = select(
                    is_finite(total), total, retried[whole.moved(at)] * (job.scale / _SHRINK)
                )
        period = count // job.repeats
        for at in loop(period, count, period):
            for index in loop(period):
                sums[index] += sums[at + index]
        kept = period // job.group
        with when(job.group > 1):
            for index in loop(kept):
                total = Var(sums[index * job.group])
                for term in loop(1, job.group):
                    total += sums[index * job.group + term]
                sums[index] = total
        for out, divisor in _targets(job, chunk, outer):
            _store(out + column // job.group * job.out_step, job.out_step, sums, kept, divisor)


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
