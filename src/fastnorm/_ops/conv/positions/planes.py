"""A depthwise convolution of channels-first data, read where it lies: with so few products, a slab would cost more.

Masks stand for the padding of a row. With a hop of 2, the even lanes take one tap and the odd lanes the next, so the
inputs need no shuffle until the two are added.
"""

from typing import NamedTuple

from fastnorm._ops.common.epilogue import Epilogue, finish
from fastnorm._ops.common.matrices import Block
from fastnorm._ops.common.rows import Walk, fill
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.control import loop, switch
from fastnorm._simd.element import INDEX
from fastnorm._simd.math import FORMATS
from fastnorm._simd.memory import Pointer, Span, advance, keep_order
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import every_other, iota, join, split
from fastnorm._simd.value import (
    I64,
    Int,
    Value,
    Var,
    as_value,
    ceil_div,
    constant,
    fma,
    lanes_of,
    maximum,
    minimum,
    round_up,
    select,
    unravel,
)

SUMS = 8  # vectors of a tile


class Axis(NamedTuple):
    """Output i reads the inputs i * hop + first + tap * dilation."""

    size: Int
    stride: Int
    outputs: Int
    taps: Int
    first: Int
    dilation: Int
    hop: Int

    def read_by(self, output: Int, tap: Int) -> Value:
        return as_value(output * self.hop + self.first + tap * self.dilation)

    def holds(self, index: Value) -> Value:
        return (index >= 0) & (index < self.size)


class Planes(NamedTuple):
    """A unit is (sample, channel, plane, block of rows)."""

    x: Pointer
    sample_stride: Int
    channel_stride: Int
    depth: Axis
    height: Axis
    width: Axis
    weight: Pointer  # contiguous, like the next three
    bias: Pointer  # null if absent, like the next
    residual: Pointer
    out: Pointer
    activation: Int
    channels: Int
    block_rows: Int

    @property
    def lines(self) -> Int:
        """The rows of taps."""
        return self.depth.taps * self.height.taps

    @property
    def listed_rows(self) -> Int:
        return round_up(self.block_rows, SUMS)

    @property
    def signed_columns(self) -> Int:
        width, lanes = self.width, self.x.element.lanes
        return round_up((width.outputs + lanes) * width.hop + width.taps * width.dilation, lanes)

    def scratch(self) -> list[Buffer]:
        """The fields of `_Scratch`."""
        wide, width = self.x.element, self.width
        return [
            Buffer(wide, self.listed_rows * width.outputs + wide.lanes),
            Buffer(wide, width.size),
            Buffer(wide, 2 * self.signed_columns),
            Buffer(INDEX, self.lines * self.listed_rows),
            Buffer(wide, self.lines * width.taps * wide.lanes),
        ]


class _Scratch(NamedTuple):
    sums: Pointer
    zeros: Pointer  # a row of padding
    signs: Pointer  # negative for each column that is no padding; and again, for the even ones alone
    rows: Pointer  # for each line of taps, the address of what each output row reads
    factors: Pointer  # for each step along the width, a vector for each line


def _list_signs(job: Planes, signs: Pointer) -> None:
    lanes, minus = signs.element.lanes, constant(-1, signs.element.kind)
    for at in loop(0, job.signed_columns, lanes):
        is_inside = job.width.holds(iota(lanes, I64) + (at + job.width.first))
        signs[Span(at, lanes)] = select(is_inside, minus, 0)
        signs[Span(job.signed_columns + at, lanes)] = select(is_inside & (iota(lanes) & 1 == 0), minus, 0)


def _list_rows(job: Planes, x: Pointer, plane: Value, top: Value, scratch: _Scratch) -> None:
    depth, height, table = job.depth, job.height, Var(scratch.rows.address)
    pitch, lanes = height.stride * x.element.size, min(lanes_of(I64), SUMS)
    for i in loop(depth.taps):
        at_depth = depth.read_by(plane, i)
        seen = height._replace(size=select(depth.holds(at_depth), height.size, 0))
        for j in loop(height.taps):
            indices = Var(height.read_by(top, j) + iota(lanes, I64) * height.hop)
            addresses = Var((x + at_depth * depth.stride).address + indices * pitch)
            for _ in loop(0, job.listed_rows, lanes):
                listed = select(seen.holds(indices), addresses, scratch.zeros.address)
                advance(table, INDEX, lanes)[Span(0, lanes)] = listed
                indices += lanes * height.hop
                addresses += lanes * height.hop * pitch


def _list_factors(job: Planes, weights: Pointer, factors: Pointer) -> None:
    width, lanes, table = job.width, factors.element.lanes, Var(factors.address)
    for tap in loop(0, width.taps, width.hop):
        other = minimum(tap + width.hop, width.taps) - 1
        for line in loop(job.lines):
            even, odd = (weights[line * width.taps + each] for each in (tap, other))
            odd = select(tap + width.hop <= width.taps, odd, 0)
            advance(table, factors.element, lanes)[Span(0, lanes)] = select(iota(lanes) & 1 == 0, even, odd)


def _tile(job: Planes, row: Value, column: Value, hop: int, scratch: _Scratch) -> list[Value]:
    """A vector of sums for each of some rows."""
    width, wide, factors = job.width, job.x.element, Var(scratch.factors.address)
    sums = [[Var(constant(0, wide.kind, wide.lanes)) for _ in range(hop)] for _ in range(SUMS // hop)]
    for tap in loop(0, width.taps, hop):
        at, rows = width.read_by(column, tap), Var((scratch.rows + row).address)
        signs = scratch.signs + (at - width.first + select(tap + hop <= width.taps, 0, job.signed_columns))
        for _ in loop(maximum(job.lines, 1)):  # so LLVM knows that it runs
            keep_order()  # or the masks would be hoisted, and narrowed and widened on the way
            words = signs[Span(0, hop * wide.lanes)].view(FORMATS[wide.kind].word)
            masks = [each.signed < 0 for each in split(words, wide.lanes)]
            factor = advance(factors, wide, wide.lanes)[Span(0, wide.lanes)]
            addresses = advance(rows, INDEX, job.listed_rows)
            for index, totals in enumerate(sums):
                source = Pointer.at_address(addresses[index], wide) + at
                for vector, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                    total.set(fma((source + vector * wide.lanes).masked(mask), factor, total))
    joined = [join([total.get() for total in totals]) for totals in sums]
    return joined if hop == 1 else [every_other(both) + every_other(both, 1) for both in joined]


def convolve_planes(job: Planes, start: Value, stop: Value, *buffers: Pointer) -> None:
    depth, height, width, scratch, lanes = job.depth, job.height, job.width, _Scratch(*buffers), job.x.element.lanes
    columns, blocks = width.outputs, ceil_div(height.outputs, job.block_rows)
    fill(scratch.zeros, width.size)
    _list_signs(job, scratch.signs)
    for unit in loop(start, stop):
        sample, channel, plane, block = unravel(unit, job.channels, depth.outputs, blocks)
        top, bias = block * job.block_rows, job.bias.get(channel, -0.0)
        rows = minimum(height.outputs - top, job.block_rows)
        x = job.x + (sample * job.sample_stride + channel * job.channel_stride)
        _list_rows(job, x, plane, top, scratch)
        _list_factors(job, job.weight + channel * job.lines * width.taps, scratch.factors)
        last_plane = x + depth.read_by(plane, depth.taps - 1) * depth.stride
        coming = Var((last_plane + (top + rows) * height.hop * height.stride).address)  # the next unit's input
        for hop in switch(width.hop, (1, 2)):
            for i in loop(0, rows, SUMS // hop):
                for done in loop(0, columns, lanes):
                    j = (columns - 1 & -lanes) - done  # right to left, so that what overruns a row is overwritten
                    wanted = advance(coming, x.element, SUMS * lanes * hop)
                    for at in range(0, SUMS * lanes * hop, CACHE_LINE // x.element.size):
                        wanted.prefetch(at)
                    target = Var((scratch.sums + (i * columns + j)).address)
                    for total in _tile(job, i, j, hop, scratch):
                        advance(target, job.x.element, columns)[Span(0, lanes)] = total + bias
        first = (unit // blocks * height.outputs + top) * columns
        epilogue = Epilogue(job.bias, job.activation, job.residual, Walk(0), adds_first=True)
        finish(Block(scratch.sums, 0), 1, rows * columns, Block(job.out + first, 0), epilogue, 0, first)
