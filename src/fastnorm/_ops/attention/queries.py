"""A block of queries with one in each lane, as flash attention and its gradient both hold them."""

from typing import NamedTuple

from fastnorm._ops.attention.heads import HIDDEN, Attention, masked
from fastnorm._ops.common.matrices import Block, Panels, View, pack
from fastnorm._simd.control import blocks, cases, loop, when
from fastnorm._simd.memory import Span
from fastnorm._simd.shuffle import from_lanes, iota
from fastnorm._simd.value import I32, Int, Value, as_value, maximum, minimum, select


class Queries(NamedTuple):
    head: Value
    first: Value
    number: Value


def widened_rows(rows: View, count: Int, columns: Int, buffer: Block) -> View:
    if rows.data.element is buffer.data.element:
        return rows
    pack(count, columns, rows, Panels.plain(buffer))
    return View(*buffer, 1)


def _mask_lanes(mask: View, count: Int, lanes: int) -> Value:
    """Down one column, with the last row in the spare lanes."""
    return from_lanes([mask.at(minimum(count - 1, lane)).data[0] for lane in range(lanes)])


def hide(job: Attention, queries: Queries, first_key: Int, keys: Int, scores: Block) -> None:
    lanes = scores.data.element.lanes
    for at, count in blocks(0, queries.number, lanes):
        span, first_query = Span(at, lanes), queries.first + at
        with when(job.allowed.data.present | job.added.data.present):
            masks = [mask.view(queries.head).at(first_query, first_key) for mask in (job.allowed, job.added)]
            for is_shared in cases((job.allowed.row_stride | job.added.row_stride) == 0):
                for key in loop(keys):
                    row, columns = scores.at(key).data, [mask.at(0, key) for mask in masks]
                    row[span] = masked(
                        job,
                        row[span],
                        lambda i: columns[i].data[0] if is_shared else _mask_lanes(columns[i], count, lanes),
                    )
        seen = first_query + job.lead - first_key  # by the first lane
        for key in loop(maximum(seen, 0), keys):
            is_seen = iota(lanes) > minimum(key - seen, lanes).to(I32)
            scores.at(key).data[span] = select(is_seen, scores.at(key).data[span], HIDDEN)


def pack_scaled(job: Attention, number: Int, q: View, out: Block) -> None:
    """out = scale * q.T"""
    wide = out.data.element
    pack(job.depth, number, q.transposed, Panels.plain(out))
    for at in loop(0, job.depth * out.row_stride, wide.lanes):
        out.data[Span(at, wide.lanes)] *= as_value(job.scale).to(wide.kind)
