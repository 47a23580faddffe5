"""The planner of a convolution's weight gradient."""

import math
from collections.abc import Sequence

from fastnorm._ops.common.copy_plan import dense, even_block, zero
from fastnorm._ops.conv import weight_gradient
from fastnorm._ops.conv.slab import Extent, Tiling
from fastnorm._ops.conv.slab_plan import (
    LINE,
    SlabLayout,
    Tap,
    Taps,
    Window,
    for_each_k,
    line_block,
    long_axes_last,
    reordered,
    tap_count,
    tap_places,
)
from fastnorm._ops.conv.weight_gradient import Channels, WeightGradient
from fastnorm._ops.gemm.dot_tile import dot_rows
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan, memory_cycles
from fastnorm._runtime import target
from fastnorm._simd.memory import scratch_bytes
from fastnorm._simd.value import ceil_div

_DOT_LENGTH = 1024  # positions of a box whose rows of the small side stay in the first-level cache
_SMALL_CHANNELS = 64  # whose rows stay in the second
_PART_POSITIONS, _MOST_PARTS = 2048, 32


def _gradient_chunks(small: int, large: int, large_bytes: int, others: int, team: int) -> tuple[int, int]:
    """The small and the large channels of a unit. Each chunk of one side copies the other side again."""
    small_chunk = even_block(small, _SMALL_CHANNELS, dot_rows())
    large_chunks = ceil_div(large, max(1, target.L2_BYTES // 2 // large_bytes))
    others *= ceil_div(small, small_chunk)
    while large_chunks < large and others * large_chunks < 4 * team and others * large_chunks % team:
        large_chunks += 1
    if others * large_chunks < team:
        small_chunk = even_block(small, ceil_div(small_chunk, team), dot_rows())
    return small_chunk, ceil_div(large, large_chunks)


def correlate(
    plan: Plan, small: Operand, large: Operand, result: Operand, windows: Sequence[Window], groups: int
) -> None:
    """The weight's gradient. The order of its sums follows from the shapes alone."""
    if result.size == 0 or small.size == 0 or large.size == 0:
        zero(plan, result)
        return
    dweight, wide = (
        dense(plan, result),
        (small.element if small.element.size > large.element.size else large.element).wide,
    )
    order = long_axes_last(small)
    small, large, kernel = reordered(order, small, large, dweight)
    sizes = zip(order, large.shape[2:], small.shape[2:], strict=True)
    axes = [Taps.of(windows[axis], in_size, out_size, transposed=False) for axis, in_size, out_size in sizes]
    volume, taps = math.prod(kernel.shape[2:]), tap_count(axes)
    if taps == 0:
        zero(plan, dweight)
        return
    whole = Extent(small.shape[0], *small.shape[2:])
    block = line_block(whole, LINE, wide.lanes)
    block = block._replace(depth=even_block(whole.depth, max(1, _DOT_LENGTH // math.prod(block))))
    tiling = Tiling(whole, block)
    affordable = max(small.nbytes + large.nbytes, 1 << 22) // (8 * dweight.size * wide.size)
    parts = max(1, min(math.prod(whole) // _PART_POSITIONS, affordable, _MOST_PARTS))
    part = ceil_div(tiling.boxes, 1 << parts.bit_length() - 1)
    parts = ceil_div(tiling.boxes, part)
    is_final = parts == 1 and dweight.element is wide
    shares = dweight if is_final else plan.temporary((parts, dweight.size), wide)
    if taps < volume:
        zero(plan, shares)

    cycles = (
        small.size * kernel.shape[1] * taps // (2 * wide.lanes)
        + memory_cycles(2 * small.nbytes + 3 * large.nbytes)
        + dweight.size
    )
    layout = SlabLayout(large, axes, block, wide)
    counts = small.shape[1] // groups, kernel.shape[1]
    chunks = _gradient_chunks(*counts, layout.slab.pitch * wide.size, parts * groups, plan.team(cycles))
    job = WeightGradient(
        SlabLayout(small, [Taps([Tap(0, 0, 0)], 1, 1, size) for size in whole[1:]], block, wide).slab,
        layout.slab,
        tiling,
        groups,
        Channels(counts[0], chunks[0]),
        Channels(counts[1], chunks[1]),
        part,
        len(axes[0].taps),
        tap_count(axes[1:]),
        [tap.shift for tap in axes[0].taps],
        layout.offsets(chunks[1]),
        for_each_k(tap_places(axes, kernel.strides[2:], chunks[1]), chunks[1], volume),
        volume,
        shares,
    )
    units = parts * groups * math.prod(map(ceil_div, counts, chunks))
    plan.run(weight_gradient.correlate, job, units, cycles, scratch_bytes(*weight_gradient.scratch_pieces(job)))
    if not is_final:
        sum_into(plan, shares, [0], dweight)
