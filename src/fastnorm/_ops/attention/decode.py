"""Attention for few queries against many keys, which is bound by reading k and v.

A unit is one key head's block of keys, read once for all the query heads that it serves. It leaves a share for each
query: its sums, its peak and its total. A second step merges the shares, in order.
"""

from typing import NamedTuple

from fastnorm._ops.attention.heads import HIDDEN, Attention, add_seen_values, masked
from fastnorm._ops.common.lines import Row, Strip
from fastnorm._ops.common.matrices import Block, View, panel_width
from fastnorm._ops.common.rows import fill
from fastnorm._ops.gemm import tile
from fastnorm._ops.gemm.dot_tile import Lines, dot_tiles
from fastnorm._ops.gemm.tile import Left, Right
from fastnorm._ops.softmax.forward import exponentiate, share
from fastnorm._simd.control import loop, when
from fastnorm._simd.element import Element
from fastnorm._simd.math import exp_nonpositive
from fastnorm._simd.memory import Data, Pointer, Scratch, Span, padded, spans
from fastnorm._simd.shuffle import any_lane
from fastnorm._simd.value import Int, Value, Var, ceil_div, constant, fma, is_finite, maximum, minimum

KEYS = 128


class Decode(NamedTuple):
    attention: Attention  # whose q, k, v and masks have contiguous rows
    group: Int  # query heads of a key head
    shares: Data  # (key head, block of keys, query of the group, share)

    @property
    def share_size(self) -> Int:
        return padded(self.attention.width + 2, self.shares.element)


def scratch_pieces(job: Decode) -> list[tuple[Element, Int]]:
    """The scaled queries, their scores and their weights."""
    wide, rows = job.shares.element, job.group * job.attention.queries
    return [(wide, rows * padded(job.attention.depth, wide)), (wide, rows * KEYS), (wide, rows * KEYS)]


def _soften(
    job: Attention, head: Int, query: Int, first_key: Int, keys: Int, scores: Pointer, weights: Pointer
) -> tuple[Value, Value]:
    """Turn one query's scores into weights, and return their peak and their total."""
    with when(job.allowed.data.present | job.added.data.present):
        masks = [mask.view(head).at(query, first_key).data for mask in (job.allowed, job.added)]
        for span in spans(keys, scores.element.lanes):
            scores[span] = masked(job, scores[span], lambda which: masks[which][span])
    for key in loop(maximum(query + job.lead - first_key, 0), keys):
        scores[key] = HIDDEN
    return exponentiate(Row(keys, scores.element.kind), Strip([scores]), Strip([weights]))


def attend_by_parts(decode: Decode, start: Int, stop: Int, scratch: Scratch) -> None:
    job, wide = decode.attention, decode.shares.element
    q_buffer, *buffers = (scratch.take(*piece) for piece in scratch_pieces(decode))
    q, rows = Block(q_buffer, padded(job.depth, wide)), decode.group * job.queries
    scores, weights = (Block(buffer, KEYS) for buffer in buffers)
    for unit in loop(start, stop):
        key_head, block = divmod(unit, ceil_div(job.keys, KEYS))
        first_head, first_key = key_head * decode.group, block * KEYS
        keys = minimum(job.keys - first_key, KEYS)
        k, v = (heads.view(first_head).at(first_key) for heads in (job.k, job.v))
        shares = Block(decode.shares, decode.share_size).at(unit * rows)
        for head in loop(decode.group):
            for query in loop(job.queries):
                source, scaled = job.q.view(first_head + head).at(query).data, q.at(head * job.queries + query).data
                for span in spans(job.depth, wide.lanes):
                    scaled[span] = source[span] * job.scale.to(wide.kind)
        for row, span, products in dot_tiles(rows, keys, Lines(job.depth), q, lambda key: k.at(key).data, wide):
            scores.at(row).data[Span(span.at, span.lanes)] = products
        for head in loop(decode.group):
            for query in loop(job.queries):
                row = head * job.queries + query
                end, lines = shares.at(row, job.width).data, (scores.at(row).data, weights.at(row).data)
                end[0], end[1] = _soften(job, first_head + head, query, first_key, keys, *lines)
        tile.multiply(
            rows, job.width, keys, Left(*weights, 1), Right(v.data, v.row_stride, panel_width(wide)), shares, None
        )
        for row in loop(rows):
            sums, witness = shares.at(row).data, Var(constant(0, wide.kind, wide.lanes))
            for span in spans(job.width, wide.lanes):
                witness += sums[span]
            with when(any_lane(~is_finite(witness)), likely=False):
                for column in loop(job.width):
                    sums[column] = 0.0
                factors = View(*weights.at(row), 1), Block(*v[:2])
                add_seen_values(1, job.width, keys, *factors, shares.at(row), scores.at(row).data, True)


def merge_parts(decode: Decode, start: Int, stop: Int, scratch: Scratch) -> None:
    """A unit is one query of one head."""
    job, wide = decode.attention, decode.shares.element
    parts, rows, sums = ceil_div(job.keys, KEYS), decode.group * job.queries, scratch.take(wide, decode.share_size)
    for unit in loop(start, stop):
        key_head, row = divmod(unit, rows)
        shares = Block(decode.shares + (key_head * parts * rows + row) * decode.share_size, rows * decode.share_size)
        peak, total = Var(constant(HIDDEN, wide.kind)), Var(constant(0, wide.kind))
        for part in loop(parts):
            peak.set(maximum(peak, shares.at(part).data[job.width]))
        fill(sums, job.width)
        for part in loop(parts):
            part_sums = shares.at(part).data
            decay = exp_nonpositive(part_sums[job.width] - peak)
            total.set(fma(part_sums[job.width + 1], decay, total))
            for at in loop(0, job.width, wide.lanes):
                sums[Span(at, wide.lanes)] = fma(part_sums[Span(at, wide.lanes)], decay, sums[Span(at, wide.lanes)])
        head, query = divmod(unit, job.queries)
        out = job.out.view(head).at(query).data
        for span in spans(job.width, wide.lanes):
            out[span] = sums[span] * share(total)
