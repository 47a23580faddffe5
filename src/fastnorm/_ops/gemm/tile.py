"""The GEMM micro-kernel, which sums a tile of the result in registers: the innermost loop of products,
attention and convolutions.

Contract of `multiply`: each output is one chain of fused multiply-adds in the order of k, from zero, to which the
addend is added last. So its bits depend on neither the tile that it falls in nor its neighbours.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.common.epilogue import Closing
from fastnorm._ops.common.matrices import Block, panel_vectors, panel_width
from fastnorm._runtime import tuning
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.control import loop, repeat_while, switch, when
from fastnorm._simd.element import BFLOAT16, BFLOAT16_PAIR, FLOAT32, Element
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, advance, keep_order
from fastnorm._simd.shuffle import interleave, split
from fastnorm._simd.value import I32, Int, Value, Var, call_llvm, ceil_div, constant, fma, minimum, select

# Two FMA units of latency 4 need 8 independent sums. 6 rows of 2 vectors leave 4 of 16 registers for the operands,
# and 6 rows of 4 leave 8 of 32.
ROWS = 6
_ENOUGH_SUMS = 8
_TALL = ROWS - 2  # lower tiles are rare, or else bound by memory


def panels_of(rows: int) -> int:
    """The panels that a tile of this height takes at once: a low one needs several, to have enough sums."""
    return ceil_div(_ENOUGH_SUMS, rows * panel_vectors())


class Left(NamedTuple):
    """a[i, k] = data[i * row_stride + k * step], or with tables, data[rows[i] + offsets[k]]"""

    data: Pointer
    row_stride: Int
    step: Int
    tables: tuple[Pointer, Pointer] | None = None

    def row(self, i: Int) -> Pointer:
        return self.data + (self.tables[0][i] if self.tables else i * self.row_stride)

    def column(self, k: Int) -> Int:
        return self.tables[1][k] if self.tables else k * self.step

    def from_row(self, i: Int) -> "Left":
        return (
            self._replace(tables=(self.tables[0] + i, self.tables[1]))
            if self.tables
            else self._replace(data=self.row(i))
        )


class Right(NamedTuple):
    """b[k, j] = data[k * row_stride + j // panel_width * panel_stride + j % panel_width]"""

    data: Pointer
    row_stride: Int
    panel_stride: Int
    ahead: Int | None = None  # how far beyond each row to prefetch; None for cached operands, c included
    next_block: Int | None = None  # if not 0, prefetch instead the block this far on, some of it with each row of a
    offsets: Pointer | None = None  # if given, row k starts at offsets[k]
    padded: bool = False  # b and c have room for whole vectors


class Items(NamedTuple):
    """Some small products that run together, each this far from the last."""

    together: Int
    a: Int
    b: Int
    c: Int


def dot_pairs(a: Value, b: Value, total: Value) -> Value:
    """total + a[0] * b[0] + a[1] * b[1] in each lane, by AVX512-BF16, which takes subnormals for zero."""
    return Value(call_llvm("x86.avx512bf16.dpbf16ps.512", total.type, total.node, a.splat(b.lanes).node, b.node))


class _MicroKernel:
    """The sums of a few rows and a few vectors of columns, in registers."""

    def __init__(self, rows: int, columns: Sequence[Span], a: Left, b: Right, element: Element, pace: Int) -> None:
        """With each k, the address that is prefetched from b moves on by `pace`."""
        self._columns, self._a, self._b, self._pace = columns, a, b, pace
        self._kind, self._width = element.kind, panel_width(element)
        self._sums = [[Var(constant(0, element.kind, span.lanes)) for span in columns] for _ in range(rows)]
        self._a_rows = [a.row(i).opaque() for i in range(rows)]
        # A register of bfloat16 widens into its even and its odd columns by a shift and a mask, with no shuffle.
        is_whole = len(columns) % 2 == 0 and columns[-1].count is None
        self._by_parity = b.data.element is BFLOAT16 and element is FLOAT32 and is_whole
        self._wanted = None if b.ahead is None else Var((b.data + b.ahead).address)

    def _b_row(self, k: Int) -> Pointer:
        return self._b.data + (self._b.offsets[k] if self._b.offsets else k * self._b.row_stride)

    def _in_b(self, span: Span) -> Span:
        return span._replace(at=span.at // self._width * self._b.panel_stride + span.at % self._width)

    def _prefetch_b(self, wanted: Pointer) -> None:
        for span in self._columns:
            if span.count is None and span.at % self._width * wanted.element.size % CACHE_LINE == 0:
                wanted.prefetch(self._in_b(span).at)

    def _load_b(self, row: Pointer) -> list[Value]:
        spans = [self._in_b(span) for span in self._columns]
        if not self._by_parity:
            return [row[span] if row.element is BFLOAT16_PAIR else row[span].to(self._kind) for span in spans]
        words = [row.stored(span._replace(lanes=2 * span.lanes)).view(I32) for span in spans[::2]]
        return [half.view(self._kind) for word in words for half in (word << 16, word & -0x10000)]

    def _add_term(self, lefts: Sequence[Pointer], b_row: Pointer) -> None:
        """sums += a[:, k] * b[k, :]"""
        if self._wanted is not None:
            self._prefetch_b(advance(self._wanted, b_row.element, self._pace))
        rights, multiply_add = self._load_b(b_row), dot_pairs if b_row.element is BFLOAT16_PAIR else fma
        for left, sums in zip(lefts, self._sums, strict=True):
            scalar = left[0]
            for right, total in zip(rights, sums, strict=True):
                total.set(multiply_add(scalar, right, total))

    def _add_unrolled(self, depth: Int, along_k: bool, panel: Int) -> None:
        """For an a that is listed or contiguous along k, or else along its rows: addresses then cost little."""
        a, b, rows = self._a, self._b, len(self._sums)
        a_at, b_at = Var(a.data.address), Var(b.data.address)
        # The first tiles along a row each fetch some of the next rows of a. Tables leave no register for that.
        coming = [a.row(rows + minimum(2 * panel, ROWS - 2) + i).opaque() for i in range(2)]
        for first in loop(0, depth, tuning.Gemm.UNROLL):
            for row in coming if along_k and not a.tables else ():
                row.prefetch(first)
            for k in (first + turn for turn in range(tuning.Gemm.UNROLL)):
                if along_k:
                    offset = a.column(k) if a.tables else k
                    lefts = [row + offset for row in self._a_rows]
                else:
                    column = advance(a_at, a.data.element, a.step)
                    column.prefetch(2 * tuning.Gemm.UNROLL * a.step)
                    lefts = [column + i for i in range(rows)]
                if a.tables:  # whose b is always in panels
                    self._add_term(lefts, b.data + k * self._width)
                else:
                    self._add_term(lefts, self._b_row(k) if b.offsets else advance(b_at, b.data.element, b.row_stride))
                keep_order()

    def add_terms(self, depth: Int, panel: Int) -> None:
        """`panel` counts the tiles along a row. Only those that do nearly all the work are worth unrolling."""
        a, rows, done = self._a, len(self._sums), Var(0)
        if rows >= _TALL and len(self._columns) == panel_vectors() and self._columns[-1].count is None:
            for along_k in (True, False) if rows == ROWS and not a.tables else (True,):
                is_regular = bool(a.tables) or (a.step if along_k else a.row_stride) == 1
                with when(is_regular & (done == 0)):
                    done.set(depth & -tuning.Gemm.UNROLL)
                    self._add_unrolled(done.get(), along_k, panel)
        for k in loop(done.get(), depth):
            offset = a.column(k)
            self._add_term([row + offset for row in self._a_rows], self._b_row(k))
        for sums in self._sums if self._by_parity else ():
            for even, odd in zip(sums[::2], sums[1::2], strict=True):
                for total, ordered in zip((even, odd), split(interleave(even, odd), even.lanes), strict=True):
                    total.set(ordered)

    def _each(self) -> Iterator[tuple[int, Span, Var]]:
        for i, sums in enumerate(self._sums):
            for span, total in zip(self._columns, sums, strict=True):
                yield i, span, total

    def prefetch(self, c: Block) -> None:
        """Ask for the tile's part of c, which then arrives while the sums are made."""
        per_line, width = CACHE_LINE // c.data.element.size, len(self._columns) * c.data.element.lanes
        address = Var(c.data.opaque().address)  # or these addresses would hold registers until the store
        for _ in self._sums:
            row = advance(address, c.data.element, c.row_stride)
            for j in range(width - 1, -1, -per_line):  # from the end, since the last tile left the start cached
                row.prefetch(j)

    def add(self, addend: Block) -> None:
        for i, span, total in self._each():
            total += addend.at(i).data[span]

    def close(self, closing: Closing, i: Int, j: Int) -> None:
        with when(closing.residual.data.present):
            self.add(closing.residual.at(i, j))
        with when(closing.low == 0):
            for _, _, total in self._each():
                total.set(closing.clamped(total.get()))

    def store(self, c: Block) -> None:
        for i, span, total in self._each():
            c.at(i).data[span] = total


def row_tiles(rows: Int, tallest: int = ROWS, lowest: int = 1) -> Iterator[tuple[Value, int]]:
    """The first row and the height of each tile. The last few share their rows, since a low tile is slow.

    From `2 * tallest - 4` rows, none is lower than `tallest - 2`, which a caller that knows so may give as `lowest`.
    """
    first, lower = Var(0), max(tallest - 1, 1)
    with repeat_while(lambda: first < rows):
        left = rows - first
        count = select(left < 2 * tallest - 2, (left + 1) >> 1, select(left == 2 * tallest + 1, lower, tallest))
        count = select(left <= tallest, left, count)
        for height in switch(count, range(lowest, tallest + 1)):
            yield first.get(), height
        first += count


def _column_tiles(columns: Int, height: int, element: Element, padded: bool) -> Iterator[tuple[Value, list[Span]]]:
    """The first column and the vectors of each tile."""
    lanes, first = element.lanes, Var(0)
    columns = ceil_div(columns, lanes) * lanes if padded else columns
    wide = panels_of(height) * panel_vectors()
    for count in sorted({wide, panel_vectors()}, reverse=True):
        with repeat_while(lambda: first + count * lanes <= columns):
            yield first.get(), [Span(j * lanes, lanes) for j in range(count)]
            first += count * lanes
    left = columns - first
    for count in switch(ceil_div(left, lanes), range(1, panel_vectors() + (not padded))):
        last = Span((count - 1) * lanes, lanes, None if padded else left - (count - 1) * lanes)
        yield first.get(), [*(Span(j * lanes, lanes) for j in range(count - 1)), last]


@outlined
def multiply(
    rows: Int,
    columns: Int,
    depth: Int,
    a: Left,
    b: Right,
    c: Block,
    addend: Block | None,
    items: Items | None = None,
    closing: Closing | None = None,
) -> None:
    """c = a @ b + addend, in c's type. The addend may be null, c itself, or one row with a stride of 0."""
    element = c.data.element
    for i, height in row_tiles(rows):
        ahead, pace = b.ahead, b.row_stride
        if b.ahead is not None and b.next_block is not None:
            ahead = select(b.next_block == 0, b.ahead, b.next_block + i * depth * b.row_stride // rows)
            pace = select(b.next_block == 0, pace, ceil_div(height * b.row_stride, rows))
        for j, vector_spans in _column_tiles(columns, height, element, b.padded):
            panel = j // panel_width(element)
            for item in [0] if items is None else loop(items.together):
                in_a, in_b, in_c = (0, 0, 0) if items is None else (item * stride for stride in items[1:])
                left = a._replace(data=a.data + in_a).from_row(i)
                right = b._replace(data=b.data + (panel * b.panel_stride + in_b), ahead=ahead)
                tile = _MicroKernel(height, vector_spans, left, right, element, pace)
                if b.ahead is not None and height >= _TALL:
                    tile.prefetch(c.at(i, j))
                if closing and height >= _TALL:
                    with when(closing.residual.data.present):
                        tile.prefetch(closing.residual.at(i, j))
                tile.add_terms(depth, panel)
                if addend:
                    with when(addend.data.present):
                        tile.add(addend.at(i, j))
                if closing:
                    tile.close(closing, i, j)
                tile.store(c.at(i, j + in_c))
