"""Reducing by "add", "mul", "max" or "min", and the running results of doing so."""

from typing import NamedTuple

from fastnorm._ops.common.rows import PIECE, Rows, Walk, pieces
from fastnorm._ops.reduce.combining import combiner, identity
from fastnorm._runtime import tuning
from fastnorm._simd.control import loop, when
from fastnorm._simd.memory import Pointer, Span, vectors_then_scalars
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import fold
from fastnorm._simd.value import Int, Value, Var, minimum

_UNROLL = tuning.Lines.UNROLL


class Fold(NamedTuple):
    """The rows of `x` run along the reduced axes or along the kept ones, and `across` walks those of the other kind."""

    combine: str
    x: Rows
    width: Int  # of a row
    across: Walk
    results: Int
    terms: Int  # of a result
    part: Int  # the terms of a unit
    out: Pointer  # (part, result)
    out_walk: Walk

    def scratch(self) -> list[Buffer]:
        return [self.x.buffer(PIECE), Buffer(self.x.data.element.wide, PIECE)]

    def moved(self, index: Value) -> Rows:
        return self.x._replace(data=self.x.data + self.across.offset(index))

    def bounds(self, part: Value) -> tuple[Value, Value]:
        return part * self.part, minimum((part + 1) * self.part, self.terms)


def fold_along(job: Fold, start: Value, stop: Value, buffer: Pointer, _: Pointer) -> None:
    """With vectors along the reduced axes. A unit is one part of one result."""
    element = job.x.data.element
    combine, lanes = combiner(job.combine, element), element.lanes
    for part, result, _count in pieces(start, stop, job.results, 1):
        x, (vector, scalar) = job.moved(result), (Var(identity(job.combine, element, n)) for n in (lanes, 0))
        for row, first, count in pieces(*job.bounds(part), job.width, PIECE):
            terms, unrolled = x.row(row, count, buffer, first), count & -(_UNROLL * lanes)
            with when(unrolled != 0):
                several = Var(terms[Span(0, _UNROLL * lanes)])
                for at in loop(several.lanes, unrolled, several.lanes):
                    several.set(combine(several, terms[Span(at, several.lanes)]))
                vector.set(combine(vector, fold(several, combine, lanes)))
            for place in vectors_then_scalars(unrolled, count - unrolled, lanes):
                total = vector if isinstance(place, Span) else scalar
                total.set(combine(total, terms[place]))
        job.out[part * job.results + job.out_walk.offset(result)] = combine(scalar, fold(vector, combine))


def fold_down(job: Fold, start: Value, stop: Value, buffer: Pointer, totals: Pointer) -> None:
    """With vectors along the kept axes. A unit is one part of one result."""
    element = job.x.data.element
    combine, lanes = combiner(job.combine, element), element.lanes
    for part, first_result, results in pieces(start, stop, job.results, job.results):
        for row, first, count in pieces(first_result, first_result + results, job.width, PIECE):
            for at in loop(0, count, lanes):
                totals[Span(at, lanes)] = identity(job.combine, element)
            for term in loop(*job.bounds(part)):
                terms = job.moved(term).row(row, count, buffer, first)
                for place in vectors_then_scalars(0, count, lanes):
                    totals[place] = combine(totals[place], terms[place])
            out, done = job.out + part * job.results, row * job.width + first
            is_dense = (job.out_walk.inner_axes == 0) & (job.out_walk.stride == 1)
            for place in vectors_then_scalars(0, count, lanes, is_dense):
                out[place.moved(done) if isinstance(place, Span) else job.out_walk.offset(done + place)] = totals[place]


class Lines(NamedTuple):
    """Lines in rows of neighbours: element i of a line is at walk(row) + column * stride + i * step."""

    data: Pointer
    walk: Walk
    stride: Int
    step: Int

    def at(self, row: Value, column: Int | Span) -> tuple[Pointer, Int | Span]:
        """The start of a row, and the place there of one line or of a vector of adjacent ones."""
        return self.data + self.walk.offset(row), column if isinstance(column, Span) else column * self.stride


class Running(NamedTuple):
    combine: str
    x: Lines
    out: Lines
    columns: Int
    length: Int


def run_along(job: Running, start: Value, stop: Value) -> None:
    """Each line strictly in order, and adjacent lines side by side. A unit is one line."""
    element, are_adjacent = job.x.data.element, (job.x.stride == 1) & (job.out.stride == 1)
    combine = combiner(job.combine, element)
    for row, first, count in pieces(start, stop, job.columns, job.columns):
        for column in vectors_then_scalars(first, count, 2 * element.lanes, are_adjacent):
            (x, source), (out, place) = job.x.at(row, column), job.out.at(row, column)
            total = Var(identity(job.combine, element, column.lanes))
            for index in loop(job.length):
                total.set(combine(total, (x + index * job.x.step)[source]))
                (out + index * job.out.step)[place] = total
