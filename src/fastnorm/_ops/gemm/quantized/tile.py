"""The integer micro-kernel. A tile sums one block in integers, then scales those sums and adds them to the floats.

The integers are exact and the blocks are added in order, so an output's bits depend on its row and its column alone.
"""

from typing import NamedTuple, cast

from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.gemm.quantized.expanding import expand, expanded, expanded_blocks
from fastnorm._ops.gemm.quantized.format import GROUP, Format
from fastnorm._ops.gemm.quantized.panels import Quantized, vectors
from fastnorm._ops.gemm.quantized.rounding import SCALE, START, TOTAL, VALUES, block_words
from fastnorm._ops.gemm.tile import ROWS, row_tiles
from fastnorm._runtime import tuning
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd import dot
from fastnorm._simd.control import blocks, cases, loop
from fastnorm._simd.element import BYTE, FLOAT32, UINT32
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, advance, keep_order
from fastnorm._simd.value import F32, Int, Value, Var, as_value, ceil_div, fma, select


class Stretch(NamedTuple):
    """Some blocks of a panel."""

    panel: Pointer
    first: Int
    blocks: Int


def _tallest(format: Format) -> int:
    """Without one instruction for the dot product, its temporaries take the registers of a row or two.

    With one, unpacking codes takes those of a row.
    """
    if not dot.is_one_instruction():
        return ROWS - 2 + format.limits_pairs
    return ROWS - (format.bits < 8)


class _Lookahead:
    """Prefetches as many cache lines as a tile reads. Several tiles on one panel share out the next panel."""

    def __init__(self, format: Format, tiles: Value) -> None:
        self._address = Var(0)
        sizes = ceil_div(format.header_bytes, format.blocks), cast(int, format.code_bytes(format.step))
        self.fields, self.step = ((nbytes, ceil_div(nbytes, tiles)) for nbytes in sizes)

    def start_at(self, first: Pointer) -> None:
        self._address.set(first.address)

    def fetch(self, nbytes: int, pace: Int) -> None:
        wanted = advance(self._address, BYTE, pace)
        for offset in range(0, nbytes, CACHE_LINE):
            wanted.prefetch(offset)


def _new_sum(format: Format, start: Value) -> dot.Dot:
    if format.sums_in_halves:
        return dot.ShortDot(start)
    return dot.ByteDot(start, format.codes, format.block or tuning.Quantized.BLOCK, format.step == format.block)


def _multiply_tile(
    weight: Quantized, height: int, a: Block, b: Stretch, c: Block, addend: Block, ahead: _Lookahead
) -> None:
    format, columns = weight.format, vectors()
    rows = [a.at(i).data.opaque() for i in range(height)]
    for index in loop(b.blocks):
        block, first = weight.at(b.panel, b.first + index), index * block_words(weight.block)
        ahead.fetch(*ahead.fields)
        sums = [[_new_sum(format, row[first + START].splat(span.lanes)) for span in columns] for row in rows]
        for k, step in block.steps():
            ahead.fetch(*ahead.step)
            for group in range(format.step // GROUP):
                codes = [step.codes(group, span) for span in columns]
                for row, row_sums in zip(rows, sums, strict=True):
                    values = (row + (first + VALUES + k))[group]
                    for vector, total in zip(codes, row_sums, strict=True):
                        total.add(vector, values)
                keep_order()
        fields = [block.fields(span) for span in columns]
        scales, offsets = list(map(format.scale, fields)), list(map(format.offset, fields * format.has_offsets))
        c_at, before_at = Var(c.data.opaque().address), Var(addend.data.where(index == 0, c.data).opaque().address)
        for row, row_sums in zip(rows, sums, strict=True):
            floats, out = row.view(FLOAT32) + first, advance(c_at, FLOAT32, c.row_stride)
            before = advance(before_at, FLOAT32, select(index == 0, addend.row_stride, c.row_stride))
            products = [total.total.to(F32) * scale for total, scale in zip(row_sums, scales, strict=True)]
            if offsets:
                products = [fma(offset, floats[TOTAL], each) for offset, each in zip(offsets, products, strict=True)]
            x_scale = floats[SCALE]
            for span, product in zip(columns, products, strict=True):
                out[span] = fma(product, x_scale, before[span])


def _multiply_panel(
    weight: Quantized, rows: Int, lowest: int, a: Block, b: Stretch, c: Block, addend: Block, wanted: Value, nbytes: Int
) -> None:
    """Meanwhile, prefetch this many bytes from the address that is `wanted`."""
    tallest = _tallest(weight.format)
    address, share = Var(wanted), nbytes // as_value(ceil_div(rows, tallest))
    ahead = _Lookahead(weight.format, b.blocks * weight.block_bytes // share)
    for i, height in row_tiles(rows, tallest, min(lowest, tallest - 2)):
        ahead.start_at(advance(address, BYTE, share))
        _multiply_tile(weight, height, a.at(i), b, c.at(i), addend.at(i), ahead)


@outlined
def _multiply_packed(weight: Quantized, rows: Int, a: Block, b: Stretch, c: Block, addend: Block, onwards: Int) -> None:
    distance = select(rows <= _tallest(weight.format), tuning.Quantized.BYTES_AHEAD, onwards)
    wanted = weight.at(b.panel, b.first).header.address + distance
    _multiply_panel(weight, rows, 1, a, b, c, addend, wanted, b.blocks * weight.block_bytes)


@outlined
def _multiply_expanded(
    weight: Quantized, rows: Int, a: Block, b: Stretch, c: Block, addend: Block, onwards: Int, buffer: Pointer
) -> None:
    for done, count in blocks(0, b.blocks, expanded_blocks(weight)):
        expand(weight, b.panel, b.first + done, count, buffer)
        wanted = weight.at(b.panel, b.first + done).header.address + onwards, count * weight.block_bytes
        so_far = Block(addend.data.where(done == 0, c.data), select(done == 0, addend.row_stride, c.row_stride))
        left = a.at(0, done * block_words(weight.block))
        _multiply_panel(expanded(weight), rows, ROWS, left, Stretch(buffer, 0, count), c, so_far, *wanted)


def multiply_integers(
    weight: Quantized,
    rows: Int,
    panels: Int,
    a: Block,
    b: Stretch,
    panel_stride: Int,
    c: Block,
    addend: Block,
    buffer: Pointer,
) -> None:
    """c = a @ b + addend, where b is in the first panel, and c and the addend have room for whole ones."""
    for expands in cases(weight.format.bits < 8 and rows >= max(tuning.Quantized.EXPANDED_ROWS, 2 * ROWS - 4)):
        for panel in loop(panels):
            own, j = b._replace(panel=b.panel + panel * panel_stride), panel * panel_width(UINT32)
            arguments = weight, rows, a, own, c.at(0, j), addend.at(0, j), panel_stride
            _multiply_expanded(*arguments, buffer) if expands else _multiply_packed(*arguments)
