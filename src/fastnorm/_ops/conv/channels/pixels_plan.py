"""The shapes of boxes and of their slabs of pixels, and what filling those costs."""

import math
from collections.abc import Sequence

from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.conv.channels.pixels import Offsets, Pixels, Reading, Strides, list_offsets
from fastnorm._ops.conv.taps_plan import Reach, tap_count
from fastnorm._ops.gemm import tile
from fastnorm._plan.blocks import even_block
from fastnorm._plan.operand import Operand, Shape, contiguous_strides
from fastnorm._plan.plan import Plan, planned
from fastnorm._plan.size import choose, flag, larger, smaller
from fastnorm._runtime import tuning
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._runtime.tuning import ConvChannels
from fastnorm._simd.element import INDEX, Element
from fastnorm._simd.value import ceil_div, round_up


def pixel_pitch(channels: int, wide: Element) -> int:
    """Few channels lie end to end; more take whole vectors, and a cache line more if they would crowd its sets."""
    whole = round_up(channels, wide.lanes)
    spread = whole + (whole * wide.size % ConvChannels.CROWDED_BYTES == 0) * (CACHE_LINE // wide.size)
    return choose(channels <= wide.lanes, channels, spread)


def extents(axes: Sequence[Reach], block: Shape) -> Shape:
    """Of the input that a box reads."""
    return block[0], *((size - 1) * axis.hop + axis.span + 1 for axis, size in zip(axes, block[1:], strict=True))


def pitches_of(sizes: Shape, pitch: int) -> Strides:
    samples, *inner, _ = contiguous_strides((*sizes, pitch))
    return Strides(samples, 1, *inner)


def needs_no_slab(x: Operand, axes: Sequence[Reach], wide: Element) -> bool:
    """Whether no tap meets the padding, and the patches of a tile lie as well for the cache as in a slab."""
    pairs = zip(axes, x.shape[2:], extents(axes, (1, *(axis.positions for axis in axes)))[1:], strict=True)
    if x.element is not wide or not all(
        0 <= planned(axis.taps.first_shift) <= size - extent for axis, size, extent in pairs
    ):
        return False
    if x.strides[1] != 1:
        return x.strides[4] == 1 and axes[2].dilation == 1 and axes[2].number >= wide.lanes
    crowded = tuning.PAGE_BYTES if tap_count(axes) == 1 else ConvChannels.CROWDED_BYTES
    return x.strides[4] * axes[2].hop * wide.size % crowded != 0


def pixels_job(x: Operand, axes: Sequence[Reach], block: Shape, channels: int, wide: Element, in_place: bool) -> Pixels:
    """For slabs of this many channels."""
    readings = tuple(Reading(size, axis.taps, axis.span) for size, axis in zip(x.shape[2:], axes, strict=True))
    strides, sizes, pitch = Strides(*x.strides), extents(axes, block), pixel_pitch(channels, wide)
    if in_place:
        return Pixels(x.data, strides, readings, strides, 0, 0)
    return Pixels(x.data, strides, readings, pitches_of(sizes, pitch), panel_width(wide), math.prod(sizes) * pitch)


def lines_of(x: Operand, channels: int, wide: Element) -> int:
    """Small pixels are slow to copy singly. Unless they fill a vector, only a product reads them, in any order."""
    if channels < wide.lanes and x.strides[4] == 1:
        return channels
    return flag((x.strides[1] == 1) & (x.strides[4] == channels) & (pixel_pitch(channels, wide) == channels))


def in_lines(pixels: Pixels, sizes: Shape, channels: int, lines: int) -> Pixels:
    """The same slab with its rows in `lines_of`."""
    if lines == 1:
        return pixels._replace(lines=1)
    return pixels._replace(lines=channels, pitches=pixels.pitches._replace(channels=sizes[3], width=1))


def without_gaps(x: Operand, axes: Sequence[Reach]) -> tuple[Operand, list[Reach]]:
    """With one tap and no padding, a stride only picks from the input, and a slab need not hold the rest."""
    shape, strides, kept = list(x.shape), list(x.strides), list(axes)
    for index, axis in enumerate(axes):
        if axis.hop > 1 and axis.number == 1 and axis.offset == 0:
            shape[2 + index], strides[2 + index] = ceil_div(shape[2 + index], axis.hop), strides[2 + index] * axis.hop
            kept[index] = axis._replace(hop=1)
    return x.view(shape, strides), kept


def box_of(whole: Shape, rows: int, most_depth: int, widest: int) -> Shape:
    """About this many of the whole's positions. Samples share a box only if all of one fits."""
    depth = even_block(whole[1], smaller(most_depth, rows))
    width = even_block(
        whole[3], choose(whole[2] > 1, smaller(widest, larger(1, rows // depth)), larger(1, rows // depth))
    )
    height = even_block(whole[2], larger(1, rows // (depth * width)))
    samples = even_block(whole[0], larger(1, rows // (depth * height * width)))
    return choose(depth * height * width == math.prod(whole[1:]), samples, 1), depth, height, width


def fill_cycles(x: Operand, sizes: Shape, channels: int, wide: Element, lines: int = 0) -> int:
    if lines:
        return math.prod(sizes[:3]) * (ConvChannels.ROW + ceil_div(sizes[3] * channels, wide.lanes) * ConvChannels.COPY)
    per_vector = ConvChannels.COPY if x.strides[1] == 1 else ConvChannels.TURN
    return math.prod(sizes[:3]) * (ConvChannels.ROW + sizes[3] * ceil_div(channels, wide.lanes) * per_vector)


def product_cycles(rows: int, columns: int, depth: int, wide: Element, most_depth: int) -> int:
    """Two multiply-adds a cycle, of which a tile that is low or narrow leaves some idle."""
    vectors, tiles = ceil_div(columns, wide.lanes), ceil_div(rows, tile.ROWS) * ceil_div(columns, panel_width(wide))
    return larger(rows * vectors, 9 * tiles) * depth // 2 + tiles * ceil_div(depth, most_depth) * ConvChannels.TILE


def offsets_of(plan: Plan, axes: Sequence[Reach], channels: int, pitches: Strides) -> Operand:
    terms = channels * tap_count(axes)
    offsets = plan.temporary((terms + tile.ROWS,), INDEX)
    job = Offsets(tuple(axis.taps for axis in axes), channels, pitches, offsets.data)
    plan.run(list_offsets, job, channels, terms)
    return offsets
