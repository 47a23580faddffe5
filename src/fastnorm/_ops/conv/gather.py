"""out[channel, position] = bias[channel] + sum over k of weight[channel, k] * patches[k, position].

A transposed convolution splits its output by phase, the index modulo the stride. Each phase is a dense convolution
over its own taps, so nothing is scattered and no gap is multiplied. An ordinary convolution has one phase.

k runs through the phases, and within each through (depth tap, channel, width tap, height tap). The taps that miss
the input in depth are then the two ends of a phase's range, and are left out.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.common.rows import Walk, fill
from fastnorm._ops.conv.output import Output, write_line
from fastnorm._ops.conv.slab import Box, Slab, Tiling, fill_slab
from fastnorm._ops.gemm import tile
from fastnorm._ops.gemm.tile import Left, Right
from fastnorm._simd.control import blocks, loop, when
from fastnorm._simd.element import INDEX, Element
from fastnorm._simd.memory import Data, Pointer, Scratch, padded
from fastnorm._simd.value import I64, Int, Value, Var, ceil_div, maximum, minimum, select, unravel

_TOGETHER = 4  # input channels that share the reading of a tap's entry
_DEPTH = 192  # terms of one tile's sum: its weights and its patches then share the first-level cache


class Reorder(NamedTuple):
    """The weight, and where its copy goes: a row for each output channel, in the order of k and the working type."""

    weight: Data
    out_channels: Walk
    in_channels: Int
    in_stride: Int
    taps: Int
    table: Data  # for each tap: its offset in the weight, its k for the first input channel, and its step in k
    out: Block

    def copy_row(self, channel: Int) -> None:
        """In the weight's own order, since a transposed one has few elements of a row in each cache line."""
        weights, row = self.weight + self.out_channels.offset(channel), self.out.at(channel).data
        for first in loop(0, self.in_channels, _TOGETHER):
            channels = [minimum(first + step, self.in_channels - 1) for step in range(_TOGETHER)]
            for tap in loop(self.taps):
                offset, k, k_step = (self.table[3 * tap + field] for field in range(3))
                weights.prefetch((first + 2 * _TOGETHER + tap % _TOGETHER) * self.in_stride + offset)
                for c in channels:
                    row[k + c * k_step] = weights[c * self.in_stride + offset]


def reorder_weight(job: Reorder, start: Int, stop: Int, scratch: Scratch) -> None:
    """A unit is an output channel."""
    for channel in loop(start, stop):
        job.copy_row(channel)


class Convolution(NamedTuple):
    """What every way to convolve needs. A unit is (group, box, part of the output channels)."""

    slab: Slab
    tiling: Tiling
    out: Output
    weight: Block
    groups: Int
    in_channels: Int  # like those below, of one group
    out_channels: Int
    part: Int
    chunk: Int  # output channels whose sums are in scratch at once

    @property
    def line(self) -> Int:
        return padded(self.tiling.block.height * self.tiling.row, self.weight.data.element)

    def scratch_pieces(self, phases: int) -> list[tuple[Element, Int]]:
        """The slab, its table, and lines of sums for this many phases."""
        wide, table = self.weight.data.element, self.slab.table_size(self.tiling.block)
        return [(wide, self.in_channels * self.slab.pitch), (INDEX, table), (wide, phases * self.chunk * self.line)]

    def chunks(self, start: Int, stop: Int, slab: Pointer, table: Pointer) -> Iterator[tuple[Box, Value, Value]]:
        """Fill the slab of each unit, and give its box with each (first output channel, count)."""
        for unit in loop(start, stop):
            group, index, part = unravel(unit, self.tiling.boxes, ceil_div(self.out_channels, self.part))
            box = self.tiling.box(index)
            fill_slab(self.slab, self.tiling, box, group * self.in_channels, self.in_channels, slab, table)
            end = minimum((part + 1) * self.part, self.out_channels)
            for first, count in blocks(part * self.part, end, self.chunk):
                yield box, group * self.out_channels + first, count


def sum_terms(
    weight: Block, patches: Pointer, offsets: Pointer, terms: Int, rows: Int, length: Int, sums: Block
) -> None:
    """sums = weight @ patches."""
    with when(terms == 0):
        fill(sums.data, rows * sums.row_stride)
    width = panel_width(patches.element)
    for k, count in blocks(0, terms, ceil_div(terms, maximum(ceil_div(terms, _DEPTH), 1))):
        right, addend = (
            Right(patches, 0, width, offsets=offsets + k, padded=True),
            Block(sums.data.only_if(k != 0), sums[1]),
        )
        tile.multiply(rows, length, count, Left(*weight.at(0, k), 1), right, sums, addend)


class Gather(NamedTuple):
    convolution: Convolution
    starts: tuple[Data, Data, Data]  # for each phase of each axis, and for its end: the taps of earlier phases
    depth_shifts: Data  # of each depth tap
    offsets: Data  # in the slab, of each k

    def scratch_pieces(self) -> list[tuple[Element, Int]]:
        return self.convolution.scratch_pieces(phases=2)


def _terms(job: Gather, phase: tuple[Int, Int, Int], position: Int) -> tuple[Value, Value]:
    """The first k and their number, for one plane of one phase."""
    conv = job.convolution
    before_d, before_h, before_w = (starts[at] for starts, at in zip(job.starts, phase, strict=True))
    d, h, w = (starts[at + 1] - starts[at] for starts, at in zip(job.starts, phase, strict=True))
    all_h, all_w = job.starts[1][conv.out.height.count], job.starts[2][conv.out.width.count]
    earlier = before_d * all_h * all_w + d * (before_h * all_w + h * before_w)
    low, high = Var(0), Var(0)
    for tap in loop(before_d, before_d + d):
        index = position * conv.slab.depth.step + job.depth_shifts[tap]
        low += (index < 0).to(I64)
        high += (index < conv.slab.depth.size).to(I64)
    return conv.in_channels * (earlier + low * h * w), conv.in_channels * (high - low) * h * w


def convolve(job: Gather, start: Int, stop: Int, scratch: Scratch) -> None:
    conv, out = job.convolution, job.convolution.out
    slab, table, buffer = (scratch.take(*piece) for piece in job.scratch_pieces())
    sums, together = Block(buffer, conv.line), select(out.width.count == 2, 2, 1)
    for box, channel, channels in conv.chunks(start, stop, slab, table):
        length = box.size.height * conv.tiling.row
        for slot in loop(box.size.depth):
            position, line = box.first.depth + slot, slab + slot * conv.slab.plane
            for d in loop(out.depth.at(position)):
                for h in loop(out.height.count):
                    for w in loop(0, out.width.count, together):
                        for odd in loop(together):
                            k, terms = _terms(job, (d, h, w + odd), position)
                            weight, phase_sums = conv.weight.at(channel, k), sums.at(odd * channels)
                            sum_terms(weight, line, job.offsets + k, terms, channels, length, phase_sums)
                        plane = position * out.depth.count + d
                        write_line(out, conv.tiling, box, plane, (h, w), channel, channels, sums)
