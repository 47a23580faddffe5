"""Packing a filter into panels of output channels, and transforming and gauging those for Winograd's method."""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block, Panels, View, pack, panel_width
from fastnorm._ops.common.rows import fill
from fastnorm._ops.conv.channels.pixels import Strides, each_tap
from fastnorm._ops.conv.channels.squares import each_form, transform_square
from fastnorm._ops.conv.error_bound import Gauge, Kernels
from fastnorm._ops.conv.minimal_filters import F4
from fastnorm._ops.conv.taps import Taps
from fastnorm._simd.control import blocks, cases, loop, when
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.memory import Pointer, Span, advance
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import F64, Int, Value, Var, ceil_div, minimum, select


class Packing(NamedTuple):
    weight: Pointer
    group_stride: Int
    strides: Strides  # with the output channels in place of the samples
    axes: tuple[Taps, ...]
    out_channels: Int  # like the next, of one group
    in_channels: Int
    block: Int  # input channels of a unit
    run: Int  # input channels whose k are contiguous in the weight; 0 if not even those of one are
    step: Int  # from one such k to the next: 1 or -1
    out: Pointer  # (group, panel, k, output channel)


def pack_panels(job: Packing, start: Value, stop: Value) -> None:
    """A unit is a few input channels of one panel."""
    width = panel_width(job.out.element)
    taps = job.axes[0].number * job.axes[1].number * job.axes[2].number
    for unit in loop(start, stop):
        index, block = divmod(unit, ceil_div(job.in_channels, job.block))
        group, panel = divmod(index, ceil_div(job.out_channels, width))
        first = block * job.block
        channels, columns = (
            minimum(job.in_channels - first, job.block),
            minimum(job.out_channels - panel * width, width),
        )
        source = job.weight + (group * job.group_stride + job.strides.offset((panel * width, 0, 0, 0)))
        source, out = source + first * job.strides.channels, job.out + index * job.in_channels * taps * width
        with when(columns < width):
            for _, k, k_stride in each_tap(job.axes, job.in_channels):
                for channel in loop(first, first + channels):
                    fill(out + (k + channel * k_stride) * width, width)
        for in_runs in cases(job.run != 0):
            if in_runs:
                for channel, count in blocks(0, channels, job.run):
                    lowest = select(job.step < 0, count * taps - 1, 0)  # the k that lies first in memory
                    weights = View(source + (channel * job.strides.channels - lowest), 1, job.strides.samples)
                    rows = Panels(out + ((first + channel) * taps + lowest) * width, job.step * width, 0)
                    pack(count * taps, columns, weights, rows)
                continue
            for tap, k, k_stride in each_tap(job.axes, job.in_channels):
                weights = View(source + job.strides.offset((0, *tap)), job.strides.channels, job.strides.samples)
                pack(channels, columns, weights, Panels(out + (k + first * k_stride) * width, k_stride * width, 0))


class Transforming(NamedTuple):
    panels: Pointer
    form: Int
    group_panels: Int
    terms: Int  # of a component
    block: Int  # terms of a unit
    out: Pointer  # (group, component, panel, term, output channel)

    def scratch(self) -> list[Buffer]:
        return [Buffer(FLOAT64, F4.points * F4.taps_used * self.out.element.lanes)]


def transform_panels(job: Transforming, start: Value, stop: Value, spill: Pointer) -> None:
    """A unit is a few terms of one panel."""
    width, lanes = panel_width(job.out.element), job.out.element.lanes
    component = job.group_panels * job.terms * width
    for high, wide in each_form(job.form):
        taps = high.taps_used * wide.taps_used
        for unit in loop(start, stop):
            index, block = divmod(unit, ceil_div(job.terms, job.block))
            group, panel = divmod(index, job.group_panels)
            out = job.out + (group * high.points * wide.points * component + panel * job.terms * width)
            for at in loop(block * job.block * width, minimum((block + 1) * job.block, job.terms) * width, lanes):
                source = job.panels + ((index * job.terms + at // width) * taps * width + at % width)

                def column(j: int) -> list[Value]:
                    return [
                        source[Span((i * wide.taps_used + j) * width, lanes)].to(F64) for i in range(high.taps_used)
                    ]

                address = Var((out + at).address)
                for row in transform_square((high.taps, wide.taps), wide.taps_used, column, spill):
                    for value in row:
                        advance(address, out.element, component)[Span(0, lanes)] = value


class Gauging(NamedTuple):
    panels: Pointer
    in_channels: Int
    taps: Int
    depth: Int  # of a component's product
    out: Block  # a `Gauge` for each column of each panel


def gauge_panels(job: Gauging, start: Value, stop: Value) -> None:
    """A unit is a panel."""
    width = panel_width(job.panels.element)
    apart = job.taps * width

    def spans(spared: int) -> Iterator[Span]:
        return (Span(channel * apart, width) for channel in loop(job.in_channels - spared))

    for panel in loop(start, stop):
        weights = Block(job.panels + panel * job.in_channels * apart, width)
        kernels = Kernels(weights, job.taps, job.in_channels, apart, spans, width, share_a_filter=False)
        Gauge.of(kernels, job.depth).store(job.out, Span(panel * width, width))
