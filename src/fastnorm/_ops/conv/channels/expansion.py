"""A 1 x 1 convolution that only a depthwise one reads. Its result is made a slab at a time, and stays in cache."""

import operator
from typing import NamedTuple

from fastnorm._ops.common.epilogue import CLAMPS, Closing, Epilogue, finish
from fastnorm._ops.common.matrices import Block
from fastnorm._ops.common.rows import Walk
from fastnorm._ops.conv.boxes import Box, Extent
from fastnorm._ops.conv.channels.pixels import Pixels, Strides, list_places, row_table
from fastnorm._ops.conv.channels.products import Matrix, Patches, Product, multiply_patches, stage_bias
from fastnorm._ops.gemm.driver import STRIP
from fastnorm._simd.control import blocks, when
from fastnorm._simd.memory import Pointer
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, as_value, clamp, pairwise, select


class Expansion(NamedTuple):
    x: Pointer
    strides: Strides
    offsets: Pointer  # of its channels
    in_channels: Int
    filter: Matrix
    bias: Pointer  # null if absent
    activation: Int
    pitch: Int = 0  # of a slab's pixels
    most_pixels: Int = 0

    def scratch(self) -> list[Buffer]:
        wide = self.filter.data.element
        return [Buffer(wide, self.most_pixels * self.pitch), row_table(self.most_pixels), Buffer(wide, self.pitch)]


def _multiply(job: Expansion, pixels: Int, channels: Int, a: Patches, b: Matrix, c: Block, bias: Pointer) -> None:
    nothing, activation = Block(Pointer.null(bias.element), 0), as_value(job.activation)
    is_clamp = pairwise([activation == code for code in CLAMPS], operator.or_)
    closing = Closing.of(select(is_clamp, activation, 0), nothing)
    for first, count in blocks(0, pixels, select(is_clamp, pixels + 1, STRIP)):
        sizes, strip = Product(count, channels, job.in_channels), c.at(first)
        multiply_patches(sizes, a._replace(rows=a.rows + first), b, strip, Block(bias, 0), 0, (strip, closing))
        with when(~is_clamp):
            finish(strip, count, channels, strip, Epilogue(nothing.data, activation, nothing.data, Walk(0)), 0, 0)


def expanded(
    job: Expansion, whole: Pixels, box: Box, channel: Int, channels: Int, slab: Pointer, rows: Pointer, bias: Pointer
) -> Pixels:
    """`whole`, of which the slab then holds these channels for the box, less the padding."""
    first, size = [box.first.samples], [box.size.samples]
    for axis, position, count in zip(whole.axes, box.first[1:], box.size[1:], strict=True):
        low, high = (clamp(axis.start(position) + past, 0, axis.size) for past in (0, axis.extent(count)))
        first.append(low)
        size.append(high - low)
    inside = Extent(*size)
    stage_bias(job.bias, channel, channels, bias)
    list_places(inside, job.strides, rows)
    patches = Patches(job.x + job.strides.offset(first), rows, job.offsets)
    _multiply(job, inside.volume, channels, patches, job.filter.at(0, channel), Block(slab, job.pitch), bias)
    row = inside.width * job.pitch
    pitches = Strides(inside.depth * inside.height * row, 1, inside.height * row, row, job.pitch)
    return whole._replace(data=slab + -pitches.offset(first, channel), strides=pitches, pitches=pitches)
