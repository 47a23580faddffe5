"""Flash attention, for many queries. A unit is one block of one head's queries, on one part of the keys.

Everything is transposed, with a query in each lane: scores = k @ q.T and sums = v.T @ weights. The tile then reads k
and v where they lie, and the online softmax needs no sum or maximum across lanes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._ops.attention.careful import attend_carefully, careful_scratch, doubt
from fastnorm._ops.attention.dropping import drop_in_block
from fastnorm._ops.attention.heads import Attention, store_logsumexp
from fastnorm._ops.attention.merging import partial_size
from fastnorm._ops.attention.queries import Queries, hide, pack_scaled, widened_rows
from fastnorm._ops.common.matrices import Block, Panels, View, pack, panel_width
from fastnorm._ops.common.rows import fill
from fastnorm._ops.gemm import tile
from fastnorm._ops.gemm.tile import Left, Right
from fastnorm._ops.softmax.forward import finite_peak, reciprocal
from fastnorm._runtime import tuning
from fastnorm._simd.control import blocks, cases, loop, when
from fastnorm._simd.element import LARGEST, Element
from fastnorm._simd.math import exp_nonpositive
from fastnorm._simd.memory import Pointer, Span, padded, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import any_lane
from fastnorm._simd.value import (
    Int,
    Value,
    Var,
    ceil_div,
    constant,
    fma,
    maximum,
    minimum,
    unravel,
)

KEYS = tuning.Attention.KEY_TILES * tile.ROWS


def block_queries(element: Element) -> int:
    return max(tuning.Attention.QUERIES, panel_width(element))


class Spans(NamedTuple):
    """Samples that lie end to end, each with its own number of queries and keys."""

    starts: Pointer  # null if they do not
    heads: Int  # of a sample

    def narrowed(self, job: Attention, head: Value) -> Attention:
        first, queries, keys = Var(0), Var(job.queries), Var(job.keys)
        with when(self.starts.present):
            first.set(self.starts[head // self.heads])
            queries.set(self.starts[head // self.heads + 1] - first)
            keys.set(queries)
        q, k, v, out = (x._replace(data=x.data + first * x.row_stride) for x in (job.q, job.k, job.v, job.out))
        return job._replace(q=q, k=k, v=v, out=out, queries=queries.get(), keys=keys.get())


class Flash(NamedTuple):
    attention: Attention
    part: Int  # keys
    partials: Pointer  # null for one part; else (head, part, query, partial result), as `merge_parts` reads it
    spans: Spans

    def scratch(self) -> list[Buffer]:
        """q.T, scores, sums, each query's peak and total, and rows of k, v or out in the working type."""
        job, lanes = self.attention, block_queries(self.attention.wide)
        rows = KEYS * padded(job.depth + job.width, job.wide)
        sizes = job.depth * lanes, KEYS * lanes, job.width * lanes, lanes, lanes, rows
        return [Buffer(job.wide, size) for size in sizes] + careful_scratch(job)


class _State(NamedTuple):
    q: Block
    scores: Block  # which become the weights
    sums: Block
    peaks: Pointer
    totals: Pointer
    rows: Block


def _right(block: Block) -> Right:
    return Right(*block, panel_width(block.data.element), padded=True)


def _soften(state: _State, queries: Int, keys: Int, width: Int, is_first: Value) -> None:
    """Turn scores into weights relative to the new peak, and bring the earlier totals and sums to it too."""
    lanes = 2 * state.peaks.element.lanes
    for at in loop(0, queries, lanes):
        span = Span(at, lanes)
        highest = [Var(state.peaks[span]) for _ in range(2)]
        for key in loop(0, keys, 2):
            for turn, high in enumerate(highest):
                high.set(maximum(high, state.scores.at(minimum(key + turn, keys - 1)).data[span]))
        peak, total = finite_peak(maximum(*highest)), Var(constant(0, highest[0].kind, lanes))
        for key in loop(keys):
            weight = state.scores.at(key).data[span] = exp_nonpositive(state.scores.at(key).data[span] - peak)
            total += weight
        decay = exp_nonpositive(state.peaks[span] - peak)
        state.peaks[span], state.totals[span] = peak, fma(state.totals[span], decay, total)
        with when(~is_first & any_lane(span._replace(count=minimum(queries - at, lanes)).keep(decay, 1) != 1)):
            for column in loop(width):
                state.sums.at(column).data[span] *= decay


def _sum_over_keys(job: Attention, queries: Queries, state: _State, first_key: Int, end_key: Int) -> None:
    lanes = state.sums.row_stride
    fill(state.peaks, lanes, -LARGEST[job.wide.kind])
    fill(state.totals, lanes)
    fill(state.sums.data, job.width * lanes)
    k, v = job.k.view(queries.head), job.v.view(queries.head)
    for first, keys in blocks(first_key, minimum(queries.first + queries.number - 1 + job.lead, end_key), KEYS):
        rows = widened_rows(k.at(first), keys, job.depth, state.rows)
        tile.multiply(
            keys,
            queries.number,
            job.depth,
            Left(*rows),
            _right(state.q),
            state.scores,
            Block(Pointer.null(rows.data.element), 0),
        )
        hide(job, queries, first, keys, state.scores)
        _soften(state, queries.number, keys, job.width, first == first_key)
        with when(job.dropout.seed.present):
            drop_in_block(job.dropout, *queries, first, keys, state.scores)
        rows = widened_rows(v.at(first), keys, job.width, state.rows)
        tile.multiply(
            job.width, queries.number, keys, Left(*rows.transposed), _right(state.scores), state.sums, state.sums
        )


def _divide(state: _State, queries: Int, width: Int) -> None:
    """Finish the sums. Each query's peak gives way to a witness, which is 0 if all its sums are finite."""
    lanes = state.totals.element.lanes
    for at in loop(0, queries, lanes):
        span, factor = Span(at, lanes), reciprocal(state.totals[Span(at, lanes)])
        witness = Var(constant(0, factor.kind, lanes))
        for column in loop(width):
            value = state.sums.at(column).data[span] = state.sums.at(column).data[span] * factor
            witness += value * 0
        state.peaks[span] = witness


def _finish(job: Attention, queries: Queries, state: _State, careful: Sequence[Pointer]) -> None:
    lanes, out = job.wide.lanes, job.out.view(queries.head).at(queries.first)
    with when(job.logsumexp.present):
        for query in loop(queries.number):
            store_logsumexp(job, queries.head, queries.first + query, state.peaks[query], state.totals[query])
    _divide(state, queries.number, job.width)
    pack(queries.number, job.width, View(*state.sums, 1).transposed, Panels.plain(state.rows))
    for query in loop(queries.number):
        for span in spans(job.width, lanes):
            out.at(query).data[span] = state.rows.at(query).data[Span(span.at, span.lanes)]
        with when(doubt(state.peaks[query], state.totals[query]), likely=False):
            attend_carefully(job, queries.head, queries.first + query, *careful)


def _store_partials(job: Attention, queries: Int, state: _State, partials: Block) -> None:
    pack(queries, job.width, View(*state.sums, 1).transposed, Panels.plain(partials))
    for query in loop(queries):
        end = partials.at(query, job.width).data
        end[0], end[1] = state.peaks[query], state.totals[query]


def attend(flash: Flash, start: Value, stop: Value, *scratch: Pointer) -> None:
    job, wide = flash.attention, flash.attention.wide
    q, scores, sums, peaks, totals, rows, *careful = scratch
    lanes = block_queries(wide)
    widened = Block(rows, padded(job.depth + job.width, wide))
    state = _State(Block(q, lanes), Block(scores, lanes), Block(sums, lanes), peaks, totals, widened)
    fill(scores, KEYS * lanes)
    parts = maximum(ceil_div(job.keys, flash.part), 1)
    for unit in loop(start, stop):
        head, part, block = unravel(unit, parts, ceil_div(job.queries, lanes))
        own = flash.spans.narrowed(job, head)
        queries = Queries(head, block * lanes, minimum(own.queries - block * lanes, lanes))
        with when(queries.number > 0):
            pack_scaled(own, queries.number, own.q.view(head).at(queries.first), state.q)
            _sum_over_keys(own, queries, state, part * flash.part, minimum((part + 1) * flash.part, own.keys))
            for is_partial in cases(flash.partials.present):
                if is_partial:
                    first = (head * parts + part) * own.queries + queries.first
                    _store_partials(
                        own, queries.number, state, Block(flash.partials, partial_size(own.width, wide)).at(first)
                    )
                else:
                    _finish(own, queries, state, careful)
