"""The integer micro-kernel. A tile sums one block in integers, then scales those sums and adds them to the floats.

The integers are exact and the blocks are added in order, so an output's bits depend on its row and its column alone.
"""

from typing import NamedTuple

from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.gemm.quantized.format import GROUP, STEP, Format
from fastnorm._ops.gemm.quantized.rounding import SCALE, START, VALUES, block_words
from fastnorm._ops.gemm.tile import ROWS, row_tiles
from fastnorm._runtime import target, tuning
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd import dot
from fastnorm._simd.control import loop
from fastnorm._simd.element import BYTE, FLOAT32, UINT32
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, advance, keep_order
from fastnorm._simd.value import F32, Int, Value, Var, as_value, ceil_div, fma, select


class Quantized(NamedTuple):
    """What a GEMM must know of such a weight. Its depth then counts blocks."""

    format: Format
    block: Int


def _tallest(format: Format) -> int:
    """Without one instruction for the dot product, its temporaries take the registers of a row or two."""
    if not dot.is_one_instruction():
        return ROWS - 2 + format.limits_pairs
    return ROWS - (target.current.registers < 32 and format.bits < 8)


class _Lookahead:
    """Prefetches as many cache lines as a tile reads. Several tiles on one panel share out the next panel."""

    def __init__(self, first: Pointer, tiles: Value) -> None:
        self._address, self._tiles = Var(first.address), tiles

    def pace(self, nbytes: int) -> Value:
        return (self._tiles + (nbytes - 1)) // self._tiles

    def fetch(self, nbytes: int, pace: Value) -> None:
        wanted = advance(self._address, BYTE, pace)
        for offset in range(0, nbytes, CACHE_LINE):
            wanted.prefetch(offset)


def _multiply_tile(
    weight: Quantized, height: int, blocks: Int, a: Block, b: Pointer, c: Block, addend: Block, ahead: _Lookahead
) -> None:
    format, lanes, width = weight.format, UINT32.lanes, panel_width(UINT32)
    columns = [Span(j, lanes) for j in range(0, width, lanes)]
    scale_bytes, step_bytes = width * format.scale.size, width * STEP * format.bits // 8
    scale_pace, step_pace = ahead.pace(scale_bytes), ahead.pace(step_bytes)
    rows, b_at = [a.at(i).data.opaque() for i in range(height)], Var(b.address)
    for first in loop(0, blocks * block_words(weight.block), block_words(weight.block)):
        scales = advance(b_at, format.scale, width)
        ahead.fetch(scale_bytes, scale_pace)
        terms = format.stored_block or tuning.Quantized.BLOCK
        sums = [[dot.ByteDot(row[first + START].splat(lanes), format.codes, terms) for _ in columns] for row in rows]
        for k in loop(first + VALUES, first + block_words(weight.block), STEP // GROUP):
            step = advance(b_at, UINT32, step_bytes // UINT32.size)
            ahead.fetch(step_bytes, step_pace)
            for group in range(STEP // GROUP):
                codes = [format.load(step, group, span) for span in columns]
                for row, row_sums in zip(rows, sums, strict=True):
                    values = (row + k)[group]
                    for vector, total in zip(codes, row_sums, strict=True):
                        total.add(vector, values)
                keep_order()
        b_scales, c_at = [scales[span] for span in columns], Var(c.data.opaque().address)
        before_at = Var(addend.data.where(first == 0, c.data).opaque().address)
        for row, row_sums in zip(rows, sums, strict=True):
            a_scale, out = row.view(FLOAT32)[first + SCALE], advance(c_at, FLOAT32, c.row_stride)
            before = advance(before_at, FLOAT32, select(first == 0, addend.row_stride, c.row_stride))
            for span, b_scale, total in zip(columns, b_scales, row_sums, strict=True):
                out[span] = fma(total.total.to(F32) * b_scale, a_scale, before[span])


@outlined
def multiply_integers(
    weight: Quantized, rows: Int, panels: Int, blocks: Int, a: Block, b: Block, c: Block, addend: Block
) -> None:
    """c = a @ b + addend. A row of b is a panel; c and the addend have room for whole ones."""
    tallest = _tallest(weight.format)
    tiles = as_value(ceil_div(rows, tallest))
    share = blocks * weight.format.panel_block_bytes(weight.block) // tiles
    for panel in loop(panels):
        codes = b.at(panel).data
        wanted = Var(codes.address + select(tiles == 1, tuning.Quantized.BYTES_AHEAD, b.row_stride))
        for i, height in row_tiles(rows, tallest):
            ahead, j = _Lookahead(advance(wanted, BYTE, share), tiles), panel * panel_width(UINT32)
            _multiply_tile(weight, height, blocks, a.at(i), codes, c.at(i, j), addend.at(i, j), ahead)
