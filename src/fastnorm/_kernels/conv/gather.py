"""out[channel, position] = bias[channel] + sum over k of weight[channel, k] * patches[k, position].

A transposed convolution splits its output by phase, the index modulo the stride. Each phase is a dense convolution
over its own taps, so nothing is scattered and no gap is multiplied. An ordinary convolution has one phase.

k runs through the phases, and within each through (depth tap, channel, width tap, height tap). The taps that miss
the input in depth are then the two ends of a phase's range, and are left out.
"""

from typing import NamedTuple

from fastnorm._kernels.conv.slab import Box, Slab, Tiling, fill_slab
from fastnorm._kernels.pack import padded
from fastnorm._kernels.rows import Walk, fill
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd import tile
from fastnorm._simd.control import blocks, loop, switch, when
from fastnorm._simd.element import INDEX, Element
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Data, Pointer, Scratch, Span, spans
from fastnorm._simd.shuffle import from_lanes, interleave
from fastnorm._simd.tile import Block, Left, Right, panel_width
from fastnorm._simd.value import I64, Int, Value, Var, ceil_div, maximum, minimum, select, unravel

_DEPTH = 192  # terms of one tile's sum: its weights and its patches then share the first-level cache


class Reorder(NamedTuple):
    weight: Data
    channels: Walk
    offsets: Data  # of each k, for whole vectors
    count: Int
    out: Data
    out_stride: Int


def reorder_weight(job: Reorder, start: Int, stop: Int, scratch: Scratch) -> None:
    """A unit is an output channel."""
    lanes = job.out.element.lanes
    for channel in loop(start, stop):
        weights = job.weight + job.channels.offset(channel)
        for k in loop(0, job.count, lanes):
            stored = from_lanes([weights.stored(job.offsets[k + lane]) for lane in range(lanes)])
            job.out[Span(channel * job.out_stride + k, lanes)] = weights.element.decode(stored)


class Phases(NamedTuple):
    """One axis of the output."""

    size: Int
    count: Int
    starts: Data  # the taps of earlier phases, for each phase and the end

    def taps(self, phase: Int) -> tuple[Value, Value]:
        return self.starts[phase], self.starts[phase + 1] - self.starts[phase]

    def outputs(self, phase: Int, first: Int, count: Int) -> Value:
        """How many of these positions have an output in this phase."""
        return minimum(ceil_div(self.size - phase, self.count) - first, count)


class Gather(NamedTuple):
    slab: Slab
    tiling: Tiling
    phases: tuple[Phases, Phases, Phases]
    depth_shifts: Data  # of each depth tap
    offsets: Data  # in the slab, of each k
    weight: Data
    weight_stride: Int
    bias: Data
    out: Data
    out_sample_stride: Int
    groups: Int
    in_channels: Int  # like those below, of one group
    out_channels: Int
    part: Int  # output channels of a unit
    chunk: Int  # output channels whose sums are in scratch at once

    @property
    def line(self) -> Int:
        return padded(self.tiling.block.height * self.tiling.row, self.weight.element)


def scratch_pieces(job: Gather) -> list[tuple[Element, Int]]:
    """The slab, its table, and the sums of two phases."""
    wide = job.weight.element
    return [
        (wide, job.in_channels * job.slab.pitch),
        (INDEX, job.slab.table_size(job.tiling.block)),
        (wide, (2 * job.chunk + 1) * job.line),
    ]


def _terms(job: Gather, phase: tuple[Int, Int, Int], position: Int) -> tuple[Value, Value]:
    """The range of k for one plane of one phase."""
    (before_d, d), (before_h, h), (before_w, w) = (axis.taps(at) for axis, at in zip(job.phases, phase, strict=True))
    all_h, all_w = (axis.starts[axis.count] for axis in job.phases[1:])
    start = job.in_channels * (before_d * all_h * all_w + d * (before_h * all_w + h * before_w))
    low, high = Var(0), Var(0)
    for tap in loop(before_d, before_d + d):
        index = position * job.slab.depth.step + job.depth_shifts[tap]
        low += (index < 0).to(I64)
        high += (index < job.slab.depth.size).to(I64)
    return start + low * job.in_channels * h * w, start + high * job.in_channels * h * w


def _sum_phase(
    job: Gather, first: Int, end: Int, weight: Pointer, channels: Int, line: Pointer, length: Int, sums: Block
) -> None:
    with when(first == end):
        fill(sums.data, channels * sums.row_stride)
    depth = ceil_div(end - first, maximum(ceil_div(end - first, _DEPTH), 1))
    for k, count in blocks(first, end, depth):
        patches = Right(
            line, 0, panel_width(line.element), 2 * CACHE_LINE // line.element.size, job.offsets + k, padded=True
        )
        addend = sums._replace(data=sums.data.only_if(k != first))
        tile.multiply(channels, length, count, Left(weight + k, job.weight_stride, 1), patches, sums, addend)


class _Rows(NamedTuple):
    """Rows of sums, and where they go."""

    count: Int
    width: Int  # of outputs in each
    sums_stride: Int
    out_stride: Int
    step: Int  # between outputs; 2 also takes the odd phase, whose sums lie `odd` further on
    odd: Int


@outlined
def _write(rows: _Rows, channels: Int, sums: Block, bias: Pointer, out: Block) -> None:
    lanes = sums.data.element.lanes
    for step in switch(select(rows.step <= 2, rows.step, 0), (1, 2, 0)):
        for channel in loop(channels):
            offset = bias.get(channel, -0.0)
            for row in loop(rows.count):
                source, target = (
                    sums.at(channel, row * rows.sums_stride).data,
                    out.at(channel, row * rows.out_stride).data,
                )
                if step == 0:
                    for column in loop(rows.width):
                        target[column * rows.step] = source[column] + offset
                    continue
                for span in spans(rows.width, step * lanes):
                    whole = Span(span.at >> (step - 1), lanes)
                    values = source[whole] if step == 1 else interleave(source[whole], source[whole.moved(rows.odd)])
                    target[span] = values + offset


def _write_plane(
    job: Gather, box: Box, phase: tuple[Int, Int], channels: Int, sums: Block, bias: Pointer, out: Block
) -> None:
    (_, height, width), block = job.phases, job.tiling.block
    count, first = (
        height.outputs(phase[0], box.first.height, box.count.height),
        box.first.width * width.count + phase[1],
    )
    pairs = minimum(width.size - first, 2 * box.count.width)
    length = select(width.count == 2, pairs, width.outputs(phase[1], box.first.width, box.count.width))
    is_one_row = (height.count == 1) & (width.count == 1) & (job.tiling.row == width.size) & (block.samples == 1)
    sizes = select(is_one_row, 1, count), select(is_one_row, count * length, length)
    rows = _Rows(*sizes, job.tiling.row, height.count * width.size, width.count, job.chunk * sums.row_stride)
    start = (box.first.height * height.count + phase[0]) * width.size + first
    for sample in loop(box.count.samples):
        target = out.at(0, (box.first.samples + sample) * job.out_sample_stride + start)
        _write(rows, channels, sums.at(0, sample * block.width), bias, target)


def convolve(job: Gather, start: Int, stop: Int, scratch: Scratch) -> None:
    """A unit is (group, box, part of the output channels)."""
    slab, table, buffer = (scratch.take(*piece) for piece in scratch_pieces(job))
    depth, height, width = job.phases
    sums, together = Block(buffer, job.line), select(width.count == 2, 2, 1)
    for unit in loop(start, stop):
        group, index, part = unravel(unit, job.tiling.boxes, ceil_div(job.out_channels, job.part))
        box = job.tiling.box(index)
        fill_slab(job.slab, job.tiling.block, box, group * job.in_channels, job.in_channels, slab, table)
        for first, channels in blocks(part * job.part, minimum((part + 1) * job.part, job.out_channels), job.chunk):
            channel = group * job.out_channels + first
            weight, bias = job.weight + channel * job.weight_stride, (job.bias + channel).only_if(job.bias.present)
            for slot in loop(box.count.depth):
                position, line = box.first.depth + slot, slab + slot * job.slab.plane
                for d in loop(minimum(depth.size - position * depth.count, depth.count)):
                    plane = (position * depth.count + d) * height.size * width.size
                    out = Block(job.out + plane, depth.size * height.size * width.size).at(channel)
                    for h in loop(height.count):
                        for w in loop(0, width.count, together):
                            for odd in loop(together):
                                terms, length = (
                                    _terms(job, (d, h, w + odd), position),
                                    box.count.height * job.tiling.row,
                                )
                                _sum_phase(job, *terms, weight, channels, line, length, sums.at(odd * job.chunk))
                            _write_plane(job, box, (h, w), channels, sums, bias, out)
