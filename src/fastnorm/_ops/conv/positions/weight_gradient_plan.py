"""The planner of a convolution's weight gradient."""

import math
from collections.abc import Sequence

from fastnorm._ops.common.copy_plan import zero
from fastnorm._ops.conv.positions import weight_gradient
from fastnorm._ops.conv.positions.slab import Axis
from fastnorm._ops.conv.positions.slab_plan import SlabLayout, long_axes_last, reordered, sheet_block, term_offsets
from fastnorm._ops.conv.positions.terms import Placement
from fastnorm._ops.conv.positions.weight_gradient import WeightGradient
from fastnorm._ops.conv.problem_plan import split_gradient
from fastnorm._ops.conv.taps_plan import Reach, Window, tap_count
from fastnorm._ops.gemm.dot_tile import dot_rows
from fastnorm._plan.blocks import even_block
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan, memory_cycles, planned
from fastnorm._plan.size import choose, larger
from fastnorm._runtime import target
from fastnorm._runtime.tuning import Conv
from fastnorm._simd.element import Element
from fastnorm._simd.value import ceil_div


def _channel_blocks(small: int, large: int, large_bytes: int, others: int, team: int, threads: int) -> list[int]:
    """The small and the large channels of a unit. Each block of one side copies the other side again."""
    small_block = even_block(small, Conv.SMALL_CHANNELS, dot_rows())
    others *= ceil_div(small, small_block)
    fewest = ceil_div(large, larger(1, target.L2_BYTES // 2 // large_bytes))
    large_blocks = fewest
    for _ in range(threads - 1):  # until the team divides the units, or they are many
        units = others * large_blocks
        large_blocks += (large_blocks < large) & (units < 4 * team) & (units % team != 0)
    finer = even_block(small, ceil_div(small_block, team), dot_rows())
    return [choose(others * large_blocks < team, finer, small_block), ceil_div(large, large_blocks)]


def _slab_of_large(large: Operand, axes: Sequence[Reach], wide: Element) -> SlabLayout:
    whole = large.shape[0], *(axis.positions for axis in axes)
    samples, height, width = sheet_block(whole, Conv.SHEET, wide.lanes)
    is_long = axes[2].number > Conv.LONG_FILTER  # its taps then share a run, whose gap only a lone row can skip
    samples, height = (1, 1) if is_long else (samples, height)
    depth = even_block(whole[1], larger(1, Conv.DOT_LENGTH // (samples * height * width)))
    return SlabLayout(large, axes, (samples, depth, height, width), wide, width if is_long else 0)


def correlate_by_positions(
    plan: Plan, small: Operand, large: Operand, dweight: Operand, windows: Sequence[Window], groups: int, wide: Element
) -> None:
    """`dweight` is contiguous. The order of its sums follows from the shapes alone."""
    order = long_axes_last(small)
    small, large, kernel = reordered(order, small, large, dweight)
    sizes = zip(order, large.shape[2:], small.shape[2:], strict=True)
    axes = [Reach.of(windows[axis], in_size, out_size, transposed=False) for axis, in_size, out_size in sizes]
    volume, taps = math.prod(kernel.shape[2:]), tap_count(axes)
    if taps == 0:
        zero(plan, dweight)
        return
    layout = _slab_of_large(large, axes, wide)
    split = split_gradient(plan, planned(layout.boxes.total), small, large, dweight, wide)
    out = dweight if split.parts == 1 and dweight.element is wide else split.partials(dweight, wide)
    if taps < volume:
        zero(plan, out)

    arithmetic = small.size * kernel.shape[1] * taps // (2 * wide.lanes)
    cycles = arithmetic + memory_cycles(2 * small.nbytes + 3 * large.nbytes) + dweight.size
    counts, others = (small.shape[1] // groups, kernel.shape[1]), split.parts * groups
    blocks = _channel_blocks(*counts, layout.pitch * wide.size, others, plan.team(cycles), plan.threads)
    in_kernel = tuple(
        Placement(Axis(0, 0, axis.taps, axis.number, 0), stride, 0)
        for axis, stride in zip(axes, kernel.strides[2:], strict=True)
    )
    job = WeightGradient(
        small=SlabLayout(small, [Reach(1, axis.positions) for axis in axes], layout.block, wide).slab,
        large=layout.slab,
        boxes=layout.boxes,
        groups=groups,
        small_channels=weight_gradient.Channels(counts[0], blocks[0]),
        large_channels=weight_gradient.Channels(counts[1], blocks[1]),
        part=split.part,
        offsets=term_offsets(plan, layout.placements, blocks[1], layout.pitch),
        places=term_offsets(plan, in_kernel, blocks[1], volume),
        volume=volume,
        first_place=sum(axis.first_place * stride for axis, stride in zip(axes, kernel.strides[2:], strict=True)),
        out=out.data,
    )
    plan.run(weight_gradient.correlate, job, others * math.prod(map(ceil_div, counts, blocks)), cycles)
    split.merge()
