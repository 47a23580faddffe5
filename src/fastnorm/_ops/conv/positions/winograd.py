"""Kernels of 3 x 3 in depth and height, by Winograd's F(2, 3) on both: 16 products for 4 outputs instead of 36.

The width stays direct, so every transform adds whole vectors. An output that `error_bound` discards, or that is not
finite, is computed again directly. Here k runs through (channel, width tap).
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.common.rows import Walk, fill
from fastnorm._ops.conv.boxes import Box
from fastnorm._ops.conv.error_bound import Gauge, Inputs, Kernels, Summands, Tally, any_is_fit, discard_unproven
from fastnorm._ops.conv.minimal_filters import F2
from fastnorm._ops.conv.positions.gather import Convolution, sum_terms
from fastnorm._ops.conv.positions.output import write_sheet
from fastnorm._ops.conv.positions.slab import filled_planes
from fastnorm._runtime import tuning
from fastnorm._simd.control import Merged, blocks, loop, switch, when
from fastnorm._simd.element import Element
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, padded, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import any_lane
from fastnorm._simd.value import (
    I64,
    Int,
    Value,
    Var,
    as_value,
    ceil_div,
    constant,
    fma,
    is_finite,
    maximum,
    minimum,
    pairwise,
    round_up,
    select,
    sqrt,
)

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
    gauges: Block


def transform_weight(job: Transform, start: Value, stop: Value) -> None:
    """A unit is an output channel."""
    in_stride, depth_stride, height_stride, width_stride = job.strides
    terms, lanes = job.in_channels * job.width_taps, job.out.data.element.lanes

    def kernel_spans(spared: int) -> Iterator[Span]:
        return spans(terms - spared * job.width_taps, lanes)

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
        for span in spans(terms, lanes):
            rows = [F2.taps([copies.at(16 + 3 * d + h).data[span] for h in range(3)]) for d in range(3)]
            for j, column in enumerate(zip(*rows, strict=True)):
                for i, value in enumerate(F2.taps(column)):
                    copies.at(4 * i + j).data[span] = value
        kernels = Kernels(copies.at(16), 9, terms, job.width_taps, kernel_spans, lanes, share_a_filter=True)
        Gauge.of(kernels, terms).store(job.gauges, channel)


def stretch_stride(element: Element) -> int:
    """From one sheet's stretch to the next, with room for the gap's slots."""
    return padded(tuning.Conv.STRETCH + element.lanes, element.wide)


class Winograd(NamedTuple):
    convolution: Convolution
    gauges: Block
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
        """Those of any convolution, then the slab's tallies, 4 transformed inputs, and their 4 products."""
        conv, wide = self.convolution, self.convolution.weight.data.element
        stretches, tallies = 4 * stretch_stride(wide), Buffer(wide, 2 * conv.slab.pitch)
        inputs, products = Buffer(wide, self.sheets * stretches), Buffer(wide, conv.chunk * stretches)
        return [*conv.buffers(phases=4), tallies, inputs, products]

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

    def tap(self, job: Winograd, corner: Value, tap: Value) -> tuple[Pointer, Value]:
        """Where a tap of one of the 4 outputs starts, and its terms: none in the padding."""
        plane, row = (corner >> 1) + tap // 3, (corner & 1) + tap % 3
        return self.start + (job.planes[plane] + job.rows[row]), select(self.has_plane(job, plane), job.terms, 0)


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
def _tally_channels(conv: Convolution, box: Box, slab: Pointer, tallies: Block) -> None:
    """Each row of `tallies` is laid out as one channel of the slab."""
    kind, lanes, block = slab.element.kind, 2 * slab.element.lanes, conv.boxes.block
    depth, height, width = conv.slab.depth, conv.slab.height, conv.slab.width
    run_size = depth.runs * (block.depth + depth.extra) * conv.slab.plane
    length = (box.size.height + height.extra) * conv.boxes.row + lanes  # with the zeros that end a sheet
    for run in loop(width.runs * height.runs):
        for _, plane in filled_planes(conv.slab, block, box):
            for at in loop(0, length, lanes):
                span, tally = Span(run * run_size + plane + minimum(at, length - lanes), lanes), Tally(kind, lanes)
                for channel in loop(conv.in_channels):
                    tally.add_input((slab + channel * conv.slab.pitch)[span])
                tallies.data[span], tallies.at(1).data[span] = tally.total, tally.squares


def _measure_windows(job: Winograd, square: _Square, tallies: Block) -> list[Inputs]:
    """For the 4 outputs of a vector of squares."""
    element, width_taps = tallies.data.element, job.convolution.slab.width.taps.number
    pixels = [[Tally(element.kind, element.lanes) for _ in range(4)] for _ in range(4)]
    for plane, rows in enumerate(pixels):
        for k in loop(select(square.has_plane(job, as_value(plane)), width_taps, 0)):
            for row, pixel in enumerate(rows):
                pixel.add_stored(tallies, job.planes[plane] + job.rows[row] + job.slab_offsets[k])
    totals = [pixel.total.get() for rows in pixels for pixel in rows]
    squares = [pixel.most_squares for rows in pixels for pixel in rows]
    peak = sqrt(pairwise(squares, maximum))

    def window(field: list[Value], d: int, h: int) -> Value:
        return pairwise([pairwise(field[4 * plane + h :][:3]) for plane in range(d, d + 3)])

    return [
        Inputs(window(totals, d, h), sqrt(window(squares, d, h)), peak * (F2.gains[d] * F2.gains[h]))
        for d, h in itertools.product(range(2), repeat=2)
    ]


def _summands(job: Winograd, square: _Square, corner: Value, channel: Value) -> Summands:
    """A step is a tap in depth and height, from the middle one on."""
    zero = constant(0, square.start.element.kind, square.start.element.lanes)

    def magnitudes(step: Value) -> Value:
        tap, total = (step + 4) % 9, Var(zero)
        (start, terms), weights = square.tap(job, corner, tap), job.weight(16 + tap, channel).data
        for k in loop(terms):
            total += abs(start[Span(job.slab_offsets[k], zero.lanes)] * weights[k])
        return total.get()

    return Summands(zero, 9, magnitudes)


class _Sums(NamedTuple):
    """Those of one plane of squares, for a chunk of output channels."""

    rows: Block  # (plane, row of the square, channel)
    channel: Int
    channels: Int
    corners: Int  # 2 if the second plane lies past the output

    def at(self, corner: Int, column: Int = 0) -> Block:
        return self.rows.at(corner * self.channels, column)


@outlined
def _discard_unproven(job: Winograd, square: _Square, tallies: Block, sums: _Sums) -> None:
    lanes, gauges = tallies.data.element.lanes, job.gauges.at(0, sums.channel)
    worst = Gauge.worst(gauges, sums.channels)
    for at, count in blocks(0, square.length, lanes):
        live, here = Span(at, lanes, count).mask, square._replace(start=square.start + at)
        windows = _measure_windows(job, here, tallies.at(0, at))
        is_safe = pairwise([window.margin(worst) >= 0 for window in windows], Value.__and__)
        with when(any_lane(live & ~is_safe)):
            for corner in loop(sums.corners):
                window = Merged()
                for known in switch(corner, range(4)):
                    window.set(*windows[known])
                for index in loop(sums.channels):
                    row, terms = sums.at(corner, at).at(index).data, _summands(job, here, corner, sums.channel + index)
                    discard_unproven(row, live, Gauge.load(gauges, index), Inputs(*window.get()), terms, Var(False))


@outlined
def _repair(job: Winograd, square: _Square, sums: _Sums, products: Block) -> None:
    """Compute directly the sums that are not finite, in each stretch that has any."""
    lanes, direct = products.data.element.lanes, products.at(sums.channels)
    for corner in loop(sums.corners):
        for first, count in blocks(0, square.length, tuning.Conv.STRETCH):
            fast = sums.at(corner, first)

            def vectors() -> Iterator[tuple[Value, Span]]:
                return ((index, Span(at, lanes)) for index in loop(sums.channels) for at in loop(0, count, lanes))

            with when(~_are_finite(sums.channels, count, fast, 1)):
                fill(direct.data, sums.channels * direct.row_stride)
                for tap in loop(9):
                    (start, terms), weight = square.tap(job, corner, tap), job.weight(16 + tap, sums.channel)
                    sum_terms(weight, start + first, job.slab_offsets, terms, sums.channels, count, products)
                    for index, span in vectors():
                        direct.at(index).data[span] += products.at(index).data[span]
                for index, span in vectors():
                    row = fast.at(index).data
                    row[span] = select(is_finite(row[span]), row[span], direct.at(index).data[span])


def _are_finite(rows: Int, count: Int, sums: Block, together: int) -> Value:
    lanes, witness = sums.data.element.lanes, Var(False)
    for at, width in blocks(0, count, lanes):
        total = Var(constant(0, sums.data.element.kind, lanes))
        for row in loop(0, rows, together):
            total += pairwise([sums.at(row + turn).data[Span(at, lanes)] for turn in range(together)])
        witness.set(witness | any_lane(~is_finite(Span(at, lanes, width).keep(total))))
    return ~witness


def _sum_squares(job: Winograd, whole: _Square, sums: _Sums, inputs: Block, products: Block) -> None:
    length, channels = whole.length, sums.channels
    stretch = round_up(ceil_div(length, ceil_div(length, tuning.Conv.STRETCH)), panel_width(inputs.data.element))
    for i in loop(4):
        for at, count in blocks(0, length, minimum(stretch, tuning.Conv.STRETCH)):
            _transform_inputs(job, whole._replace(start=whole.start + at, length=count), i, inputs)
            for j in loop(4):
                weight, patches = job.weight(4 * i + j, sums.channel), inputs.at(j * job.sheets).data
                sum_terms(weight, patches, job.offsets, job.terms, channels, count, products.at(j * channels))
            _add_outputs(i, channels, count, products, sums.at(0, at))


def convolve(
    job: Winograd, start: Value, stop: Value, slab: Pointer, table: Pointer, buffer: Pointer, *buffers: Pointer
) -> None:
    conv = job.convolution
    tallies = Block(buffers[0], conv.slab.pitch)
    inputs, products = (Block(stretches, stretch_stride(slab.element)) for stretches in buffers[1:])
    for box, channel, channels in conv.chunks(start, stop, slab, table):
        with when(channel % conv.out_channels % conv.channel_block == 0):  # the unit's first chunk
            _tally_channels(conv, box, slab, tallies)
        length = conv.boxes.length(box.size)
        for slot in loop(box.size.depth):
            position, plane = box.first.depth + slot, slot * conv.slab.plane
            whole = _Square(slab + plane, length, 2 * position + conv.slab.depth.taps.first_shift)
            sums = _Sums(Block(buffer, conv.sheet), channel, channels, 2 * conv.out.depth.at(position))
            with when(any_is_fit(job.gauges.at(0, channel), channels), likely=True):
                _sum_squares(job, whole, sums, inputs, products)
            _discard_unproven(job, whole, tallies.at(0, plane), sums)
            with when(~_are_finite(4 * channels, length, sums.rows, 4), likely=False):
                _repair(job, whole, sums, products)
            for corner in loop(sums.corners):
                out_plane, phase = 2 * position + (corner >> 1), (corner & 1, 0)
                write_sheet(conv.out, conv.boxes, box, out_plane, phase, channel, channels, sums.at(corner))
