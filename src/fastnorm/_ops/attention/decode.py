"""Flash decoding: attention for few queries against many keys, which is bound by reading k and v.

A unit is one key head's block of keys, read once for all the query heads that it serves. It leaves a partial result for
each query: its sums, its peak and its total. A second launch merges those, in order.
"""

from typing import NamedTuple

from fastnorm._ops.attention.dropping import drop_in_row
from fastnorm._ops.attention.heads import HIDDEN, Attention, masked
from fastnorm._ops.attention.merging import partial_size
from fastnorm._ops.common.lines import Cells, Row
from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.gemm import tile
from fastnorm._ops.gemm.dot_tile import Segments, dot_tiles
from fastnorm._ops.gemm.tile import Left, Right
from fastnorm._ops.softmax.forward import exponentiate
from fastnorm._runtime import tuning
from fastnorm._simd.control import loop, when
from fastnorm._simd.memory import Pointer, Span, padded, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, Value, as_value, ceil_div, maximum, minimum

KEYS = tuning.Attention.DECODED_KEYS


class Decode(NamedTuple):
    attention: Attention  # whose q, k, v and masks have contiguous rows
    group: Int  # query heads of a key head
    partials: Pointer  # (key head, block of keys, query of the group, partial result)

    @property
    def partial_size(self) -> Int:
        return partial_size(self.attention.width, self.attention.wide)

    def scratch(self) -> list[Buffer]:
        """The scaled queries, and their scores."""
        wide, rows = self.attention.wide, self.group * self.attention.queries
        return [Buffer(wide, rows * size) for size in (padded(self.attention.depth, wide), KEYS)]


def _soften(job: Attention, head: Int, query: Int, first_key: Int, keys: Int, scores: Pointer) -> tuple[Value, Value]:
    """Turn one query's scores into weights, and return their peak and their total."""
    with when(job.allowed.data.present | job.added.data.present):
        masks = [mask.view(head).at(query, first_key).data for mask in (job.allowed, job.added)]
        for span in spans(keys, scores.element.lanes):
            scores[span] = masked(job, scores[span], lambda which: masks[which][span])
    for key in loop(maximum(query + job.lead - first_key, 0), keys):
        scores[key] = HIDDEN
    peak, total = exponentiate(Row(keys, scores.element.kind), Cells([scores]), Cells([scores]))
    with when(job.dropout.seed.present):
        drop_in_row(job.dropout, head, query, first_key, keys, scores)
    return peak, total


def attend_by_parts(decode: Decode, start: Value, stop: Value, q_buffer: Pointer, score_buffer: Pointer) -> None:
    job, wide = decode.attention, decode.partials.element
    q, rows = Block(q_buffer, padded(job.depth, wide)), decode.group * job.queries
    scores = Block(score_buffer, KEYS)
    for unit in loop(start, stop):
        key_head, block = divmod(unit, ceil_div(job.keys, KEYS))
        first_head, first_key = key_head * decode.group, block * KEYS
        keys = minimum(job.keys - first_key, KEYS)
        k, v = (heads.view(first_head).at(first_key) for heads in (job.k, job.v))
        partials = Block(decode.partials, decode.partial_size).at(unit * rows)
        for head in loop(decode.group):
            for query in loop(job.queries):
                source, scaled = job.q.view(first_head + head).at(query).data, q.at(head * job.queries + query).data
                for span in spans(job.depth, wide.lanes):
                    scaled[span] = source[span] * as_value(job.scale).to(wide.kind)
        for row, span, products in dot_tiles(rows, keys, Segments(job.depth), q, lambda key: k.at(key).data, wide):
            scores.at(row).data[Span(span.at, span.lanes)] = products
        for head in loop(decode.group):
            for query in loop(job.queries):
                row = head * job.queries + query
                end = partials.at(row, job.width).data
                end[0], end[1] = _soften(job, first_head + head, query, first_key, keys, scores.at(row).data)
        tile.multiply(
            rows, job.width, keys, Left(*scores, 1), Right(v.data, v.row_stride, panel_width(wide)), partials, None
        )
