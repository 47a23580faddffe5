"""out[position, channel] = bias[channel] + sum over k of patches[position, k] * filter[k, channel].

A unit is (group, box, block of output channels). A transposed convolution sums each phase over its own taps. A
depthwise one counts as a single group whose every column reads its own channel of the input.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.common.epilogue import Closing
from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.common.rows import fill
from fastnorm._ops.conv.boxes import Box, Boxes, Extent, each_place
from fastnorm._ops.conv.channels import sliding
from fastnorm._ops.conv.channels.expansion import Expansion, expanded
from fastnorm._ops.conv.channels.pixels import Pixels, Reading, Strides, list_rows, pixels_of, row_table
from fastnorm._ops.conv.channels.products import Matrix, Patches, Product, multiply_patches, stage_bias
from fastnorm._ops.conv.channels.results import Outputs, Results, ending_at, turned_buffer, write_outputs
from fastnorm._ops.conv.channels.squares import spill_buffer, transform_inputs, transform_outputs
from fastnorm._ops.conv.channels.windows import Grid, fill_and_tally, measure_windows, pixel_grid, places_without_margin
from fastnorm._ops.conv.error_bound import Gauge, Inputs, Summands, any_is_fit, discard_unproven
from fastnorm._ops.conv.taps import Taps, Terms
from fastnorm._ops.gemm import tile
from fastnorm._simd.control import blocks, cases, loop, when
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, padded, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import any_lane
from fastnorm._simd.value import (
    Bool,
    Int,
    Value,
    Var,
    ceil_div,
    constant,
    is_finite,
    minimum,
    pairwise,
    round_up,
    select,
    unravel,
)


class Winograd(NamedTuple):
    form: Int  # 0 for the direct method, which reads nothing else here
    square: tuple[Int, Int]  # its height and width
    components: Int
    axes: tuple[Taps, ...]  # what is left of the taps
    pitches: Strides  # of one component of the transformed inputs
    component: Int  # from one to the next
    offsets: Pointer
    terms: Int
    filter: Pointer
    gauges: Block


class Convolution(NamedTuple):
    x: Pixels
    boxes: Boxes  # whose blocks are whole squares
    offsets: Pointer
    filter: Matrix
    bias: Pointer  # null if absent
    results: Results
    groups: Int
    in_channels: Int  # like those below, of one group
    out_channels: Int
    channel_block: Int
    chunk: Int  # output channels whose sums are in scratch at once
    cold_boxes: Int  # the first ones, for which the filter comes from memory and so repays prefetching
    winograd: Winograd
    is_depthwise: bool
    expansion: Expansion | None  # which makes `x`

    @property
    def axes(self) -> list[Taps]:
        return [axis.taps for axis in self.x.axes]

    @property
    def row_stride(self) -> Int:
        return padded(self.chunk, self.filter.data.element)

    @property
    def squares(self) -> Int:
        return self.boxes.block.volume // (self.winograd.square[0] * self.winograd.square[1])

    @property
    def product_stride(self) -> Int:
        return padded(self.squares * self.row_stride, self.filter.data.element)

    def scratch(self) -> list[Buffer]:
        """The fields of `_Scratch`, and then an expansion's."""
        wide, rows, winograd = self.filter.data.element, self.boxes.block.volume, self.winograd
        outputs = round_up(rows, tile.ROWS) * self.axes[2].phases
        return [
            self.x.buffer(),
            row_table(rows),
            Buffer(wide, self.chunk),
            Buffer(wide, outputs * self.row_stride),
            turned_buffer(self.results, outputs, self.chunk),
            Buffer(wide, winograd.components * winograd.component, winograd.form != 0),
            Buffer(wide, winograd.components * self.product_stride, winograd.form != 0),
            spill_buffer(wide),
            Buffer(wide, 2 * pixel_grid(self.x, self.boxes.block).length, winograd.form != 0),
            Buffer(wide, len(Inputs._fields) * Grid(self.boxes.block, wide).length, winograd.form != 0),
            row_table(rows),
            row_table(rows),
            Buffer(wide, self.chunk, self.is_depthwise),
            sliding.piece_table(self.is_depthwise),
            *(self.expansion.scratch() if self.expansion else ()),
        ]


class _Scratch(NamedTuple):
    slab: Pointer
    rows: Pointer
    bias: Pointer
    sums: Pointer
    turned: Pointer
    inputs: Pointer  # like the next six, for Winograd's method
    products: Pointer
    spill: Pointer
    tallies: Pointer
    windows: Pointer
    square_rows: Pointer
    lost_rows: Pointer
    zeros: Pointer  # like the next, for a depthwise convolution
    pieces: Pointer


class _Chunk(NamedTuple):
    """Some output channels of one box."""

    box: Box
    room: Extent  # its size in whole squares' positions
    pixels: Pointer
    group: Value
    first: Value
    channels: Value
    is_cold: Value


def _column(job: Convolution, chunk: _Chunk) -> Value:
    """Its first one in the filter's panels."""
    return chunk.group * round_up(job.out_channels, panel_width(job.filter.data.element)) + chunk.first


def _outputs(job: Convolution, chunk: _Chunk, phases: Sequence[Int]) -> Outputs:
    """Those of one phase in depth and height, and of all in width."""
    box, spacing = chunk.box, [taps.phases for taps in job.axes]
    firsts = [at * count + phase for at, count, phase in zip(box.first[1:], spacing, (*phases, 0), strict=True)]
    d, h, w = (size - first for size, first in zip(job.results.sizes, firsts, strict=True))
    size = Extent(
        box.size.samples,
        minimum(ceil_div(d, spacing[0]), box.size.depth),
        minimum(ceil_div(h, spacing[1]), box.size.height),
        minimum(w, box.size.width * spacing[2]),
    )
    room = chunk.room._replace(width=chunk.room.width * spacing[2])
    return Outputs(Extent(box.first.samples, *firsts), size, room, (spacing[0], spacing[1]))


def _sliding_axis(axis: Reading, leader: Value, first: Int, positions: Int, in_place: Bool) -> sliding.Axis:
    taps, start = axis.taps, axis.start(first)
    extent = axis.extent(positions)
    low, high = select(in_place, -start, 0), select(in_place, minimum(axis.size - start, extent), extent)
    return sliding.Axis(
        taps.led_by(leader)[1], taps.shift(leader) - taps.first_shift, taps.advance, taps.hop, low, high
    )


def _sum_directly(
    job: Convolution, chunk: _Chunk, leaders: Sequence[Value], outputs: Outputs, scratch: _Scratch
) -> None:
    """One phase, in runs of evenly spaced outputs. If the sums stay in scratch, a product takes all as one run."""
    terms, width, results = Terms.of(job.axes, leaders), panel_width(scratch.sums.element), job.results
    k, depth = job.in_channels * terms.earlier, job.in_channels * terms.depth * terms.plane
    weights, bias = job.filter.at(k, _column(job, chunk)), Block(scratch.bias, 0)
    phase, phases = job.axes[2].phase(leaders[2]), job.axes[2].phases
    all_sums = Block(scratch.sums + phase * job.row_stride, phases * job.row_stride)
    channel = chunk.group * job.out_channels + chunk.first

    def runs(outputs: Outputs, joined: Int) -> Iterator[tuple[Sequence[Value], Int, Block, tuple[Block, Closing]]]:
        for place, (*at, w) in outputs.runs(joined):
            sums, length = (
                all_sums.at(chunk.room.row_start(*place)),
                ceil_div(joined * outputs.size.width - phase, phases),
            )
            yield place, length, sums, ending_at(results, (*at, w + phase), channel, phases, sums)

    if job.is_depthwise:
        each = zip(job.x.axes, leaders, chunk.box.first[1:], chunk.room[1:], strict=True)
        axes = tuple(_sliding_axis(*axis, job.x.size == 0) for axis in each)
        source = sliding.Source(chunk.pixels, job.x.pitches, axes, scratch.zeros, weights, chunk.channels)
        for place, length, sums, ending in runs(outputs, 1):
            sliding.sum_row(source, place, length, bias, sums, *ending, scratch.pieces)
        return
    is_last, is_whole = (k + depth) * width == job.filter.panel_stride, results.from_registers == 0
    then = select(is_last, job.chunk // width * job.filter.panel_stride - k * width, depth * width)
    size = Extent(
        *(select(is_whole, one, own) for one, own in zip((1, 1, 1, outputs.room.volume), outputs.size, strict=True))
    )
    for place, length, sums, ending in runs(
        outputs._replace(size=size), select(results.joins_rows != 0, size.height, 1)
    ):
        patches = Patches(chunk.pixels, scratch.rows + chunk.room.row_start(*place), job.offsets + k)
        multiply_patches(
            Product(length, chunk.channels, depth), patches, weights, sums, bias, select(chunk.is_cold, then, 0), ending
        )


def _squares_in(job: Convolution, room: Extent) -> Extent:
    return room._replace(height=room.height // job.winograd.square[0], width=room.width // job.winograd.square[1])


def _list_rows(job: Convolution, room: Extent, listed: Sequence[Var], scratch: _Scratch) -> None:
    with when(pairwise([old != new for old, new in zip(listed, room, strict=True)], operator.or_)):
        list_rows(room, job.x.pitches, job.axes, scratch.rows)
        with when(job.winograd.form != 0):
            list_rows(_squares_in(job, room), job.winograd.pitches, job.winograd.axes, scratch.square_rows)
    for old, new in zip(listed, room, strict=True):
        old.set(new)


def _transform_slab(job: Convolution, room: Extent, scratch: _Scratch) -> None:
    (depth, height, _), winograd, squares = job.x.axes, job.winograd, _squares_in(job, room)
    rows = select(winograd.square[0] == 1, height.extent(room.height), squares.height)
    size, out = squares._replace(depth=depth.extent(room.depth), height=rows), Block(scratch.inputs, winograd.component)
    measure_windows(winograd.form, job.x, room, scratch.tallies, scratch.windows)
    transform_inputs(
        winograd.form, size, job.in_channels, scratch.slab, job.x.pitches, out, winograd.pitches, scratch.spill
    )


def _sum_by_winograd(job: Convolution, chunk: _Chunk, scratch: _Scratch) -> None:
    winograd, squares, wide = job.winograd, _squares_in(job, chunk.room), scratch.sums.element
    width, products = panel_width(wide), Block(scratch.products, job.row_stride)
    sizes = Product(squares.volume, chunk.channels, winograd.terms)
    matrices, columns = Matrix(winograd.filter, winograd.terms * width), round_up(job.out_channels, width)
    for index in loop(winograd.components):
        weights = matrices.at(0, (chunk.group * winograd.components + index) * columns + chunk.first)
        then = select(index + 1 < winograd.components, columns, job.chunk - index * columns) * winograd.terms
        patches = Patches(scratch.inputs + index * winograd.component, scratch.square_rows, winograd.offsets)
        out, nothing = products.at(0, index * job.product_stride), Block(Pointer.null(wide), 0)
        multiply_patches(sizes, patches, weights, out, nothing, select(chunk.is_cold, then, 0))
    sums = Block(scratch.sums, job.row_stride)
    transform_outputs(
        winograd.form, squares, chunk.channels, products, job.product_stride, scratch.bias, sums, scratch.spill
    )
    _discard_unproven(job, chunk, scratch)
    with when(any_lane(scratch.spill[Span(0, wide.lanes)] != 0), likely=False):
        _repair(job, chunk, scratch)


def _column_weights(job: Convolution, column: Value) -> Matrix:
    """From a column that need not start a panel, and so for no more than a vector of them."""
    panel = job.filter.at(0, column)
    return panel._replace(data=panel.data + column % panel_width(panel.data.element))


def _summands(job: Convolution, pixel: Pointer, column: Value, bias: Value) -> Summands:
    """A step is an input channel."""
    (depth, height, _), width = job.axes, panel_width(pixel.element)
    taps = 3 * depth.number * height.number

    def magnitudes(channel: Value) -> Value:
        weights, total = _column_weights(job, column).data, Var(constant(0, bias.kind, bias.lanes))
        for k in loop(channel * taps, (channel + 1) * taps, 3):
            terms = (weights[Span((k + i) * width, bias.lanes)] * pixel[job.offsets[k + i]] for i in range(3))
            total += pairwise([abs(term) for term in terms])
        return total.get()

    return Summands(bias, job.in_channels, magnitudes)


@outlined
def _discard_unproven(job: Convolution, chunk: _Chunk, scratch: _Scratch) -> None:
    """If any sum is discarded, `spill` starts with NaN."""
    wide, room, column = scratch.sums.element, chunk.room, _column(job, chunk)
    grid, gauges, any_lost = Grid(room, wide), job.winograd.gauges.at(0, column), Var(False)
    worst = Gauge.worst(gauges, chunk.channels)
    for n, d, h, _ in each_place(chunk.box.size._replace(width=1)):
        windows = Block(scratch.windows + grid.offset(n, d, h), grid.length)
        first_row = room.row_start(n, d, h)
        for w in places_without_margin(windows, chunk.box.size.width, worst):
            window, row = Inputs.load(windows, w), first_row + w
            pixel, sums = chunk.pixels + scratch.rows[row], scratch.sums + row * job.row_stride
            for span in spans(chunk.channels, wide.lanes):
                whole = Span(span.at, wide.lanes)
                terms = _summands(job, pixel, column + span.at, scratch.bias[whole])
                discard_unproven(sums + span.at, span.mask, Gauge.load(gauges, whole), window, terms, any_lost)
    with when(any_lost):
        scratch.spill[0] = math.nan


@outlined
def _repair(job: Convolution, chunk: _Chunk, scratch: _Scratch) -> None:
    """Compute directly the sums that are not finite: those discarded, and those to which the transforms spread inf."""
    lanes, depth = scratch.sums.element.lanes, job.filter.panel_stride // panel_width(scratch.sums.element)
    patches, direct = Patches(chunk.pixels, scratch.lost_rows, job.offsets), Block(scratch.products, lanes)
    for at in loop(0, chunk.channels, lanes):

        def lost() -> Iterator[tuple[Value, Value, Pointer]]:
            index = Var(0)
            for row in loop(chunk.room.volume):
                sums = scratch.sums + (row * job.row_stride + at)
                with when(any_lane(~is_finite(sums[Span(0, lanes)]))):
                    yield index.get(), row, sums
                    index += 1

        count = Var(0)
        for index, row, _ in lost():
            scratch.lost_rows[index] = scratch.rows[row]
            count += 1
        weights, bias = _column_weights(job, _column(job, chunk) + at), Block(scratch.bias + at, 0)
        multiply_patches(Product(count.get(), lanes, depth), patches, weights, direct, bias, 0)
        for index, _, sums in lost():
            fast = sums[Span(0, lanes)]
            sums[Span(0, lanes)] = select(is_finite(fast), fast, direct.at(index).data[Span(0, lanes)])


def _is_direct(job: Convolution, chunk: _Chunk) -> Bool:
    if job.is_depthwise:
        return True
    channels = select(job.winograd.form == 0, 0, chunk.channels)
    return ~any_is_fit(job.winograd.gauges.at(0, _column(job, chunk)), channels)


def _convolve_chunk(job: Convolution, chunk: _Chunk, scratch: _Scratch) -> None:
    depth, height, width = job.axes
    stage_bias(job.bias, chunk.group * job.out_channels + chunk.first, chunk.channels, scratch.bias)
    for d in loop(depth.leaders):
        for h in loop(height.leaders):
            outputs = _outputs(job, chunk, (depth.phase(d), height.phase(h)))
            for is_direct in cases(_is_direct(job, chunk)):
                if not is_direct:
                    _sum_by_winograd(job, chunk, scratch)
                    continue
                for w in loop(width.leaders):
                    _sum_directly(job, chunk, (d, h, w), outputs, scratch)
            with when(job.results.from_registers == 0):
                channel, sums = chunk.group * job.out_channels + chunk.first, Block(scratch.sums, job.row_stride)
                write_outputs(job.results, outputs, channel, chunk.channels, sums, scratch.turned)


def convolve_pixels(whole: Convolution, start: Value, stop: Value, *buffers: Pointer) -> None:
    job, own_buffers = whole, len(_Scratch._fields)
    scratch, square = _Scratch(*buffers[:own_buffers]), job.winograd.square
    listed = [Var(0) for _ in Extent._fields]  # the room whose rows the tables hold
    if job.is_depthwise:
        fill(scratch.zeros, job.chunk)
    for unit in loop(start, stop):
        group, index, block = unravel(unit, job.boxes.total, ceil_div(job.out_channels, job.channel_block))
        box, begin = job.boxes.box(index), block * job.channel_block
        end = minimum(begin + job.channel_block, job.out_channels)
        room = box.size._replace(height=round_up(box.size.height, square[0]), width=round_up(box.size.width, square[1]))
        inputs = (begin, end - begin) if job.is_depthwise else (group * job.in_channels, job.in_channels)
        if whole.expansion:
            job = whole._replace(x=expanded(whole.expansion, whole.x, box, *inputs, *buffers[own_buffers:]))
        address = Var(scratch.slab.address)
        for is_direct in cases(job.is_depthwise or job.winograd.form == 0):
            if is_direct:
                address.set(pixels_of(job.x, Box(box.first, room), *inputs, scratch.slab).address)
                continue
            fill_and_tally(job.x, Box(box.first, room), *inputs, scratch.slab, scratch.tallies)
            _transform_slab(job, room, scratch)
        pixels = Pointer.at_address(address, scratch.slab.element)
        if not job.is_depthwise:
            _list_rows(job, room, listed, scratch)
        for first, channels in blocks(begin, end, job.chunk):
            own = pixels + (first - begin) if job.is_depthwise else pixels
            _convolve_chunk(job, _Chunk(box, room, own, group, first, channels, index < job.cold_boxes), scratch)
