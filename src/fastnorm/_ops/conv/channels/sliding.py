"""A row of a depthwise convolution, with the window sliding in registers: each input is loaded once for all its taps.

A *piece* is a few taps along the width that lie one hop apart, so that each reads what the last does for the next
output. A table has the addresses of each piece's pixels, or of zeros for the padding, so no input needs a copy.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.common.epilogue import Closing
from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.conv.channels.pixels import Strides
from fastnorm._ops.conv.channels.products import Matrix
from fastnorm._runtime import tuning
from fastnorm._simd.control import blocks, loop, repeat_while, switch, when
from fastnorm._simd.element import INDEX
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, advance, keep_order, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import iota
from fastnorm._simd.value import I64, Bool, Int, Value, Var, as_value, constant, fma, minimum, select

# A tile's sums, a piece's weights and an input fit in 16 registers.
_TILES, _MOST_TAPS = (2, 4, 7, 8), 5
_SPARE = 2  # the most outputs by which a tile passes the end of its row
_STRETCH = 56  # outputs that share a table: whole tiles of either usual length
_MOST_PIECES = tuning.Gemm.DEPTH // _MOST_TAPS  # of one sum, as for any other product
_TAPS, _WEIGHTS, _PIXELS = range(3)  # a piece's words
_PIECE_WORDS = _PIXELS + _STRETCH + _SPARE + _MOST_TAPS + 8  # with room for a whole vector of addresses


def piece_table(is_needed: Bool) -> Buffer:
    return Buffer(INDEX, _MOST_PIECES * _PIECE_WORDS, is_needed)


class Axis(NamedTuple):
    """The taps of one phase. Output i reads the pixels i * hop + first + tap * apart."""

    taps: Int
    first: Int
    apart: Int
    hop: Int
    low: Int  # the pixels from `low` until `high` exist, and the others are padding
    high: Int

    def holds(self, pixel: Value) -> Value:
        return (pixel >= self.low) & (pixel < self.high)


class Source(NamedTuple):
    pixels: Pointer
    pitches: Strides
    axes: tuple[Axis, ...]
    zeros: Pointer  # one pixel of them
    filter: Matrix
    channels: Int


class _Pieces(NamedTuple):
    table: Pointer
    number: Int
    weight_step: Int  # between the taps of one


def _add_piece(sums: Sequence[Var], taps: int, pixels: Pointer, weights: Pointer, step: Int, span: Span) -> None:
    factors = [weights[Span(tap * step, span.lanes)] for tap in range(taps)]
    for index in range(len(sums) + taps - 1):
        value = Pointer.at_address(pixels[index], weights.element)[span]
        for tap, factor in enumerate(factors):
            if 0 <= index - tap < len(sums):
                sums[index - tap].set(fma(value, factor, sums[index - tap]))
        keep_order()


def _tiles(length: Int) -> Iterator[tuple[Value, int]]:
    """The first output and the length of each. Only the last may pass the end."""
    first, (least, few, short, long) = Var(0), _TILES
    with repeat_while(lambda: first < length):
        left = length - first
        is_long = (left >= long) & ((left % short != 0) | (left % long == 0))
        count = select(left <= least, least, select(left <= few, few, select(is_long, long, short)))
        for each in switch(count, _TILES):
            yield first.get(), each
        first += count


@outlined
def _slide(pieces: _Pieces, length: Int, channels: Int, b: Matrix, c: Block, addend: Block, closing: Closing) -> None:
    element, width = c.data.element, panel_width(c.data.element)
    for first, count in _tiles(length):
        for span in spans(channels, element.lanes):
            weights = b.at(0, span.at).data + (span.at & (width - 1))
            sums = [Var(constant(0, element.kind, span.lanes)) for _ in range(count)]
            for at in loop(0, pieces.number * _PIECE_WORDS, _PIECE_WORDS):
                piece = pieces.table + at
                for taps in switch(piece[_TAPS], range(1, _MOST_TAPS + 1)):
                    _add_piece(
                        sums, taps, piece + (_PIXELS + first), weights + piece[_WEIGHTS], pieces.weight_step, span
                    )
            out, more = (Var(block.at(first, span.at).data.address) for block in (c, addend))
            here = span._replace(at=0)
            for index, total in enumerate(sums):
                with when(index <= max((0, *(each for each in _TILES if each < count))) or first + index < length):
                    value = total + advance(more, element, addend.row_stride)[here]
                    advance(out, element, c.row_stride)[here] = closing.clamped(value)


def _list_pixels(source: Source, row: Pointer, is_present: Value, first: Value, count: Value, out: Pointer) -> None:
    axis, lanes = source.axes[2], row.element.lanes * row.element.size // INDEX.size
    pitch, high = source.pitches.width * row.element.size, select(is_present, axis.high, axis.low)
    pixels = Var(first + iota(lanes, I64) * axis.hop)
    addresses = Var(row.address + first * pitch + iota(lanes, I64) * (axis.hop * pitch))
    for at in loop(0, count, lanes):
        out[Span(at, lanes)] = select(axis._replace(high=high).holds(pixels), addresses, source.zeros.address)
        pixels += lanes * axis.hop
        addresses += lanes * axis.hop * pitch


def _each_piece(axis: Axis, period: Value) -> Iterator[tuple[Value, Value]]:
    """Its first tap and their number."""
    for leader in loop(minimum(period, axis.taps)):
        tap = Var(leader)
        with repeat_while(lambda: tap < axis.taps):
            left = select(period < axis.taps, (axis.taps - tap + period - 1) // period, 1)
            count = select(left <= _MOST_TAPS, left, _MOST_TAPS - 1)
            yield tap.get(), count
            tap += count * period


@outlined
def sum_row(
    source: Source,
    place: Sequence[Int],
    length: Int,
    bias: Block,
    sums: Block,
    out: Block,
    closing: Closing,
    table: Pointer,
) -> None:
    """Of the box's row (sample, depth, height). A long sum passes through `sums`, which may be `out`."""
    (n, d, h), (depth, height, width), panel = place, source.axes, panel_width(out.data.element)
    period = select(width.apart == 1, width.hop, width.taps)
    for first, count in blocks(0, length, _STRETCH):
        listed, is_begun = Var(0), Var(False)

        def flush(to: Block, last: Closing) -> None:
            so_far = sums.at(first).where(is_begun, bias)
            pieces = _Pieces(table, listed.get(), period * panel)
            _slide(pieces, count, source.channels, source.filter, to.at(first), so_far, last)

        for i in loop(depth.taps):
            for j in loop(height.taps):
                at_d, at_h = (
                    d * depth.hop + depth.first + i * depth.apart,
                    h * height.hop + height.first + j * height.apart,
                )
                row = source.pixels + source.pitches.offset((n, at_d, at_h, 0))
                for tap, taps in _each_piece(width, period):
                    with when(listed == _MOST_PIECES, likely=False):
                        flush(sums, closing.only_if(as_value(False)))
                        listed.set(0)
                        is_begun.set(True)
                    piece, start = table + listed * _PIECE_WORDS, first * width.hop + width.first + tap * width.apart
                    piece[_TAPS], piece[_WEIGHTS] = taps, ((i * height.taps + j) * width.taps + tap) * panel
                    is_present = depth.holds(at_d) & height.holds(at_h)
                    _list_pixels(source, row, is_present, start, count + taps + _SPARE - 1, piece + _PIXELS)
                    listed += 1
        flush(out, closing)
