"""The GEMM driver: out[item] = activation(sum over terms of a[item, term] @ b[item, term] + bias) + residual.

A unit is one block of one item's output. It sums the depth a block at a time: the block of b stays in the
second-level cache, and a few rows of a in the first, while tiles sweep along the rows of the output.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._ops.common.epilogue import Epilogue, finish
from fastnorm._ops.common.matrices import Block, Panels, View, pack, panel_width
from fastnorm._ops.common.rows import Walk, fill
from fastnorm._ops.gemm import tile
from fastnorm._ops.gemm.dot_tile import DOT_COLUMNS, Segments, dot_rows, dot_tiles
from fastnorm._ops.gemm.pairs import pair_left, pair_right
from fastnorm._ops.gemm.quantized.dequantizing import dequantize_panels
from fastnorm._ops.gemm.quantized.expanding import expansion_buffer
from fastnorm._ops.gemm.quantized.panels import Quantized
from fastnorm._ops.gemm.quantized.tile import Stretch, multiply_integers
from fastnorm._ops.gemm.streamed import add_streamed
from fastnorm._ops.gemm.tile import Items, Left, Right
from fastnorm._runtime import tuning
from fastnorm._simd.control import blocks, cases, loop, when
from fastnorm._simd.memory import Pointer, Span, padded, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import (
    F64,
    Bool,
    Int,
    Value,
    Var,
    as_value,
    ceil_div,
    constant,
    minimum,
    round_up,
    select,
    unravel,
)

STRIP = tuning.Gemm.STRIP_TILES * tile.ROWS


class Matrices(NamedTuple):
    data: Pointer
    items: Walk
    terms: Walk
    row_stride: Int
    step: Int

    def view(self, item: Int, term: Int) -> View:
        return View(self.data + (self.items.offset(item) + self.terms.offset(term)), self.row_stride, self.step)


class Gemm(NamedTuple):
    a: Matrices
    b: Matrices
    out: Pointer  # contiguous
    items: Int
    terms: Int
    rows: Int
    columns: Int
    depth: Int
    block_rows: Int
    block_columns: Int
    block_depth: Int
    part: Int  # depth blocks, of all terms, that one unit sums
    partials: Pointer  # null, or with split-K, where each part's sums go in place of `out`
    packs_a: Int
    packs_b: Int
    b_panel_stride: Int  # 0 for a plain matrix; else b lies in panels already
    ahead: Int
    looks_ahead: Int  # a whole block, in panels
    epilogue: Epilogue | None
    in_pairs: bool  # of bfloat16; both operands are then packed
    a_sums: Pointer  # null, or float64 (part, row): the sums along the depth of an `a` whose columns are contiguous
    sums_apart: Int  # in scratch until the epilogue, as those of a 16-bit output must be
    quantized: Quantized | None  # for the integer tile; the depth then counts blocks
    dequantized: Quantized | None  # for the float tile
    is_streamed: bool

    def scratch(self) -> list[Buffer]:
        """What each kernel names, which ends with the sums that grow apart."""
        wide = self.out.element.wide
        width = panel_width(wide)
        panels = ceil_div(self.block_columns, width)
        sums = Buffer(wide, self.block_rows * padded(self.block_columns, wide), self.sums_apart != 0)
        if self.quantized:
            return [Buffer(wide, self.block_columns), expansion_buffer(self.quantized), sums]
        if self.is_streamed:
            return [Buffer(wide, self.block_rows * padded(self.block_columns, wide)), sums]
        return [
            Buffer(wide, STRIP * padded(self.block_depth, wide), self.packs_a != 0),
            Buffer(wide, panels * padded(self.block_depth * width, wide), self.packs_b != 0),
            sums,
        ]


class _Slice(NamedTuple):
    """One depth block of one unit."""

    rows: Value
    columns: Value
    k: Value
    depth: Value
    a: View
    b: View
    sums: Block
    addend: Block
    is_last: Value  # and the sums are no part
    row: Value  # of the whole output
    column: Value
    next_block: Value  # from this block of a packed b to the next; 0 if that is not to be prefetched
    a_sums: Pointer  # of its rows; null unless it is the one among their blocks that makes them
    is_first: Value


class _Unit(NamedTuple):
    part: Value
    item: Value
    i: Value  # its first row
    j: Value  # and column
    rows: Value
    columns: Value


def _unit(job: Gemm, index: Value) -> _Unit:
    counts = job.items, ceil_div(job.columns, job.block_columns), ceil_div(job.rows, job.block_rows)
    part, item, column_block, row_block = unravel(index, *counts)
    i, j = row_block * job.block_rows, column_block * job.block_columns
    return _Unit(part, item, i, j, minimum(job.rows - i, job.block_rows), minimum(job.columns - j, job.block_columns))


def _sums(job: Gemm, unit: _Unit, buffer: Pointer) -> Block:
    """Where a unit's sums grow: among the partial sums, in scratch, or in place."""
    row, wide = unit.item * job.rows + unit.i, job.out.element.wide
    whole = Block(buffer, padded(job.block_columns, wide))
    if job.out.element is wide:
        out, is_apart = Block(job.out, job.columns).at(row, unit.j), job.sums_apart != 0
        whole = Block(buffer.where(is_apart, out.data), select(is_apart, whole.row_stride, out.row_stride))
    partial = Block(job.partials, job.columns).at(unit.part * job.items * job.rows + row, unit.j)
    is_split = job.partials.present
    return Block(partial.data.where(is_split, whole.data), select(is_split, job.columns, whole.row_stride))


def _slices(job: Gemm, start: Value, stop: Value, sums_buffer: Pointer) -> Iterator[_Slice]:
    wide, depth_blocks = job.out.element.wide, ceil_div(job.depth, job.block_depth)
    width, b_stride = panel_width(wide), job.b.row_stride
    for index in loop(start, stop):
        unit = _unit(job, index)
        sums = _sums(job, unit, sums_buffer)
        bias = (job.epilogue.bias + unit.j).only_if(job.epilogue.bias.present) if job.epilogue else Pointer.null(wide)
        b_start = select(job.b_panel_stride == 0, unit.j * job.b.step, unit.j // width * job.b_panel_stride)
        first, end = unit.part * job.part, minimum((unit.part + 1) * job.part, job.terms * depth_blocks)
        for at in loop(first, end):
            term, block = divmod(at, depth_blocks)
            k, b = block * job.block_depth, job.b.view(unit.item, term)
            to_next_columns = job.block_columns // width * job.b_panel_stride - k * b_stride
            yield _Slice(
                rows=unit.rows,
                columns=unit.columns,
                k=k,
                depth=minimum(job.depth - k, job.block_depth),
                a=job.a.view(unit.item, term).at(unit.i, k),
                b=b._replace(data=b.at(k).data + b_start),
                sums=sums,
                addend=Block(bias.where(at == first, sums.data), select(at == first, 0, sums.row_stride)),
                is_last=(at == end - 1) & ~job.partials.present,
                row=unit.item * job.rows + unit.i,
                column=unit.j,
                next_block=job.looks_ahead * select(at == end - 1, to_next_columns, job.block_depth * b_stride),
                a_sums=(job.a_sums + (unit.part * job.rows + unit.i)).only_if(job.a_sums.present & (unit.j == 0)),
                is_first=at == first,
            )


def _finish_rows(job: Gemm, work: _Slice, first: Int, rows: Int) -> None:
    unfinished: Bool = job.out.element is not job.out.element.wide
    if job.epilogue and not unfinished:
        unfinished = (job.epilogue.activation != 0) | job.epilogue.residual.present | (job.sums_apart != 0)
    if unfinished is not False:
        with when(work.is_last & unfinished):
            out = Block(job.out, job.columns).at(work.row + first, work.column)
            finish(work.sums.at(first), rows, work.columns, out, job.epilogue, work.row + first, work.column)


def _sum_rows(work: _Slice, first: Int, rows: Int) -> None:
    """Add up a strip of `a`, which this also brings into the cache. A row's order of terms ignores the blocks."""
    wide = work.sums.data.element
    with when(work.a_sums.present, likely=False):
        for span in spans(rows, 2 * wide.lanes, start=first):
            chain = Var(constant(0, wide.kind, span.lanes))
            for k in loop(work.depth):
                chain += work.a.at(0, k).data[span].to(wide.kind)
            work.a_sums[span] = select(work.is_first, 0, work.a_sums[span]) + chain.to(F64)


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


def _rights(job: Gemm, work: _Slice, buffer: Pointer) -> Iterator[Right]:
    """b where it lies or in `buffer`: as one operand if they have one type, or else each in its own branch."""
    b, wide = work.b, buffer.element
    width = panel_width(wide)
    packed_ahead = tuning.Gemm.ROWS_AHEAD * width
    packed = Right(buffer, width, padded(job.block_depth * width, wide), packed_ahead, 0)
    if weight := job.dequantized:
        sizes = ceil_div(work.columns, width), work.k // weight.block, ceil_div(work.depth, weight.block)
        dequantize_panels(weight, *sizes, Block(b.data, job.b_panel_stride), Block(buffer, packed.panel_stride))
        yield packed
        return
    in_place = Right(
        b.data, b.row_stride, select(job.b_panel_stride == 0, width, job.b_panel_stride), job.ahead, work.next_block
    )
    with when(job.packs_b != 0):
        run = select(job.b_panel_stride == 0, work.columns, width)
        for j, count in blocks(0, work.columns, run):
            source = b._replace(data=b.data + j // width * job.b_panel_stride)
            pack(
                work.depth, count, source, Panels(buffer + j // width * packed.panel_stride, width, packed.panel_stride)
            )
    if b.data.element is wide:
        is_in_place = job.packs_b == 0
        yield Right(
            b.data.where(is_in_place, buffer),
            select(is_in_place, in_place.row_stride, packed.row_stride),
            select(is_in_place, in_place.panel_stride, packed.panel_stride),
            select(is_in_place, job.ahead, packed_ahead),
            select(is_in_place, work.next_block, 0),
        )
    else:
        for is_packed in cases(job.in_pairs or job.packs_b != 0):
            yield packed if is_packed else in_place


def multiply_blocks(
    job: Gemm, start: Value, stop: Value, a_buffer: Pointer, b_buffer: Pointer, sums_buffer: Pointer
) -> None:
    for work in _slices(job, start, stop, sums_buffer):
        for b in _rights(job, work, b_buffer):
            b = pair_right(b, work.columns, work.depth) if job.in_pairs else b
            for i, rows in blocks(0, work.rows, STRIP):
                _sum_rows(work, i, rows)
                a = _left(job, work.a.at(i), rows, work.depth, a_buffer)
                a, depth = (
                    (pair_left(a, rows, work.depth), ceil_div(work.depth, 2)) if job.in_pairs else (a, work.depth)
                )
                tile.multiply(rows, work.columns, depth, a, b, work.sums.at(i), work.addend.at(i))
                _finish_rows(job, work, i, rows)


def multiply_by_dots(job: Gemm, start: Value, stop: Value, *scratch: Pointer) -> None:
    """For few rows, where both operands run along the depth: each is read once, and nothing is packed."""
    sums_buffer = scratch[-1]
    for work in _slices(job, start, stop, sums_buffer):
        a = Block(work.a.data, work.a.row_stride)
        # With several tiles of rows, each few rows of b serve them all from the first-level cache.
        for j, columns in blocks(0, work.columns, select(work.rows > dot_rows(), DOT_COLUMNS, work.columns)):
            b = work.b.at(0, j)
            products = dot_tiles(
                work.rows, columns, Segments(work.depth), a, lambda n: b.at(0, n).data, sums_buffer.element
            )
            for i, span, product in products:
                total = Var(product)
                with when(work.addend.data.present):
                    total += work.addend.at(i, j).data[span]
                work.sums.at(i, j).data[span] = total
        _finish_rows(job, work, 0, work.rows)


def multiply_streamed(job: Gemm, start: Value, stop: Value, buffer: Pointer, sums_buffer: Pointer) -> None:
    """A depth block is summed in scratch, whose rows do not compete for the sets of the cache as the output's may."""
    products = Block(buffer, padded(job.block_columns, buffer.element))
    for work in _slices(job, start, stop, sums_buffer):
        fill(buffer, work.rows * products.row_stride)
        add_streamed(work.rows, work.columns, work.depth, work.a, work.b, products)
        for i in loop(work.rows):
            addend = work.addend.at(i).data.only_if(work.addend.data.present)
            for span in spans(work.columns, buffer.element.lanes):
                work.sums.at(i).data[span] = products.at(i).data[Span(span.at, span.lanes)] + addend.get(span, 0)
        _finish_rows(job, work, 0, work.rows)


def multiply_quantized(
    job: Gemm, start: Value, stop: Value, bias: Pointer, buffer: Pointer, sums_buffer: Pointer
) -> None:
    """a is what `round_rows` made of x, and b lies in a format's panels."""
    assert job.quantized
    width = panel_width(bias.element)
    for work in _slices(job, start, stop, sums_buffer):
        panels = ceil_div(work.columns, width)
        with when(work.is_first):
            fill(bias + (panels - 1) * width, width)
            for span in spans(work.columns, bias.element.lanes):
                bias[Span(span.at, span.lanes)] = work.addend.data.get(span, 0)
        a, b = Block(work.a.data, work.a.row_stride), Stretch(work.b.data, work.k, work.depth)
        addend = work.addend._replace(data=bias.where(work.is_first, work.sums.data))
        multiply_integers(job.quantized, work.rows, panels, a, b, job.b_panel_stride, work.sums, addend, buffer)
        _finish_rows(job, work, 0, work.rows)


class SmallGemms(NamedTuple):
    """Items that lie evenly spaced, in the working type, and small enough for the first-level cache."""

    a: Left
    b: Right
    out: Pointer
    rows: Int
    columns: Int
    depth: Int
    items: Items
    packs_b: Int
    b_step: Int

    @property
    def packed_size(self) -> Int:
        return round_up(self.columns, panel_width(self.out.element)) * self.depth

    def scratch(self) -> list[Buffer]:
        return [Buffer(self.out.element, self.items.together * self.packed_size, self.packs_b != 0)]


def multiply_small(job: SmallGemms, start: Value, stop: Value, buffer: Pointer) -> None:
    """A unit is an item. Each tile runs through a group of them, which spreads the cost of choosing it."""
    element, items = job.out.element, job.items
    width = panel_width(element)
    panels = Panels(buffer, width, job.depth * width)
    item_size = job.packed_size
    in_place = as_value(job.packs_b) == 0
    for first, count in blocks(start, stop, items.together):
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
            items._replace(together=count, b=select(in_place, items.b, item_size)),
        )
