"""A cache-sized copy of the input, in which every tap sees a box of positions as contiguous sheets.

Along one axis, a tap reads index `position * hop + shift`. A run is a copy of the input at those indices for one
shift, `extra` slots longer than the box, so that it also serves the shifts a few hops further on. Extra
slots of the width leave a gap after each row, whose sums are wasted; narrow rows have a run for each shift instead.
The layout is

    [channel] [width run] [height run] [depth run] [depth slot] [height slot] [sample] [width slot]

and the last three make a sheet. Padding is zero, but planes that lie wholly in it are skipped and never filled.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._ops.conv.boxes import Box, Boxes, Extent
from fastnorm._ops.conv.taps import Taps
from fastnorm._runtime import tuning
from fastnorm._simd.control import loop, switch, when
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.shuffle import every_other
from fastnorm._simd.value import (
    I32,
    Int,
    Value,
    Var,
    as_value,
    ceil_div,
    clamp,
    constant,
    maximum,
    minimum,
    select,
)

_PADDING = -(1 << 63)  # in place of the offset of a row


class Axis(NamedTuple):
    size: Int  # of the input
    stride: Int
    taps: Taps
    runs: Int
    extra: Int

    def run_shift(self, run: Int) -> Value:
        """Taps of several phases may have one shift, and then have one run."""
        return as_value(self.taps._replace(dilation=maximum(self.taps.dilation, self.taps.phases)).shift(run))

    def place(self, tap: Int) -> tuple[Value, Value]:
        """The run that a tap reads, and the slot where it starts."""
        shift = self.taps.shift(tap)
        run = minimum(tap, shift - self.taps.first_shift) % self.runs
        return run, (shift - self.run_shift(run)) // self.taps.hop

    def inside(self, shift: Int, first: Int, count: Int) -> tuple[Value, Value]:
        """The range of `count` positions from `first` whose indices lie in the input."""
        return self.between(first * self.taps.hop + shift, self.taps.hop, count)

    def between(self, start: Int, spacing: Int, count: Int) -> tuple[Value, Value]:
        """The range of `count` evenly spaced indices that lie in the input."""
        low, high = (minimum(ceil_div(maximum(end - start, 0), spacing), count) for end in (0, self.size))
        return low, high


class Slab(NamedTuple):
    data: Pointer  # the input
    sample_stride: Int
    channel_stride: Int
    depth: Axis
    height: Axis
    width: Axis
    plane: Int  # from one depth slot to the next, with room for two vectors of zeros
    pitch: Int  # from one channel to the next

    def table_size(self, block: Extent) -> Int:
        return (block.height + self.height.extra) * block.samples


def _list_rows(slab: Slab, block: Extent, box: Box, shift: Int, table: Pointer) -> Int:
    """Note where in a plane of the input each row of a sheet starts, and return their number."""
    slots = box.size.height + slab.height.extra
    for slot in loop(slots):
        index = (box.first.height + slot) * slab.height.taps.hop + shift
        for sample in loop(block.samples):
            offset = index * slab.height.stride + (box.first.samples + sample) * slab.sample_stride
            is_real = (index >= 0) & (index < slab.height.size) & (sample < box.size.samples)
            table[slot * block.samples + sample] = select(is_real, offset, _PADDING)
    return slots * block.samples


class _Rows(NamedTuple):
    """What the sheets of one height run and one width run share."""

    table: Pointer
    number: Int
    width: Int
    low: Value  # the width slots that lie in the input
    high: Value
    step: Int  # between them, in the input's elements
    sheet_ahead: Int  # to the same place in the next channel, for prefetching


def _fill_sheet(rows: _Rows, source: Pointer, ahead: Int, sheet: Pointer, step: int) -> None:
    """Right to left, so that a vector that overruns its row is overwritten. A `step` of 0 stands for any."""
    kind, lanes = sheet.element.kind, sheet.element.lanes
    vectors = ceil_div(rows.width, lanes)
    sheet[Span(rows.number * rows.width, 2 * lanes)] = 0.0  # what spare lanes read: stale bits could be slow subnormals
    for index in loop(vectors):
        at = (vectors - 1 - index) * lanes
        low, high = (clamp(end - at, 0, lanes).to(I32) for end in (rows.low, rows.high))
        for row in loop(rows.number):
            offset, target = rows.table[row], sheet + (row * rows.width + at)
            vector = Var(constant(0, kind, lanes))
            if step:
                with when(offset != _PADDING, likely=True):
                    start = source + (offset + at * step)
                    start.prefetch(ahead)
                    loaded = start.between(low * step, (high - 1) * step + 1, step * lanes)
                    vector.set((loaded if step == 1 else every_other(loaded)).to(kind))
            target.prefetch(rows.sheet_ahead)
            target[Span(0, lanes)] = vector
            if not step:
                with when(offset != _PADDING):
                    for lane in loop(low.to(at.kind), high.to(at.kind)):
                        target[lane] = source[offset + (at + lane) * rows.step]


def filled_planes(slab: Slab, block: Extent, box: Box) -> Iterator[tuple[Value, Value]]:
    """Each plane that is no padding, as its offset in the input and in one height run."""
    depth = slab.depth
    for run in loop(depth.runs):
        shift = depth.run_shift(run)
        for slot in loop(*depth.inside(shift, box.first.depth, box.size.depth + depth.extra)):
            index = (box.first.depth + slot) * depth.taps.hop + shift
            yield index * depth.stride, (run * (block.depth + depth.extra) + slot) * slab.plane


@outlined
def fill_slab(
    slab: Slab, boxes: Boxes, box: Box, first_channel: Int, channels: Int, out: Pointer, table: Pointer
) -> None:
    block = boxes.block
    width, run_size = slab.width, slab.depth.runs * (block.depth + slab.depth.extra) * slab.plane
    step = width.taps.hop * width.stride
    next_plane = slab.depth.taps.hop * slab.depth.stride - channels * slab.channel_stride
    for height_run in loop(slab.height.runs):
        count = _list_rows(slab, block, box, slab.height.run_shift(height_run), table)
        # Prefetch whole sheets ahead: in a later channel, or after the last, in the next plane.
        lead = minimum(ceil_div(tuning.Conv.AHEAD // out.element.size, count * boxes.sample_row), channels)
        for in_input, in_run in filled_planes(slab, block, box):
            for width_run in loop(width.runs):
                shift = width.run_shift(width_run)
                inside = width.inside(shift, box.first.width, box.size.width + boxes.gap)
                rows = _Rows(table, count, boxes.sample_row, *inside, step, slab.pitch)
                source = slab.data + (in_input + (box.first.width * width.taps.hop + shift) * width.stride)
                sheets = out + ((width_run * slab.height.runs + height_run) * run_size + in_run)
                for known in switch(select((step == 1) | (step == 2), step, 0), (1, 2, 0)):
                    for channel in loop(channels):
                        plane = source + (first_channel + channel) * slab.channel_stride
                        wraps = select(channel + lead < channels, 0, next_plane)
                        _fill_sheet(
                            rows, plane, lead * slab.channel_stride + wraps, sheets + channel * slab.pitch, known
                        )
