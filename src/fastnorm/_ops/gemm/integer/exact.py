"""The exact product of bytes: sum((x - x_zero) * (weight - zero)) in int32, and what follows it.

The tile sums the legs times the codes. The two zero points then each add a product of a row's term and a column's.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._ops.common.epilogue import Epilogue, finish
from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.gemm.integer.legs import (
    HEADER,
    IS_WIDE,
    LENGTH,
    PIECE,
    PIECE_WORDS,
    Tiles,
    integer_at,
    is_wide,
    origin,
)
from fastnorm._ops.gemm.tile import ROWS
from fastnorm._runtime import tuning
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd import dot
from fastnorm._simd.control import cases, loop, repeat_while, switch, when
from fastnorm._simd.element import BYTE, FLOAT32, INT32
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, advance, keep_order, padded, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import F32, I16, I32, I64, Int, Value, Var, ceil_div, maximum, minimum, select

_SUMS_STRIDE = padded(tuning.Integer.COLUMNS, INT32)


class Scaling(NamedTuple):
    """For a float result. An absent scale is 1."""

    x_scale: Pointer
    scale: Pointer
    epilogue: Epilogue


class Exact(NamedTuple):
    x: Tiles
    tiles: Int
    x_type: Pointer  # null
    x_zero: Pointer
    panels: Pointer
    pieces: Int
    offsets: Pointer  # for each column: what the tile's factors lack of weight - zero
    totals: Pointer  # and the sum of that difference
    columns: Int
    block_tiles: Int
    block_columns: Int
    out: Pointer
    scaling: Scaling | None

    def scratch(self) -> list[Buffer]:
        sums = Buffer(INT32, self.block_tiles * ROWS * _SUMS_STRIDE)
        return [sums, Buffer(FLOAT32, self.block_columns), Buffer(FLOAT32, self.block_columns)]


def _vectors() -> list[Span]:
    return [Span(j, INT32.lanes) for j in range(0, panel_width(INT32), INT32.lanes)]


def _piece_bytes() -> int:
    """Of a panel."""
    return PIECE_WORDS * panel_width(INT32) * INT32.size


def _new_sum(start: Value, wide: bool) -> dot.Dot:
    if wide:
        return dot.HalvesDot(start)
    return dot.ShortDot(start) if dot.can_limit_pairs() else dot.ByteDot(start, range(256), PIECE)


def _add_step(sums: Sequence[Sequence[dot.Dot]], codes: Sequence[Value], values: Pointer, row_stride: int) -> None:
    for i, row_sums in enumerate(sums):
        word = values[i * row_stride]
        for vector, total in zip(codes, row_sums, strict=True):
            total.add(vector, word)
    keep_order()


def _add_piece(sums: Sequence[Sequence[dot.Dot]], values: Pointer, panel: Pointer, wide: bool) -> None:
    for group in loop(PIECE_WORDS) if wide else range(PIECE_WORDS):
        codes = panel + group * panel_width(INT32)
        if not wide:
            _add_step(sums, [codes[span] for span in _vectors()], values + group, PIECE_WORDS)
            continue
        for is_odd in False, True:
            pairs = (codes[span].view(I16) for span in _vectors())
            halves = [(pair >> 8 if is_odd else pair & 0xFF).view(I32) for pair in pairs]
            _add_step(sums, halves, values + (2 * group + is_odd), 2 * PIECE_WORDS)


@outlined
def _multiply_tile(
    rows: Int, legs: Pointer, panel: Pointer, pieces: Int, ahead: Pointer, pace: Int, out: Pointer
) -> None:
    """With each piece, it prefetches a piece from `ahead`, which moves on by `pace` bytes."""
    legs_at, panel_at, ahead_at = Var(legs.address), Var(panel.address), Var(ahead.address)
    end, sums = panel.address + pieces * _piece_bytes(), Block(out, _SUMS_STRIDE)
    for height in switch(rows, range(1, ROWS + 1)):
        for i in range(height):
            for span in _vectors():
                sums.at(i).data[span] = 0
        with repeat_while(lambda: panel_at != end):
            header = advance(legs_at, INT32, HEADER)
            for wide in cases(is_wide(header[IS_WIDE] != 0)):
                leg = [[_new_sum(header[i].splat(span.lanes), wide) for span in _vectors()] for i in range(height)]
                for _ in loop(maximum(header[LENGTH].to(I64), 1)):  # so LLVM knows that it runs
                    wanted = advance(ahead_at, BYTE, pace)
                    for offset in range(0, _piece_bytes(), CACHE_LINE):
                        wanted.prefetch(offset)
                    codes = advance(panel_at, BYTE, _piece_bytes()).view(INT32)
                    _add_piece(leg, advance(legs_at, INT32, height * PIECE_WORDS << wide), codes, wide)
                for i, row_sums in enumerate(leg):
                    for span, total in zip(_vectors(), row_sums, strict=True):
                        sums.at(i).data[span] += total.total


def _multiply_block(job: Exact, tile: Value, tiles: Value, column: Value, columns: Value, sums: Pointer) -> None:
    """The tiles on one panel share out the prefetching of the next."""
    width, panel_bytes, top = panel_width(INT32), job.pieces * _piece_bytes(), job.x.first_row(tile)
    pace = ceil_div(_piece_bytes(), tiles)
    distance = select(tiles == 1, tuning.Quantized.BYTES_AHEAD, panel_bytes)
    for j in loop(0, columns, width):
        panel = job.panels.view(BYTE) + (column + j) // width * panel_bytes
        for index in loop(tile, tile + tiles):
            legs, ahead = job.x.legs + index * job.x.stride, panel + (distance + (index - tile) * job.pieces * pace)
            out = Block(sums, _SUMS_STRIDE).at(job.x.first_row(index) - top, j).data
            _multiply_tile(job.x.rows(index), legs, panel, job.pieces, ahead, pace, out)


def _finish_block(
    job: Exact, row: Value, rows: Value, column: Value, columns: Value, sums: Block, scale: Pointer, bias: Pointer
) -> None:
    lanes, out, scaling = INT32.lanes, Block(job.out, job.columns).at(row, column), job.scaling
    offsets, totals, shift = (
        job.offsets + column,
        job.totals + column,
        origin(job.x_type, job.x_zero) - integer_at(job.x_zero),
    )
    results = out
    if scaling:
        epilogue = scaling.epilogue
        is_unfinished = (epilogue.activation != 0) | epilogue.residual.present
        floats = Block(sums.data.view(FLOAT32), sums.row_stride)
        results = Block(floats.data.where(is_unfinished, out.data), select(is_unfinished, _SUMS_STRIDE, job.columns))
        for span in spans(columns, lanes):
            scale[Span(span.at, lanes)] = scaling.x_scale.get(0, 1) * scaling.scale.get(span.moved(column), 1)
            bias[Span(span.at, lanes)] = epilogue.bias.get(span.moved(column), -0.0)
    for i in loop(rows):
        row_total, source, result = job.x.totals[row + i], sums.at(i).data, results.at(i).data
        for span in spans(columns, lanes):
            whole = Span(span.at, lanes)
            total = source[whole] + row_total * offsets[whole] + shift * totals[whole]
            result[span] = total.to(F32) * scale[whole] + bias[whole] if scaling else total
    if scaling:
        with when(is_unfinished):
            finish(floats, rows, columns, out, epilogue, row, column)


def multiply_exactly(job: Exact, start: Value, stop: Value, sums: Pointer, scale: Pointer, bias: Pointer) -> None:
    """A unit is a block of the output. Neighbours share their columns of the weight."""
    for index in loop(start, stop):
        across, down = divmod(index, ceil_div(job.tiles, job.block_tiles))
        tile, column = down * job.block_tiles, across * job.block_columns
        tiles, columns = minimum(job.tiles - tile, job.block_tiles), minimum(job.columns - column, job.block_columns)
        _multiply_block(job, tile, tiles, column, columns, sums)
        row = job.x.first_row(tile)
        rows = job.x.first_row(tile + tiles) - row
        _finish_block(job, row, rows, column, columns, Block(sums, _SUMS_STRIDE), scale, bias)
