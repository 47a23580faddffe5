"""out[channel, position] = bias[channel] + sum over k of weight[channel, k] * patches[k, position].

A transposed convolution splits its output by phase, the index modulo the stride. Each phase is a dense convolution
over its own taps, so nothing is scattered and no gap is multiplied. An ordinary convolution has one phase.

k runs through the phases, and within each through (depth tap, channel, width tap, height tap). The taps that miss
the input in depth are then the two ends of a phase's range, and are left out.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.common.rows import Walk, fill
from fastnorm._ops.conv.boxes import Box, Boxes
from fastnorm._ops.conv.positions.output import Volumes, write_sheet
from fastnorm._ops.conv.positions.slab import Slab, fill_slab
from fastnorm._ops.conv.taps import Terms
from fastnorm._ops.gemm import tile
from fastnorm._ops.gemm.tile import Left, Right
from fastnorm._runtime import tuning
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.control import blocks, even_blocks, loop, when
from fastnorm._simd.element import INDEX
from fastnorm._simd.memory import Pointer, padded
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import from_lanes
from fastnorm._simd.value import Int, Value, ceil_div, minimum, select, unravel


class Reorder(NamedTuple):
    """The weight, and where its copy goes: a row for each output channel, in the order of k and the working type."""

    weight: Pointer
    out_channels: Walk
    in_channels: Int
    in_stride: Int
    taps: Int
    table: Pointer  # as `list_terms` writes it
    out: Block


def reorder_weight(job: Reorder, start: Value, stop: Value) -> None:
    """A unit is an output channel, read in its own order: a transposed weight has few of its taps in a cache line."""
    together = tuning.Conv.REORDERED_TOGETHER
    for out_channel in loop(start, stop):
        weights, row = job.weight + job.out_channels.offset(out_channel), job.out.at(out_channel).data
        for first in loop(0, job.in_channels, together):
            channels = [minimum(first + turn, job.in_channels - 1) for turn in range(together)]
            for at in loop(first * job.taps, (first + together) * job.taps, CACHE_LINE // row.element.size):
                row.prefetch(job.out.row_stride + at, write=True)  # other cores have read it since
            for tap in loop(job.taps):
                offset, k, k_stride = (job.table[3 * tap + field] for field in range(3))
                weights.prefetch((first + 2 * together + tap % together) * job.in_stride + offset)
                stored = from_lanes([weights.stored(channel * job.in_stride + offset) for channel in channels])
                values = weights.element.decode(stored)  # together, since each conversion would wait for the last
                for lane, channel in enumerate(channels):
                    row[k + channel * k_stride] = values.lane(lane)


class Convolution(NamedTuple):
    """What every way to convolve needs. A unit is (group, box, block of the output channels)."""

    slab: Slab
    boxes: Boxes
    out: Volumes
    weight: Block
    groups: Int
    in_channels: Int  # like those below, of one group
    out_channels: Int
    channel_block: Int
    chunk: Int  # output channels whose sums are in scratch at once

    @property
    def sheet(self) -> Int:
        return padded(self.boxes.length(self.boxes.block), self.weight.data.element)

    def buffers(self, phases: int) -> list[Buffer]:
        """The slab, its table, and sheets of sums for this many phases."""
        wide, table = self.weight.data.element, Buffer(INDEX, self.slab.table_size(self.boxes.block))
        return [Buffer(wide, self.in_channels * self.slab.pitch), table, Buffer(wide, phases * self.chunk * self.sheet)]

    def chunks(self, start: Int, stop: Int, slab: Pointer, table: Pointer) -> Iterator[tuple[Box, Value, Value]]:
        """Fill the slab of each unit, and give its box with each (first output channel, count)."""
        for unit in loop(start, stop):
            group, index, block = unravel(unit, self.boxes.total, ceil_div(self.out_channels, self.channel_block))
            box = self.boxes.box(index)
            fill_slab(self.slab, self.boxes, box, group * self.in_channels, self.in_channels, slab, table)
            end = minimum((block + 1) * self.channel_block, self.out_channels)
            for first, count in blocks(block * self.channel_block, end, self.chunk):
                yield box, group * self.out_channels + first, count


def sum_terms(
    weight: Block, patches: Pointer, offsets: Pointer, terms: Int, rows: Int, length: Int, sums: Block
) -> None:
    """sums = weight @ patches."""
    with when(terms == 0):
        fill(sums.data, rows * sums.row_stride)
    width = panel_width(patches.element)
    for k, count in even_blocks(terms, tuning.Conv.DEPTH):
        right, addend = (
            Right(patches, 0, width, offsets=offsets + k, padded=True),
            Block(sums.data.only_if(k != 0), sums[1]),
        )
        tile.multiply(rows, length, count, Left(*weight.at(0, k), 1), right, sums, addend)


class Gather(NamedTuple):
    convolution: Convolution
    offsets: Pointer  # in the slab, of each k

    def scratch(self) -> list[Buffer]:
        return self.convolution.buffers(phases=2)


class _Plane(NamedTuple):
    """One depth position of a box, for a chunk of output channels."""

    box: Box
    position: Value
    sheet: Pointer
    channel: Value
    channels: Value


def _sum_phase(job: Gather, plane: _Plane, leaders: Sequence[Value], sums: Block) -> None:
    conv, depth = job.convolution, job.convolution.slab.depth
    terms = Terms.of([depth.taps, conv.slab.height.taps, conv.slab.width.taps], leaders)
    first_plane = plane.position * depth.taps.hop + depth.taps.shift(leaders[0])
    low, high = depth.between(first_plane, depth.taps.advance, terms.depth)
    k, count = terms.first_k(low, conv.in_channels), conv.in_channels * (high - low) * terms.plane
    length = conv.boxes.length(plane.box.size)
    sum_terms(conv.weight.at(plane.channel, k), plane.sheet, job.offsets + k, count, plane.channels, length, sums)


def _convolve_plane(job: Gather, plane: _Plane, sums: Block) -> None:
    conv, out = job.convolution, job.convolution.out
    depth, height, width = conv.slab.depth.taps, conv.slab.height.taps, conv.slab.width.taps
    in_pairs = width.phases == 2
    for d in loop(depth.leaders):
        out_plane = plane.position * depth.phases + depth.phase(d)
        for h in loop(select(out_plane < out.depth.size, height.leaders, 0)):
            for w in loop(select(in_pairs, 1, width.leaders)):
                for leader in loop(w, select(in_pairs, 2, w + 1)):
                    odd = select(in_pairs, width.phase(leader), 0)
                    _sum_phase(job, plane, (d, h, leader), sums.at(odd * plane.channels))
                phase = height.phase(h), select(in_pairs, 0, width.phase(w))
                write_sheet(out, conv.boxes, plane.box, out_plane, phase, plane.channel, plane.channels, sums)


def convolve(job: Gather, start: Value, stop: Value, slab: Pointer, table: Pointer, sums: Pointer) -> None:
    """Phases that have no tap are left as they are."""
    conv = job.convolution
    for box, channel, channels in conv.chunks(start, stop, slab, table):
        for slot in loop(box.size.depth):
            plane = _Plane(box, box.first.depth + slot, slab + slot * conv.slab.plane, channel, channels)
            _convolve_plane(job, plane, Block(sums, conv.sheet))
