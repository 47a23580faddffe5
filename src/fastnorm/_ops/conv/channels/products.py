"""The product of patches, which two tables describe, with a matrix in panels."""

from typing import NamedTuple

from fastnorm._ops.common.epilogue import Closing
from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.gemm import tile
from fastnorm._ops.gemm.tile import Left, Right
from fastnorm._runtime import tuning
from fastnorm._simd.control import cases, even_blocks, loop, when
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.value import Int, Var, constant, fma, maximum, minimum, select


class Patches(NamedTuple):
    """a[i, k] = data[rows[i] + offsets[k]]"""

    data: Pointer
    rows: Pointer
    offsets: Pointer


class Matrix(NamedTuple):
    """b[k, j] = data[j // panel_width * panel_stride + k * panel_width + j % panel_width]"""

    data: Pointer
    panel_stride: Int

    def at(self, k: Int, column: Int = 0) -> "Matrix":
        width = panel_width(self.data.element)
        return self._replace(data=self.data + (column // width * self.panel_stride + k * width))


class Product(NamedTuple):
    rows: Int
    columns: Int
    depth: Int


@outlined
def multiply_lanewise(sizes: Product, a: Patches, b: Matrix, c: Block, addend: Block) -> None:
    """c[i, j] = sum over k of a[i, k][j] * b[k, j], in whole tiles: each column has a channel of its own in a."""
    kind, width = c.data.element.kind, panel_width(c.data.element)
    span = Span(0, 2 * c.data.element.lanes)
    for j in loop(0, sizes.columns, span.lanes):
        weights = b.at(0, j).data + j % width
        for i in loop(0, sizes.rows, tile.ROWS):
            rows = [(a.data + (a.rows[i + row] + j)).opaque() for row in range(tile.ROWS)]
            sums = [Var(constant(0, kind, span.lanes)) for _ in rows]
            for k in loop(sizes.depth):
                at, weight = span.moved(a.offsets[k]), weights[span.moved(k * width)]
                for row, total in zip(rows, sums, strict=True):
                    total.set(fma(row[at], weight, total))
            with when(addend.data.present):
                for index, total in enumerate(sums):
                    total += addend.at(i + index, j).data[span]
            for index, total in enumerate(sums):
                c.at(i + index, j).data[span] = total


def stage_bias(bias: Pointer, first: Int, channels: Int, addend: Pointer) -> None:
    """In whole vectors, as a tile reads it. The bias may be null."""
    own, lanes = (bias + first).only_if(bias.present), addend.element.lanes
    for span in spans(channels, lanes):
        addend[Span(span.at, lanes)] = own.get(span, -0.0)


def multiply_block(
    sizes: Product,
    a: Patches,
    b: Matrix,
    c: Block,
    addend: Block,
    next_block: Int | None = 0,
    closing: Closing | None = None,
) -> None:
    """c = a @ b + addend, where c has room for whole vectors, for a depth that the caches hold.

    With None for `next_block`, b is cached too, and nothing is prefetched.
    """
    width = panel_width(c.data.element)
    ahead = None if next_block is None else tuning.Gemm.ROWS_AHEAD * width
    right = Right(b.data, width, b.panel_stride, ahead, next_block, padded=True)
    tile.multiply(*sizes, Left(a.data, 0, 0, (a.rows, a.offsets)), right, c, addend, None, closing)


def multiply_patches(
    sizes: Product,
    a: Patches,
    b: Matrix,
    c: Block,
    addend: Block,
    then: Int,
    ending: tuple[Block, Closing] | None = None,
) -> None:
    """The same for any depth. Meanwhile, fetch the b that starts `then` further on; 0 if b is cached.

    With an `ending`, c holds only partial sums, and the whole ones are closed and stored there.
    """
    width, depth = panel_width(c.data.element), maximum(sizes.depth, 1)
    out, closing = ending or (c, Closing.of(0, Block(Pointer.null(c.data.element), 0)))
    for k, count in even_blocks(depth, tuning.Gemm.DEPTH):
        block, left = sizes._replace(depth=minimum(count, sizes.depth)), a._replace(offsets=a.offsets + k)
        is_last = k + count == depth
        to, so_far = out.where(is_last, c), addend.where(k == 0, c)
        for is_cached in cases(then == 0):
            next_block = None if is_cached else select(is_last, then - k * width, count * width)
            multiply_block(block, left, b.at(k), to, so_far, next_block, closing.only_if(is_last))
