"""out[item] = activation(sum over terms of a[item, term] @ b[item, term] + bias) + residual.

A unit is one block of one item's output. It sums the depth a block at a time: the block of b stays in the
second-level cache, and a few rows of a in the first, while tiles sweep along the rows of the output.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._ops.common.epilogue import Epilogue, finish
from fastnorm._ops.common.matrices import Block, Panels, View, pack, panel_width
from fastnorm._ops.common.rows import Walk
from fastnorm._ops.gemm import tile
from fastnorm._ops.gemm.dot_tile import DOT_COLUMNS, Lines, dot_rows, dot_tiles
from fastnorm._ops.gemm.pairs import pair_left, pair_right
from fastnorm._ops.gemm.tile import Items, Left, Right
from fastnorm._simd.control import blocks, cases, loop, when
from fastnorm._simd.element import Element
from fastnorm._simd.memory import Data, Pointer, Scratch, padded
from fastnorm._simd.value import Int, Value, Var, ceil_div, minimum, round_up, select, unravel

DEPTH = 256  # a tile's rows of a then take 6 KiB, and rounding errors grow over no more terms than this
STRIP = 8 * tile.ROWS  # rows of a that are packed, multiplied and finished together


class Matrices(NamedTuple):
    data: Data
    items: Walk
    terms: Walk
    row_stride: Int
    step: Int

    def view(self, item: Int, term: Int) -> View:
        return View(self.data + (self.items.offset(item) + self.terms.offset(term)), self.row_stride, self.step)


class Gemm(NamedTuple):
    a: Matrices
    b: Matrices
    out: Data  # contiguous
    items: Int
    terms: Int
    rows: Int
    columns: Int
    depth: Int
    block_rows: Int
    block_columns: Int
    block_depth: Int
    part_steps: Int  # depth blocks, of all terms, that one unit sums
    parts: Data  # null, or where each part's sums go in place of `out`
    packs_a: Int
    packs_b: Int
    b_panel_stride: Int  # 0 for a plain matrix; else b lies in panels already
    ahead: Int
    looks_ahead: Int  # a whole block, in panels
    epilogue: Epilogue | None
    in_pairs: bool  # of bfloat16; both operands are then packed


def scratch_pieces(job: Gemm) -> list[tuple[Element, Int]]:
    """The packed a, the packed b, and the sums of a 16-bit output."""
    wide = job.out.element.wide
    width = panel_width(wide)
    return [
        (wide, job.packs_a * STRIP * padded(job.block_depth, wide)),
        (wide, job.packs_b * ceil_div(job.block_columns, width) * padded(job.block_depth * width, wide)),
        (wide, 0 if job.out.element is wide else job.block_rows * padded(job.block_columns, wide)),
    ]


class _Step(NamedTuple):
    """One depth block of one unit."""

    rows: Value
    columns: Value
    depth: Value
    a: View
    b: View
    sums: Block
    addend: Block
    is_last: Value  # and the sums are no part
    row: Value  # of the whole output
    column: Value
    next_block: Value  # from this block of a packed b to the next; 0 if that is not to be prefetched


def _steps(job: Gemm, start: Int, stop: Int, narrow_sums: Pointer) -> Iterator[_Step]:
    wide, depth_blocks = job.out.element.wide, ceil_div(job.depth, job.block_depth)
    counts = job.items, ceil_div(job.columns, job.block_columns), ceil_div(job.rows, job.block_rows)
    for unit in loop(start, stop):
        part, item, column_block, row_block = unravel(unit, *counts)
        i, j = row_block * job.block_rows, column_block * job.block_columns
        rows, columns = minimum(job.rows - i, job.block_rows), minimum(job.columns - j, job.block_columns)
        row = item * job.rows + i
        sums = Block(job.out, job.columns).at(row, j)
        if job.out.element is not wide:
            sums = Block(narrow_sums, padded(job.block_columns, wide))
        share = Block(job.parts, job.columns).at(part * job.items * job.rows + row, j)
        sums = Block(
            share.data.where(job.parts.present, sums.data), select(job.parts.present, job.columns, sums.row_stride)
        )
        bias = (job.epilogue.bias + j).only_if(job.epilogue.bias.present) if job.epilogue else Pointer.null(wide)
        first, end = part * job.part_steps, minimum((part + 1) * job.part_steps, job.terms * depth_blocks)
        for step in loop(first, end):
            term, block = divmod(step, depth_blocks)
            k = block * job.block_depth
            b = job.b.view(item, term)
            b_start = select(job.b_panel_stride == 0, j * b.step, j // panel_width(wide) * job.b_panel_stride)
            to_next_columns = job.block_columns // panel_width(wide) * job.b_panel_stride - k * b.row_stride
            yield _Step(
                rows,
                columns,
                minimum(job.depth - k, job.block_depth),
                job.a.view(item, term).at(i, k),
                b._replace(data=b.at(k).data + b_start),
                sums,
                Block(bias.where(step == first, sums.data), select(step == first, 0, sums.row_stride)),
                (step == end - 1) & ~job.parts.present,
                row,
                j,
                job.looks_ahead * select(step == end - 1, to_next_columns, job.block_depth * b.row_stride),
            )


def _finish_rows(job: Gemm, step: _Step, first: Int, rows: Int) -> None:
    unfinished = job.out.element is not job.out.element.wide
    if job.epilogue and not unfinished:
        unfinished = (job.epilogue.activation != 0) | job.epilogue.residual.present
    if unfinished is not False:
        with when(step.is_last & unfinished):
            out = Block(job.out, job.columns).at(step.row + first, step.column)
            finish(step.sums.at(first), rows, step.columns, out, job.epilogue, step.row + first, step.column)


def _left(job: Gemm, a: View, rows: Int, depth: Int, buffer: Pointer) -> Left:
    wide = buffer.element
    packed = Left(buffer, padded(job.block_depth, wide), 1)
    with when(job.packs_a != 0):
        pack(rows, depth, a, Panels.plain(Block(buffer, packed.row_stride)))
    if a.data.element is not wide:
        return packed
    in_place = job.packs_a == 0
    return Left(
        a.data.where(in_place, buffer), select(in_place, a.row_stride, packed.row_stride), select(in_place, a.step, 1)
    )


def _rights(job: Gemm, step: _Step, buffer: Pointer) -> Iterator[Right]:
    """b where it lies or in `buffer`: as one operand if they have one type, or else each in its own branch."""
    b, wide = step.b, buffer.element
    width = panel_width(wide)
    packed = Right(buffer, width, padded(job.block_depth * width, wide), 8 * width, 0)
    in_place = Right(
        b.data, b.row_stride, select(job.b_panel_stride == 0, width, job.b_panel_stride), job.ahead, step.next_block
    )
    with when(job.packs_b != 0):
        run = select(job.b_panel_stride == 0, step.columns, width)
        for j, count in blocks(0, step.columns, run):
            source = b._replace(data=b.data + j // width * job.b_panel_stride)
            pack(
                step.depth, count, source, Panels(buffer + j // width * packed.panel_stride, width, packed.panel_stride)
            )
    if b.data.element is wide:
        pairs = zip(in_place[1:5], packed[1:5], strict=True)
        chosen: list[Int] = [select(job.packs_b == 0, *pair) for pair in pairs]
        yield Right(b.data.where(job.packs_b == 0, buffer), *chosen)
    else:
        for is_packed in cases(job.in_pairs or job.packs_b != 0):
            yield packed if is_packed else in_place


def multiply_blocks(job: Gemm, start: Int, stop: Int, scratch: Scratch) -> None:
    a_buffer, b_buffer, narrow_sums = (scratch.take(*piece) for piece in scratch_pieces(job))
    for step in _steps(job, start, stop, narrow_sums):
        for b in _rights(job, step, b_buffer):
            b = pair_right(b, step.columns, step.depth) if job.in_pairs else b
            for i, rows in blocks(0, step.rows, STRIP):
                a, depth = _left(job, step.a.at(i), rows, step.depth, a_buffer), step.depth
                if job.in_pairs:
                    a, depth = pair_left(a, rows, depth), ceil_div(depth, 2)
                tile.multiply(rows, step.columns, depth, a, b, step.sums.at(i), step.addend.at(i))
                _finish_rows(job, step, i, rows)


def multiply_by_dots(job: Gemm, start: Int, stop: Int, scratch: Scratch) -> None:
    """For few rows, where both operands run along the depth: each is read once, and nothing is packed."""
    *_, narrow_sums = (scratch.take(*piece) for piece in scratch_pieces(job))
    for step in _steps(job, start, stop, narrow_sums):
        a = Block(step.a.data, step.a.row_stride)
        # With several tiles of rows, each few rows of b serve them all from the first-level cache.
        for j, columns in blocks(0, step.columns, select(step.rows > dot_rows(), DOT_COLUMNS, step.columns)):
            b = step.b.at(0, j)
            products = dot_tiles(
                step.rows, columns, Lines(step.depth), a, lambda n: b.at(0, n).data, narrow_sums.element
            )
            for i, span, product in products:
                total = Var(product)
                with when(step.addend.data.present):
                    total += step.addend.at(i, j).data[span]
                step.sums.at(i, j).data[span] = total
        _finish_rows(job, step, 0, step.rows)


class SmallGemms(NamedTuple):
    """Items that lie evenly spaced, in the working type, and small enough for the first-level cache."""

    a: Left
    b: Right
    out: Data
    rows: Int
    columns: Int
    depth: Int
    together: Items
    packs_b: Int
    b_step: Int


def multiply_small(job: SmallGemms, start: Int, stop: Int, scratch: Scratch) -> None:
    """A unit is an item. Each tile runs through a group of them, which spreads the cost of choosing it."""
    element, items = job.out.element, job.together
    width = panel_width(element)
    panels = Panels(scratch.take(element, 0), width, job.depth * width)
    item_size = round_up(job.columns, width) * job.depth
    in_place = job.packs_b == 0
    for first, count in blocks(start, stop, items.count):
        b = job.b.data + first * items.b
        with when(~in_place):
            for item in loop(count):
                source = View(b + item * items.b, job.b.row_stride, job.b_step)
                pack(job.depth, job.columns, source, panels._replace(data=panels.data + item * item_size))
        strides = select(in_place, job.b.row_stride, width), select(in_place, width, panels.panel_stride)
        tile.multiply(
            job.rows,
            job.columns,
            job.depth,
            job.a._replace(data=job.a.data + first * items.a),
            Right(b.where(in_place, panels.data), *strides, None),
            Block(job.out + first * items.c, job.columns),
            None,
            items._replace(count=count, b=select(in_place, items.b, item_size)),
        )
