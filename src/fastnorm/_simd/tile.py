"""The register tiles: the innermost loops of every product, attention and convolution.

Contract of `multiply`: each output is one chain of fused multiply-adds in the order of k, from zero, to which the
addend is added last. So its bits depend on neither the tile that it falls in nor its neighbours.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fastnorm._runtime import target
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.control import loop, repeat_while, switch, when
from fastnorm._simd.element import BFLOAT16_PAIR, Element
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Data, Pointer, Span, advance, keep_order, spans
from fastnorm._simd.shuffle import fold_each
from fastnorm._simd.value import Int, Value, Var, call_llvm, ceil_div, constant, fma, minimum, select

# Two FMA units of latency 4 need 8 independent sums. 6 rows of 2 vectors leave 4 of 16 registers for the operands,
# and 6 rows of 4 leave 8 of 32.
ROWS = 6
DOT_COLUMNS = 4
_ENOUGH_SUMS = 8
_UNROLL = 4


def vectors() -> int:
    return target.current.registers // 8


def panel_width(element: Element) -> int:
    """The columns of a full tile."""
    return vectors() * element.lanes


def dot_rows() -> int:
    return 3 * target.current.registers // 16


class Left(NamedTuple):
    """a[i, k] = data[i * row_stride + k * step]"""

    data: Data
    row_stride: Int
    step: Int


class Right(NamedTuple):
    """b[k, j] = data[k * row_stride + j // panel_width * panel_stride + j % panel_width]"""

    data: Data
    row_stride: Int
    panel_stride: Int
    ahead: Int = None  # how far beyond each row to prefetch, if at all
    next_block: Int = None  # if not 0, prefetch instead the block this far on, a share of it with each row of a
    offsets: Pointer | None = None  # if given, row k starts at offsets[k]
    padded: bool = False  # b and c have room for whole vectors


class Block(NamedTuple):
    """c[i, j] = data[i * row_stride + j]"""

    data: Data
    row_stride: Int

    def at(self, row: Int, column: Int = 0) -> "Block":
        return Block(self.data + (row * self.row_stride + column), self.row_stride)


class Items(NamedTuple):
    """Many small products, each this far from the last."""

    count: Int
    a: Int
    b: Int
    c: Int


def dot_pairs(a: Value, b: Value, total: Value) -> Value:
    """total + a[0] * b[0] + a[1] * b[1] in each lane, by AVX512-BF16, which takes subnormals for zero."""
    return Value(call_llvm("x86.avx512bf16.dpbf16ps.512", total.type, total.node, a.splat(b.lanes).node, b.node))


def _tile(
    rows: int,
    columns: Sequence[Span],
    turn: Int,
    pace: Int,
    depth: Int,
    a: Left,
    b: Right,
    c: Block,
    addend: Block | None,
) -> None:
    kind, width = c.data.element.kind, panel_width(c.data.element)
    in_b = [span._replace(at=span.at // width * b.panel_stride + span.at % width) for span in columns]
    sums = [[Var(constant(0, kind, span.lanes)) for span in columns] for _ in range(rows)]

    in_pairs = b.data.element is BFLOAT16_PAIR
    wanted = None if b.ahead is None else Var((b.data + b.ahead).address)

    def add_term(lefts: Sequence[Pointer], b_row: Pointer) -> None:
        if wanted is not None:
            line = advance(wanted, b.data.element, pace)
            for span, place in zip(columns, in_b, strict=True):
                if span.count is None and span.at % width * b.data.element.size % CACHE_LINE == 0:
                    line.prefetch(place.at)
        right = [b_row[place] if in_pairs else b_row[place].to(kind) for place in in_b]
        for left, row_sums in zip(lefts, sums, strict=True):
            scalar = left[0]
            for vector, total in zip(right, row_sums, strict=True):
                total.set((dot_pairs if in_pairs else fma)(scalar, vector, total))

    def b_row(k: Int) -> Pointer:
        return b.data + (k * b.row_stride if b.offsets is None else b.offsets[k])

    a_rows = [(a.data + i * a.row_stride).opaque() for i in range(rows)]
    # The first tiles of a row each fetch a share of the next rows of a.
    coming = [(a.data + (rows + minimum(2 * turn, ROWS - 2) + i) * a.row_stride).opaque() for i in range(2)]
    done = Var(0)
    if rows >= ROWS - 2 and len(columns) == vectors() and columns[-1].count is None:
        # The tiles that do nearly all the work. A stride of 1 turns their address arithmetic into constants.
        for along_k in (True, False) if rows == ROWS else (True,):
            with when(((a.step if along_k else a.row_stride) == 1) & (done == 0)):
                done.set(depth & -_UNROLL)
                a_at, b_at = Var(a.data.address), Var(b.data.address)
                for k in loop(0, done.get(), _UNROLL):
                    for row in coming if along_k else ():
                        row.prefetch(k)
                    for step in range(_UNROLL):
                        if along_k:
                            lefts = [row + (k + step) for row in a_rows]
                        else:
                            first = advance(a_at, a.data.element, a.step)
                            lefts = [first + i for i in range(rows)]
                        add_term(lefts, b_row(k + step) if b.offsets else advance(b_at, b.data.element, b.row_stride))
                        keep_order()
    for k in loop(done.get(), depth):
        add_term([row + k * a.step for row in a_rows], b_row(k))
    if addend:
        with when(addend.data.present):
            for i, row_sums in enumerate(sums):
                for span, total in zip(columns, row_sums, strict=True):
                    total += addend.at(i).data[span]
    for i, row_sums in enumerate(sums):
        for span, total in zip(columns, row_sums, strict=True):
            c.at(i).data[span] = total


def _row_tiles(rows: Int) -> Iterator[tuple[Value, int]]:
    """The first row and the height of each tile. The last two share their rows, since a low tile is slow."""
    first = Var(0)
    with repeat_while(lambda: first < rows):
        left = rows - first
        count = select(left <= ROWS, left, select(left < 2 * ROWS - 2, (left + 1) >> 1, ROWS))
        for height in switch(count, range(1, ROWS + 1)):
            yield first.get(), height
        first += count


def _column_tiles(columns: Int, height: int, element: Element, padded: bool) -> Iterator[tuple[Value, list[Span]]]:
    """The first column and the vectors of each tile. Few rows take several panels, to have enough sums."""
    lanes, first = element.lanes, Var(0)
    columns = ceil_div(columns, lanes) * lanes if padded else columns
    wide = ceil_div(_ENOUGH_SUMS, height * vectors()) * vectors()
    for count in sorted({wide, vectors()}, reverse=True):
        with repeat_while(lambda: first + count * lanes <= columns):
            yield first.get(), [Span(j * lanes, lanes) for j in range(count)]
            first += count * lanes
    left = columns - first
    for count in switch(ceil_div(left, lanes), range(1, vectors() + (not padded))):
        last = Span((count - 1) * lanes, lanes, None if padded else left - (count - 1) * lanes)
        yield first.get(), [*(Span(j * lanes, lanes) for j in range(count - 1)), last]


@outlined
def multiply(
    rows: Int, columns: Int, depth: Int, a: Left, b: Right, c: Block, addend: Block | None, items: Items | None = None
) -> None:
    """c = a @ b + addend, in c's type. The addend may be null, c itself, or one row with a stride of 0."""
    element = c.data.element
    for i, height in _row_tiles(rows):
        ahead, pace = b.ahead, b.row_stride
        if b.next_block is not None:
            ahead = select(b.next_block == 0, ahead, b.next_block + i * depth * b.row_stride // rows)
            pace = select(b.next_block == 0, pace, ceil_div(height * b.row_stride, rows))
        for j, spans_ in _column_tiles(columns, height, element, b.padded):
            a_start, b_start = a.data + i * a.row_stride, b.data + j // panel_width(element) * b.panel_stride
            tile_addend = addend and addend._replace(data=addend.at(i, j).data.only_if(addend.data.present))
            for item in [0] if items is None else loop(items.count):
                a_step, b_step, c_step = (0, 0, 0) if items is None else (item * step for step in items[1:])
                tile_a, tile_b = a._replace(data=a_start + a_step), b._replace(data=b_start + b_step, ahead=ahead)
                _tile(
                    height,
                    spans_,
                    j // panel_width(element),
                    pace,
                    depth,
                    tile_a,
                    tile_b,
                    c.at(i, j + c_step),
                    tile_addend,
                )


class Lines(NamedTuple):
    """The stretches that a dot product runs over: `count` of `length` elements, a stride apart in each operand."""

    length: Int
    count: Int = None
    a_stride: Int = 0
    b_stride: Int = 0


def dot_tiles(
    rows: Int, columns: Int, lines: Lines, a: Block, b_row: Callable[[Value], Pointer], element: Element
) -> Iterator[tuple[Value, Span, Value]]:
    """The dot products of the rows of `a` with those of b, as (row of a, span of rows of b, vector of products)."""
    lanes = element.lanes
    for first in loop(0, rows, dot_rows()):
        for height in switch(minimum(rows - first, dot_rows()), range(1, dot_rows() + 1)):
            a_rows = [a.at(first + i).data for i in range(height)]
            for j in loop(0, columns, DOT_COLUMNS):
                b_rows = [b_row(minimum(j + step, columns - 1)) for step in range(DOT_COLUMNS)]
                sums = [[Var(constant(0, element.kind, lanes)) for _ in b_rows] for _ in a_rows]
                for line in [0] if lines.count is None else loop(lines.count):
                    for span in spans(lines.length, lanes):
                        lefts = [row[span.moved(line * lines.a_stride)].to(element.kind) for row in a_rows]
                        for column, row in enumerate(b_rows):
                            right = row[span.moved(line * lines.b_stride)].to(element.kind)
                            for left, row_sums in zip(lefts, sums, strict=True):
                                row_sums[column].set(fma(left, right, row_sums[column]))
                for i, row_sums in enumerate(sums):
                    yield first + i, Span(j, DOT_COLUMNS, minimum(columns - j, DOT_COLUMNS)), fold_each(row_sums)
