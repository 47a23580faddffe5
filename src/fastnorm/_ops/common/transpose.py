"""Copying between two layouts that are contiguous along different axes. A unit is one square block of one item."""

from typing import NamedTuple

from fastnorm._ops.common.matrices import Block, Panels, View, pack
from fastnorm._ops.common.rows import Walk
from fastnorm._simd.control import loop
from fastnorm._simd.element import Element
from fastnorm._simd.memory import Data, Scratch, Span, padded, spans
from fastnorm._simd.value import Int, ceil_div, minimum, unravel

SIDE = 64  # each side reads or writes runs of several cache lines, and the block stays in the first-level cache
_ROWS_AHEAD = 8


class Transpose(NamedTuple):
    """out[item, i, j] = source[item, j, i], where the last axis of each is contiguous."""

    source: Data
    source_items: Walk
    source_stride: Int
    out: Data
    out_items: Walk
    out_stride: Int
    rows: Int  # of out
    columns: Int

    @property
    def blocks(self) -> tuple[Int, Int]:
        return ceil_div(self.rows, SIDE), ceil_div(self.columns, SIDE)

    @property
    def scratch_piece(self) -> tuple[Element, Int]:
        wide = self.out.element.wide
        return wide, SIDE * padded(SIDE, wide)


def transpose(job: Transpose, start: Int, stop: Int, scratch: Scratch) -> None:
    wide, size = job.scratch_piece
    turned = Block(scratch.take(wide, size), size // SIDE)
    for unit in loop(start, stop):
        item, row_block, column_block = unravel(unit, *job.blocks)
        i, j = row_block * SIDE, column_block * SIDE
        rows, columns = minimum(job.rows - i, SIDE), minimum(job.columns - j, SIDE)
        source = View(job.source + job.source_items.offset(item), 1, job.source_stride)
        out = Block(job.out + job.out_items.offset(item), job.out_stride).at(i, j)
        pack(rows, columns, source.at(i, j), Panels.plain(turned))
        for row in loop(rows):
            for span in spans(columns, wide.lanes):
                out.at(row + _ROWS_AHEAD).data.prefetch(span.at)
                out.at(row).data[span] = turned.at(row).data[Span(span.at, span.lanes)]
