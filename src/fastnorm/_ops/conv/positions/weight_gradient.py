"""dweight[channel, k] = sum over positions of small[channel, position] * patches[k, position].

The patches come from the large side: x for an ordinary convolution, dy for a transposed one. The small side is the
other of the two. k runs through (depth tap, large channel, width tap, height tap).
"""

from typing import NamedTuple

from fastnorm._ops.common.matrices import Block
from fastnorm._ops.common.rows import fill
from fastnorm._ops.conv.boxes import Boxes
from fastnorm._ops.conv.positions.slab import Slab, fill_slab
from fastnorm._ops.gemm.dot_tile import DOT_COLUMNS, Segments, dot_tiles
from fastnorm._simd.control import loop, when
from fastnorm._simd.element import FLOAT64, INDEX
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, padded
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import F64, Int, Value, ceil_div, minimum, unravel


class Channels(NamedTuple):
    number: Int  # of one group
    block: Int  # of one unit

    def of(self, index: Int) -> tuple[Int, Int]:
        return index * self.block, minimum(self.number - index * self.block, self.block)


class WeightGradient(NamedTuple):
    small: Slab
    large: Slab
    boxes: Boxes  # with the gap of the large slab; if there is one, a box is one row
    groups: Int
    small_channels: Channels
    large_channels: Channels
    part: Int  # boxes of a unit
    offsets: Pointer  # in the large slab, of each k of a block
    places: Pointer  # in the weight, of each k of a block
    volume: Int  # of the kernel
    first_place: Int  # of the first tap that meets the input
    out: Pointer  # in the working type: a whole weight for each part

    @property
    def depth_taps(self) -> Int:
        return self.large.depth.taps.number

    @property
    def plane_taps(self) -> Int:
        return self.large.height.taps.number * self.large.width.taps.number

    @property
    def terms(self) -> Int:
        """Of one depth tap."""
        return self.large_channels.block * self.plane_taps

    @property
    def sums_stride(self) -> Int:
        return padded(self.depth_taps * self.terms + DOT_COLUMNS, FLOAT64)

    def scratch(self) -> list[Buffer]:
        """Both slabs, their table, and the sums."""
        return [
            Buffer(self.out.element, self.small_channels.block * self.small.pitch),
            Buffer(self.out.element, self.large_channels.block * self.large.pitch),
            Buffer(INDEX, self.large.table_size(self.boxes.block)),
            Buffer(FLOAT64, self.small_channels.block * self.sums_stride),
        ]


@outlined
def _add_products(
    rows: Int, terms: Int, segments: Segments, small: Block, large: Pointer, offsets: Pointer, sums: Block
) -> None:
    for row, span, products in dot_tiles(rows, terms, segments, small, lambda k: large + offsets[k], large.element):
        sums.at(row).data[Span(span.at, span.lanes)] += span.keep(products).to(F64)


def correlate(
    job: WeightGradient, start: Value, stop: Value, small: Pointer, large: Pointer, table: Pointer, buffer: Pointer
) -> None:
    """A unit is (part of the boxes, group, block of large channels, block of small channels)."""
    sums = Block(buffer, job.sums_stride)
    blocks_of = [ceil_div(*channels) for channels in (job.large_channels, job.small_channels)]
    for unit in loop(start, stop):
        part, group, large_block, small_block = unravel(unit, job.groups, *blocks_of)
        (first_large, larges), (first_small, rows) = (
            job.large_channels.of(large_block),
            job.small_channels.of(small_block),
        )
        terms = larges * job.plane_taps
        fill(buffer, rows * sums.row_stride)
        for index in loop(part * job.part, minimum((part + 1) * job.part, job.boxes.total)):
            box = job.boxes.box(index)
            fill_slab(
                job.small,
                job.boxes._replace(gap=0),
                box,
                group * job.small_channels.number + first_small,
                rows,
                small,
                table,
            )
            fill_slab(job.large, job.boxes, box, group * job.large_channels.number + first_large, larges, large, table)
            for tap in loop(job.depth_taps):
                low, high = job.large.depth.inside(job.large.depth.taps.shift(tap), box.first.depth, box.size.depth)
                with when(low < high):
                    segments = Segments(job.boxes.length(box.size), high - low, job.small.plane, job.large.plane)
                    left, k = Block(small + low * job.small.plane, job.small.pitch), tap * job.terms
                    _add_products(
                        rows, terms, segments, left, large + low * job.large.plane, job.offsets + k, sums.at(0, k)
                    )
        channel = (part * job.groups + group) * job.small_channels.number + first_small
        out = Block(job.out, job.large_channels.number * job.volume).at(
            channel, first_large * job.volume + job.first_place
        )
        for row in loop(rows):
            for first in loop(0, job.depth_taps * job.terms, job.terms):
                for k in loop(first, first + terms):
                    out.at(row + 1).data.prefetch(job.places[k])
                    out.at(row).data[job.places[k]] = sums.at(row).data[k]
