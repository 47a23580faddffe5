"""Copying between two layouts that are contiguous along different axes. A unit is one square block of one item."""

from typing import NamedTuple

from fastnorm._ops.common.matrices import Block, Panels, View, pack
from fastnorm._ops.common.rows import Walk
from fastnorm._runtime import tuning
from fastnorm._simd.control import loop
from fastnorm._simd.memory import Pointer, Span, padded, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, Value, ceil_div, minimum, unravel

SIDE = tuning.Copies.SIDE


class Transpose(NamedTuple):
    """out[item, i, j] = source[item, j, i], where the last axis of each is contiguous."""

    source: Pointer
    source_items: Walk
    source_stride: Int
    out: Pointer
    out_items: Walk
    out_stride: Int
    rows: Int  # of out
    columns: Int

    @property
    def blocks(self) -> tuple[Int, Int]:
        return ceil_div(self.rows, SIDE), ceil_div(self.columns, SIDE)

    def scratch(self) -> list[Buffer]:
        wide = self.out.element.wide
        return [Buffer(wide, SIDE * padded(SIDE, wide))]


def transpose(job: Transpose, start: Value, stop: Value, buffer: Pointer) -> None:
    wide = buffer.element
    turned = Block(buffer, padded(SIDE, wide))
    for unit in loop(start, stop):
        item, row_block, column_block = unravel(unit, *job.blocks)
        i, j = row_block * SIDE, column_block * SIDE
        rows, columns = minimum(job.rows - i, SIDE), minimum(job.columns - j, SIDE)
        source = View(job.source + job.source_items.offset(item), 1, job.source_stride)
        out = Block(job.out + job.out_items.offset(item), job.out_stride).at(i, j)
        pack(rows, columns, source.at(i, j), Panels.plain(turned))
        for row in loop(rows):
            for span in spans(columns, wide.lanes):
                out.at(row + tuning.Copies.ROWS_AHEAD).data.prefetch(span.at)
                out.at(row).data[span] = turned.at(row).data[Span(span.at, span.lanes)]
