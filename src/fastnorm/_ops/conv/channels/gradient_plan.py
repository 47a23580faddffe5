"""Planning a weight's gradient with vectors along the channels. The order of its sums follows from the shapes alone."""

import itertools
import math
from collections.abc import Sequence

from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.conv.boxes import Boxes, Extent
from fastnorm._ops.conv.channels.gradient import FilterGradient, correlate_pixels
from fastnorm._ops.conv.channels.pixels_plan import (
    box_of,
    extents,
    fill_cycles,
    offsets_of,
    pixels_job,
    product_cycles,
    without_gaps,
)
from fastnorm._ops.conv.problem_plan import split_gradient, with_cache_misses
from fastnorm._ops.conv.taps_plan import Reach, Window, tap_count
from fastnorm._plan.blocks import cheapest, even_block
from fastnorm._plan.operand import Operand, Shape
from fastnorm._plan.plan import Plan, planned
from fastnorm._plan.size import larger, smaller
from fastnorm._runtime.tuning import ConvChannels
from fastnorm._simd.element import Element
from fastnorm._simd.memory import padded
from fastnorm._simd.value import ceil_div


def correlate_by_channels(
    plan: Plan, small: Operand, large: Operand, dweight: Operand, windows: Sequence[Window], groups: int, wide: Element
) -> None:
    """`dweight` is contiguous."""
    large, axes = without_gaps(
        large, [Reach.whole(*each, False) for each in zip(windows, small.shape[2:], strict=True)]
    )
    smalls, larges, taps, width = small.shape[1] // groups, dweight.shape[1], tap_count(axes), panel_width(wide)
    is_depthwise = groups > 1 and (smalls, larges) == (1, 1)
    groups, smalls = (1, groups) if is_depthwise else (groups, smalls)
    whole = small.shape[0], *small.shape[2:]
    block = box_of(whole, ConvChannels.GRADIENT_POSITIONS, 4 if axes[0].span else 1, ConvChannels.WIDEST)
    boxes, positions, sizes = Boxes(Extent(*whole), Extent(*block)), math.prod(block), extents(axes, block)
    split = split_gradient(plan, planned(boxes.total), small, large, dweight, wide)
    out = dweight if split.parts == 1 and dweight.element is wide else split.partials(dweight, wide)

    def units(small_block: int, large_block: int) -> int:
        return split.parts * groups * ceil_div(smalls, small_block) * ceil_div(larges, large_block)

    def unit_cycles(small_block: int, large_block: int) -> int:
        inputs, terms = small_block if is_depthwise else large_block, large_block * taps
        cycles = fill_cycles(small, block, small_block, wide) + fill_cycles(large, sizes, inputs, wide)
        cycles += product_cycles(terms, small_block, positions, wide, ConvChannels.GRADIENT_DEPTH)
        nbytes = ((terms + positions) * small_block + math.prod(sizes) * inputs) * wide.size
        return with_cache_misses(split.part * cycles, 2 * nbytes) + terms * small_block

    def cost(block: Shape) -> int:
        return (100 * ceil_div(units(*block), team) + ConvChannels.STRAGGLE_PERCENT * (team > 1)) * unit_cycles(*block)

    team = plan.team(units(smalls, larges) * unit_cycles(smalls, larges))
    small_blocks = [even_block(smalls, larger(width, ConvChannels.MOST_COLUMNS >> power), width) for power in range(3)]
    large_blocks = [even_block(larges, 8 << power, smaller(larges, wide.lanes)) for power in range(7)]
    large_blocks += [even_block(larges, 1 << power) for power in range(4)]  # for a team that has too few units
    small_block, large_block = cheapest((cost(each), each) for each in itertools.product(small_blocks, large_blocks))
    patches = pixels_job(large, axes, block, small_block if is_depthwise else large_block, wide, in_place=False)
    panels = pixels_job(small, [Reach(1, size) for size in whole[1:]], block, width, wide, in_place=False)
    panel_stride = padded(positions * width, wide)
    offsets = offsets_of(plan, axes, large_block, patches.pitches).data
    # A tile of one tap's channels reads one cache line at each position, where one of several taps would read several.
    by_tap = taps > 1 and large_block >= wide.lanes
    job = FilterGradient(
        small=panels._replace(panel_stride=panel_stride, size=small_block // width * panel_stride),
        large=patches,
        boxes=boxes,
        offsets=offsets,
        taps=taps,
        passes=taps if by_tap else 1,
        rows=offsets_of(plan, [Reach(1, 1)] * 3, large_block, patches.pitches).data if by_tap else offsets,
        groups=groups,
        small_channels=smalls,
        large_channels=larges,
        small_block=small_block,
        large_block=large_block,
        part=split.part,
        out=out.data,
        is_depthwise=is_depthwise,
    )
    count = units(small_block, large_block)
    plan.run(correlate_pixels, job, count, count * unit_cycles(small_block, large_block))
    split.merge()
