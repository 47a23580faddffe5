"""dweight[channel, k] = sum over positions of patches[position, k] * small[position, channel].

The patches come from the large side: x for an ordinary convolution, dy for a transposed one. The small side is the
other of the two. A unit is (part of the boxes, group, block of large channels, block of small channels).
"""

from typing import NamedTuple

from fastnorm._ops.common.matrices import Block, Panels, View, pack, panel_width
from fastnorm._ops.conv.boxes import Boxes
from fastnorm._ops.conv.channels.pixels import Pixels, Strides, list_rows, pixels_of, row_table
from fastnorm._ops.conv.channels.products import Matrix, Patches, Product, multiply_block, multiply_lanewise
from fastnorm._ops.gemm import tile
from fastnorm._runtime import tuning
from fastnorm._simd.control import blocks, even_blocks, loop
from fastnorm._simd.memory import Pointer, Span, padded, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, Value, ceil_div, minimum, round_up, unravel


class FilterGradient(NamedTuple):
    small: Pixels  # whose slab is in panels
    large: Pixels
    boxes: Boxes
    offsets: Pointer  # of each k of a block, and of a tile more
    taps: Int
    passes: Int  # over a block's k: one, or one for each tap
    rows: Pointer  # the offsets of a pass's k from its first
    groups: Int
    small_channels: Int  # like the next, of one group
    large_channels: Int
    small_block: Int
    large_block: Int
    part: Int  # boxes
    out: Pointer  # in the working type: a whole weight for each part
    is_depthwise: bool  # then one group, with one large channel for each small one

    def scratch(self) -> list[Buffer]:
        """Both slabs, the table of positions, and the sums before and after they are transposed."""
        wide, terms = self.out.element, self.large_block * self.taps
        return [
            Buffer(wide, self.small.size + panel_width(wide)),
            Buffer(wide, self.large.size + panel_width(wide)),
            row_table(self.boxes.block.volume),
            Buffer(wide, round_up(terms, tile.ROWS) * padded(self.small_block, wide)),
            Buffer(wide, panel_width(wide) * padded(terms, wide)),
        ]


def _store(sums: Block, terms: Int, channels: Int, buffer: Pointer, out: Block) -> None:
    turned, lanes = Block(buffer, padded(terms, buffer.element)), buffer.element.lanes
    for first, count in blocks(0, channels, panel_width(buffer.element)):
        pack(count, terms, View(*sums.at(0, first), 1).transposed, Panels.plain(turned))
        for row in loop(count):
            for span in spans(terms, lanes):
                out.at(first + row).data[span] = turned.at(row).data[Span(span.at, lanes)]


def _add_box(job: FilterGradient, sizes: Product, a: Patches, b: Matrix, sums: Block, has_sums: Value) -> None:
    for first, count in even_blocks(sizes.depth, tuning.ConvChannels.GRADIENT_DEPTH):
        for tap in loop(job.passes):
            patches = Patches(a.data + job.offsets[tap], a.rows, a.offsets + first)
            own = Block(sums.at(tap).data, job.passes * sums.row_stride)
            so_far = own._replace(data=own.data.only_if(has_sums | (first > 0)))
            multiply = multiply_lanewise if job.is_depthwise else multiply_block
            multiply(sizes._replace(depth=count), patches, b.at(first), own, so_far)


def correlate_pixels(job: FilterGradient, start: Value, stop: Value, *scratch: Pointer) -> None:
    small_slab, large_slab, positions, buffer, turned = scratch
    sums, width = Block(buffer, padded(job.small_block, buffer.element)), panel_width(buffer.element)
    counts = job.groups, ceil_div(job.large_channels, job.large_block), ceil_div(job.small_channels, job.small_block)
    for unit in loop(start, stop):
        part, group, large_block, small_block = unravel(unit, *counts)
        first_large, first_small = large_block * job.large_block, small_block * job.small_block
        larges = minimum(job.large_channels - first_large, job.large_block)
        smalls = minimum(job.small_channels - first_small, job.small_block)
        small_at = group * job.small_channels + first_small
        large_at = (small_at, smalls) if job.is_depthwise else (group * job.large_channels + first_large, larges)
        for index in loop(part * job.part, minimum((part + 1) * job.part, job.boxes.total)):
            box = job.boxes.box(index)
            pitches = Strides(
                box.size.volume // box.size.samples * width,
                1,
                box.size.height * box.size.width * width,
                box.size.width * width,
                width,
            )
            small = pixels_of(job.small._replace(pitches=pitches), box, small_at, smalls, small_slab)
            large = pixels_of(job.large, box, *large_at, large_slab)
            depth = list_rows(box.size, job.large.pitches, [axis.taps for axis in job.large.axes], positions)
            sizes, right = (
                Product(larges * job.taps // job.passes, smalls, depth),
                Matrix(small, job.small.panel_stride),
            )
            _add_box(job, sizes, Patches(large, job.rows, positions), right, sums, index > part * job.part)
        out = Block(job.out, job.large_channels * job.taps)
        channel = part * job.groups * job.small_channels + small_at
        _store(sums, larges * job.taps, smalls, turned, out.at(channel, first_large * job.taps))
