"""Kernels of 3 x 3 in depth and height, by Winograd's F(2, 3) on both: 16 products for 4 outputs instead of 36.

The width stays direct, so every transform adds whole vectors. The differences can turn inf into NaN, so an output that
is not finite is computed again directly. Here k runs through (channel, width tap).
"""

import itertools
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.common.rows import Walk
from fastnorm._ops.conv.minimal_filters import F2
from fastnorm._ops.conv.positions.gather import Convolution, sum_terms
from fastnorm._ops.conv.positions.output import write_sheet
from fastnorm._runtime import tuning
from fastnorm._simd.control import blocks, loop, switch, when
from fastnorm._simd.element import Element
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, padded, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import any_lane
from fastnorm._simd.value import I64, Int, Value, Var, ceil_div, constant, fma, is_finite, minimum, round_up, select

COPIES = 16 + 9  # of the weight's rows: the transformed taps, then the plain ones

# Component i of the input's transform is d[first] + sign * d[second].
_INPUT_TERMS = (0, 2, -1), (1, 2, 1), (2, 1, -1), (1, 3, -1)


class Transform(NamedTuple):
    weight: Pointer
    out_channels: Walk
    channels: Int  # of the output
    in_channels: Int
    width_taps: Int
    strides: tuple[Int, ...]  # of the weight's input channels, and of its three axes
    out: Block  # (copy, output channel) by k


def transform_weight(job: Transform, start: Value, stop: Value) -> None:
    """A unit is an output channel."""
    in_stride, depth_stride, height_stride, width_stride = job.strides
    for channel in loop(start, stop):
        weights = job.weight + job.out_channels.offset(channel)
        copies = Block(job.out.at(channel).data, job.channels * job.out.row_stride)
        for in_channel in loop(job.in_channels):
            for w in loop(job.width_taps):
                taps = weights + (in_channel * in_stride + w * width_stride)
                taps.prefetch(4 * in_stride + w * depth_stride)
                for d, h in itertools.product(range(3), repeat=2):
                    copies.at(16 + 3 * d + h).data[in_channel * job.width_taps + w] = taps[
                        d * depth_stride + h * height_stride
                    ]
        for span in spans(job.in_channels * job.width_taps, job.out.data.element.lanes):
            rows = [F2.taps([copies.at(16 + 3 * d + h).data[span] for h in range(3)]) for d in range(3)]
            for j, column in enumerate(zip(*rows, strict=True)):
                for i, value in enumerate(F2.taps(column)):
                    copies.at(4 * i + j).data[span] = value


def stretch_stride(element: Element) -> int:
    """From one sheet's stretch to the next, with room for the gap's slots."""
    return padded(tuning.Conv.STRETCH + element.lanes, element.wide)


class Winograd(NamedTuple):
    convolution: Convolution
    planes: Pointer  # where in the slab each of a square's 4 planes starts
    rows: Pointer  # and each of its 4 rows
    width_run: Int  # from one to the next
    terms: Int
    slab_offsets: Pointer  # of each k
    offsets: Pointer  # of each k among the transformed stretches

    @property
    def sheets(self) -> Int:
        return self.convolution.in_channels * self.convolution.slab.width.runs

    def scratch(self) -> list[Buffer]:
        """Those of any convolution, then 4 transformed inputs, and their 4 products."""
        conv, wide = self.convolution, self.convolution.weight.data.element
        stretches = 4 * stretch_stride(wide)
        return [*conv.buffers(phases=4), Buffer(wide, self.sheets * stretches), Buffer(wide, conv.chunk * stretches)]

    def weight(self, copy: Int, channel: Int) -> Block:
        conv = self.convolution
        return conv.weight.at(copy * conv.groups * conv.out_channels + channel)


class _Square(NamedTuple):
    """One stretch of positions, each a square of outputs."""

    start: Pointer  # in the slab
    length: Int
    first_plane: Int  # its index in the input

    def has_plane(self, job: Winograd, plane: Value) -> Value:
        index = self.first_plane + plane
        return (index >= 0) & (index < job.convolution.slab.depth.size)


@outlined
def _transform_inputs(job: Winograd, square: _Square, i: Int, out: Block) -> None:
    """The 4 height components of depth component i, for every sheet."""
    conv, kind, lanes = job.convolution, out.data.element.kind, out.data.element.lanes
    first, second, sign = Var(0), Var(0), Var(constant(0, kind))
    for known in switch(i, range(4)):
        for variable, value in zip((first, second, sign), _INPUT_TERMS[known], strict=True):
            variable.set(value)
    has_first, has_second = square.has_plane(job, first), square.has_plane(job, second)
    rows = [job.rows[row] for row in range(4)]
    for present in switch(has_first.to(I64) + 2 * has_second.to(I64), range(4)):
        for sheet in loop(job.sheets):
            channel, run = divmod(sheet, conv.slab.width.runs)
            start = square.start + (channel * conv.slab.pitch + run * job.width_run)
            planes = start + job.planes[first], start + job.planes[second]
            for at in loop(0, square.length + conv.boxes.gap, lanes):
                for plane in planes:
                    for row in rows[:2]:
                        plane.prefetch(at + row + 2 * conv.slab.pitch)
                zero = constant(0, kind, lanes)
                d = [planes[0][Span(at + row, lanes)] if present & 1 else zero for row in rows]
                if present & 2:
                    d = [fma(planes[1][Span(at + row, lanes)], sign, value) for row, value in zip(rows, d, strict=True)]
                for j, component in enumerate(F2.inputs(d)):
                    out.at(j * job.sheets + sheet).data[Span(at, lanes)] = component


@outlined
def _add_outputs(i: Int, channels: Int, length: Int, products: Block, sums: Block) -> None:
    """Add depth component i to the sums, whose rows are (plane, row of the square, channel)."""
    lanes = sums.data.element.lanes
    for known in switch(i, range(4)):
        for channel in loop(channels):
            for at in loop(0, length, lanes):
                span = Span(at, lanes)
                m = [products.at(j * channels + channel).data[span] for j in range(4)]
                for row, value in enumerate(F2.outputs(m)):
                    near, far = (sums.at((2 * plane + row) * channels + channel).data for plane in range(2))
                    if known < 3:
                        near[span] = near[span] + value if known else value
                    if known > 0:
                        far[span] = far[span] - value if known > 1 else value


@outlined
def _repair(job: Winograd, square: _Square, channel: Int, channels: Int, sums: Block) -> None:
    """Compute directly the sums that are not finite."""
    kind, lanes = sums.data.element.kind, sums.data.element.lanes
    for corner in loop(4):
        for index in loop(channels):
            row = sums.at(corner * channels + index).data
            for at, count in blocks(0, square.length, lanes):
                fast = row[Span(at, lanes)]
                with when(any_lane(~is_finite(Span(at, lanes, count).keep(fast)))):
                    total = Var(constant(0, kind, lanes))
                    for tap in loop(9):
                        plane, height = (corner >> 1) + tap // 3, (corner & 1) + tap % 3
                        start = square.start + (job.planes[plane] + job.rows[height] + at)
                        weights = job.weight(16 + tap, channel + index).data
                        for k in loop(select(square.has_plane(job, plane), job.terms, 0)):
                            total.set(fma(weights[k], start[Span(job.slab_offsets[k], lanes)], total))
                    row[Span(at, lanes)] = select(is_finite(fast), fast, total)


def _are_finite(rows: Int, count: Int, sums: Block) -> Value:
    lanes, witness = sums.data.element.lanes, Var(False)
    for at, width in blocks(0, count, lanes):
        total = Var(constant(0, sums.data.element.kind, lanes))
        for row in loop(0, rows, 4):
            a, b, c, d = (sums.at(row + turn).data[Span(at, lanes)] for turn in range(4))
            total += (a + b) + (c + d)
        witness.set(witness | any_lane(~is_finite(Span(at, lanes, width).keep(total))))
    return ~witness


def convolve(
    job: Winograd, start: Value, stop: Value, slab: Pointer, table: Pointer, buffer: Pointer, *stretches: Pointer
) -> None:
    conv = job.convolution
    sums, (inputs, products) = Block(buffer, conv.sheet), (Block(p, stretch_stride(slab.element)) for p in stretches)
    for box, channel, channels in conv.chunks(start, stop, slab, table):
        length = conv.boxes.length(box.size)
        stretch = round_up(ceil_div(length, ceil_div(length, tuning.Conv.STRETCH)), panel_width(slab.element))
        for slot in loop(box.size.depth):
            position = box.first.depth + slot
            whole = _Square(slab + slot * conv.slab.plane, length, 2 * position + conv.slab.depth.taps.first_shift)
            for i in loop(4):
                for at, count in blocks(0, length, minimum(stretch, tuning.Conv.STRETCH)):
                    _transform_inputs(job, whole._replace(start=whole.start + at, length=count), i, inputs)
                    for j in loop(4):
                        weight, patches = job.weight(4 * i + j, channel), inputs.at(j * job.sheets).data
                        sum_terms(weight, patches, job.offsets, job.terms, channels, count, products.at(j * channels))
                    _add_outputs(i, channels, count, products, sums.at(0, at))
            with when(~_are_finite(4 * channels, length, sums), likely=False):
                _repair(job, whole, channel, channels, sums)
            for corner in loop(2 * conv.out.depth.at(position)):
                plane, phase = 2 * position + (corner >> 1), (corner & 1, 0)
                write_sheet(conv.out, conv.boxes, box, plane, phase, channel, channels, sums.at(corner * channels))
