"""The planners of the two convolution kernels: boxes that fit the caches, and units that keep all threads busy.

Arrays are (N, C, D, H, W), and a weight is (channels of the small side, those of the large side in a group, *kernel).
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from fastnorm._kernels.conv import gather, weight_gradient
from fastnorm._kernels.conv.gather import Gather, Phases, Reorder
from fastnorm._kernels.conv.slab import Extent, Tiling
from fastnorm._kernels.conv.weight_gradient import Channels, WeightGradient
from fastnorm._kernels.pack import padded
from fastnorm._ops.conv_taps import SlabLayout, Tap, Taps, Window, tap_count, weight_offsets
from fastnorm._ops.operand import Operand
from fastnorm._ops.plan import Plan, finish_time, memory_cycles
from fastnorm._ops.steps import copy, even_block, parameter, zero
from fastnorm._ops.summation import sum_into
from fastnorm._runtime import target
from fastnorm._simd import tile
from fastnorm._simd.element import Element
from fastnorm._simd.memory import scratch_bytes
from fastnorm._simd.value import ceil_div

_LINE = 384  # positions: enough tiles to spread the cost of fetching their weights
_DOT_LENGTH = 1024  # positions of a box whose rows of the small side stay in the first-level cache
_SLAB_BYTES = 1 << 20
_CHUNK = 48  # output channels whose sums stay in the second-level cache
_PART_POSITIONS, _MOST_PARTS = 2048, 32
_CYCLES_PER_COPY = 3  # of a vector into a slab


def _long_axes_last(*operands: Operand) -> list[int]:
    """An order of the spatial axes that moves those of size 1 out of the way of the vectors."""
    return sorted(range(3), key=lambda axis: any(operand.shape[2 + axis] > 1 for operand in operands))


def _reordered(order: Sequence[int], *operands: Operand) -> list[Operand]:
    return [operand.transpose([0, 1, *(2 + axis for axis in order)]) for operand in operands]


def _line_block(whole: Extent, line: int, lanes: int) -> Extent:
    """One plane of a box, of about `line` positions."""
    width = whole.width if whole.width <= line else even_block(whole.width, line, lanes)
    height = even_block(whole.height, max(1, line // width))
    samples = even_block(whole.samples, max(1, line // (height * width))) if height == whole.height else 1
    return Extent(samples, 1, height, width)


def _halvings(most: int) -> Iterator[int]:
    return (most >> power for power in range(most.bit_length()))


def _gather_units(
    x: Operand, axes: Sequence[Taps], whole: Extent, groups: int, out_channels: int, element: Element, team: int
) -> tuple[Extent, int]:
    """The box and the output channels of a unit, for which the busiest thread ends soonest."""
    in_channels, taps, phases = x.shape[1] // groups, tap_count(axes), math.prod(axis.phases for axis in axes)

    def cost(choice: tuple[Extent, int]) -> float:
        block, part = choice
        slab = in_channels * pitches[block]
        vectors = ceil_div(block.samples * block.height * block.width, element.lanes)
        products = block.depth * ((vectors + 1) * in_channels * taps * part / 2 + phases * (200 + 2 * vectors * part))
        unit = products + _CYCLES_PER_COPY * slab / element.lanes
        units = groups * Tiling(whole, block).boxes * ceil_div(out_channels, part)
        excess = max(1, slab * element.size / _SLAB_BYTES) ** 0.25
        return float(finish_time(units, team) * unit * excess)

    planes = dict.fromkeys(_line_block(whole, line, element.lanes) for line in itertools.islice(_halvings(_LINE), 4))
    depths = dict.fromkeys(even_block(whole.depth, most) for most in _halvings(min(whole.depth, 32)))
    blocks = [plane._replace(depth=depth) for plane in planes for depth in depths]
    pitches = {block: SlabLayout(x, axes, block, element).slab.pitch for block in blocks}
    parts = dict.fromkeys(
        [
            out_channels,
            *(even_block(out_channels, ceil_div(out_channels, ways), tile.ROWS) for ways in _halvings(2 * team)),
        ]
    )
    return min(itertools.product(blocks, parts), key=cost)


def convolve(
    plan: Plan,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    result: Operand,
    windows: Sequence[Window],
    groups: int,
    transposed: bool,
) -> None:
    """From the large side to the small one, or `transposed`, from the small to the large."""
    if result.size == 0:
        return
    if x.size == 0:
        copy(plan, bias.view((bias.size, 1, 1, 1), (*bias.strides, 0, 0, 0)), result) if bias else zero(plan, result)
        return
    has_dense_samples = result.transpose(range(1, 5)).is_contiguous
    out = result if has_dense_samples else plan.dense(result)
    order = _long_axes_last(out)
    x, weight, out = _reordered(order, x, weight, out)
    axes = [
        Taps.of(windows[axis], *sizes, transposed)
        for axis, *sizes in zip(order, x.shape[2:], out.shape[2:], strict=True)
    ]
    wide, in_channels, out_channels = out.element.wide, x.shape[1] // groups, out.shape[1] // groups

    weight = weight.split_axis(0, groups, weight.shape[0] // groups)
    weight = weight.transpose([0, 2, 1, 3, 4, 5]) if transposed else weight
    places = weight_offsets(axes, weight.strides[3:], in_channels, weight.strides[2])
    ordered = plan.temporary((out.shape[1], padded(len(places) + wide.lanes, wide)), wide)
    reorder = Reorder(weight, weight.walk(0, 2), places + [0] * wide.lanes, len(places), ordered, ordered.shape[1])
    plan.run(gather.reorder_weight, reorder, out.shape[1], 2 * ordered.size)

    whole = Extent(x.shape[0], *(axis.positions for axis in axes))
    cycles = math.prod(whole) * out.shape[1] * len(places) // (2 * wide.lanes) + memory_cycles(
        3 * x.nbytes + 2 * out.nbytes
    )
    block, part = _gather_units(x, axes, whole, groups, out_channels, wide, plan.team(cycles))
    layout = SlabLayout(x, axes, block, wide)
    depth, height, width = (
        Phases(size, axis.phases, axis.phase_starts()) for size, axis in zip(out.shape[2:], axes, strict=True)
    )
    job = Gather(
        layout.slab,
        Tiling(whole, block),
        (depth, height, width),
        [tap.shift for tap in axes[0].taps],
        layout.offsets(in_channels),
        ordered,
        ordered.shape[1],
        parameter(plan, bias, wide),
        out,
        out.strides[0],
        groups,
        in_channels,
        out_channels,
        part,
        even_block(part, _CHUNK, tile.ROWS),
    )
    units = groups * job.tiling.boxes * ceil_div(out_channels, part)
    plan.run(gather.convolve, job, units, cycles, scratch_bytes(*gather.scratch_pieces(job)))


def _gradient_chunks(small: int, large: int, large_bytes: int, others: int, team: int) -> tuple[int, int]:
    """The small and the large channels of a unit. Each chunk of one side copies the other side again."""
    small_chunk = even_block(small, 4 * _CHUNK // 3, tile.dot_rows())
    large_chunks = ceil_div(large, max(1, target.L2_BYTES // 2 // large_bytes))
    others *= ceil_div(small, small_chunk)
    while large_chunks < large and others * large_chunks < 4 * team and others * large_chunks % team:
        large_chunks += 1
    if others * large_chunks < team:
        small_chunk = even_block(small, ceil_div(small_chunk, team), tile.dot_rows())
    return small_chunk, ceil_div(large, large_chunks)


def correlate(
    plan: Plan, small: Operand, large: Operand, result: Operand, windows: Sequence[Window], groups: int
) -> None:
    """The weight's gradient. The order of its sums follows from the shapes alone."""
    if result.size == 0 or small.size == 0 or large.size == 0:
        zero(plan, result)
        return
    dweight, wide = (
        plan.dense(result),
        (small.element if small.element.size > large.element.size else large.element).wide,
    )
    order = _long_axes_last(small)
    small, large, kernel = _reordered(order, small, large, dweight)
    axes = [
        Taps.of(windows[axis], *sizes, False)
        for axis, *sizes in zip(order, large.shape[2:], small.shape[2:], strict=True)
    ]
    volume, taps = math.prod(kernel.shape[2:]), tap_count(axes)
    if taps == 0:
        zero(plan, dweight)
        return
    whole = Extent(small.shape[0], *small.shape[2:])
    block = _line_block(whole, _LINE, wide.lanes)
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
        *map(Channels, counts, chunks),
        part,
        len(axes[0].taps),
        tap_count(axes[1:]),
        [tap.shift for tap in axes[0].taps],
        layout.offsets(chunks[1]),
        weight_offsets(axes, kernel.strides[2:], chunks[1], volume),
        volume,
        shares,
    )
    units = parts * groups * math.prod(map(ceil_div, counts, chunks))
    plan.run(weight_gradient.correlate, job, units, cycles, scratch_bytes(*weight_gradient.scratch_pieces(job)))
    if not is_final:
        sum_into(plan, shares, [0], dweight)
