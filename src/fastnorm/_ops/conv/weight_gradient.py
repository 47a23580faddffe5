"""dweight[channel, k] = sum over positions of small[channel, position] * patches[k, position].

The patches come from the large side: x for an ordinary convolution, dy for a transposed one. The small side is the
other of the two. k runs through (depth tap, large channel, width tap, height tap).
"""

from typing import NamedTuple

from fastnorm._ops.common.matrices import Block
from fastnorm._ops.common.rows import fill
from fastnorm._ops.conv.slab import Slab, Tiling, fill_slab
from fastnorm._ops.gemm.dot_tile import DOT_COLUMNS, Lines, dot_tiles
from fastnorm._simd.control import loop, when
from fastnorm._simd.element import FLOAT64, INDEX, Element
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Data, Pointer, Scratch, Span, padded
from fastnorm._simd.value import F64, Int, ceil_div, minimum, unravel


class Channels(NamedTuple):
    count: Int  # of one group
    chunk: Int  # of one unit

    def of(self, index: Int) -> tuple[Int, Int]:
        return index * self.chunk, minimum(self.count - index * self.chunk, self.chunk)


class WeightGradient(NamedTuple):
    small: Slab
    large: Slab
    tiling: Tiling
    groups: Int
    small_channels: Channels
    large_channels: Channels
    part: Int  # boxes of a unit
    depth_taps: Int
    plane_taps: Int
    depth_shifts: Data
    offsets: Data  # in the large slab, of each k of a chunk
    places: Data  # in the weight, of each k of a chunk
    volume: Int  # of the kernel
    out: Data  # in the working type: a whole weight for each part

    @property
    def terms(self) -> Int:
        """Of one depth tap."""
        return self.large_channels.chunk * self.plane_taps

    @property
    def sums_stride(self) -> Int:
        return padded(self.depth_taps * self.terms + DOT_COLUMNS, FLOAT64)


def scratch_pieces(job: WeightGradient) -> list[tuple[Element, Int]]:
    """Both slabs, their table, and the sums."""
    return [
        (job.out.element, job.small_channels.chunk * job.small.pitch),
        (job.out.element, job.large_channels.chunk * job.large.pitch),
        (INDEX, job.large.table_size(job.tiling.block)),
        (FLOAT64, job.small_channels.chunk * job.sums_stride),
    ]


@outlined
def _add_products(
    rows: Int, terms: Int, lines: Lines, small: Block, large: Pointer, offsets: Pointer, sums: Block
) -> None:
    for row, span, products in dot_tiles(rows, terms, lines, small, lambda k: large + offsets[k], large.element):
        sums.at(row).data[Span(span.at, span.lanes)] += span.keep(products).to(F64)


def correlate(job: WeightGradient, start: Int, stop: Int, scratch: Scratch) -> None:
    """A unit is (part of the boxes, group, chunk of large channels, chunk of small channels)."""
    small, large, table, buffer = (scratch.take(*piece) for piece in scratch_pieces(job))
    sums = Block(buffer, job.sums_stride)
    chunks = [ceil_div(*channels) for channels in (job.large_channels, job.small_channels)]
    for unit in loop(start, stop):
        part, group, large_chunk, small_chunk = unravel(unit, job.groups, *chunks)
        (first_large, larges), (first_small, rows) = (
            job.large_channels.of(large_chunk),
            job.small_channels.of(small_chunk),
        )
        terms = larges * job.plane_taps
        fill(buffer, rows * sums.row_stride)
        for index in loop(part * job.part, minimum((part + 1) * job.part, job.tiling.boxes)):
            box = job.tiling.box(index)
            fill_slab(job.small, job.tiling, box, group * job.small_channels.count + first_small, rows, small, table)
            fill_slab(job.large, job.tiling, box, group * job.large_channels.count + first_large, larges, large, table)
            for tap in loop(job.depth_taps):
                low, high = job.large.depth.inside(job.depth_shifts[tap], box.first.depth, box.size.depth)
                with when(low < high):
                    lines = Lines(box.size.height * job.tiling.row, high - low, job.small.plane, job.large.plane)
                    left, k = Block(small + low * job.small.plane, job.small.pitch), tap * job.terms
                    _add_products(
                        rows, terms, lines, left, large + low * job.large.plane, job.offsets + k, sums.at(0, k)
                    )
        channel = (part * job.groups + group) * job.small_channels.count + first_small
        out = Block(job.out, job.large_channels.count * job.volume).at(channel, first_large * job.volume)
        for row in loop(rows):
            for first in loop(0, job.depth_taps * job.terms, job.terms):
                for k in loop(first, first + terms):
                    out.at(row + 1).data.prefetch(job.places[k])
                    out.at(row).data[job.places[k]] = sums.at(row).data[k]
