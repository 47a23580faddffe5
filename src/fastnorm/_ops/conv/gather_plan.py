"""The planner of a convolution: a method, boxes that fit the caches, and units that keep all threads busy."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.common.copy_plan import copy, dense, even_block, parameter, zero
from fastnorm._ops.common.layout_plan import walk_of
from fastnorm._ops.common.matrices import Block, panel_vectors
from fastnorm._ops.conv import gather, winograd
from fastnorm._ops.conv.gather import Convolution, Gather, Reorder
from fastnorm._ops.conv.output import Output, Phases
from fastnorm._ops.conv.slab import Extent
from fastnorm._ops.conv.slab_plan import (
    LINE,
    SlabLayout,
    Tap,
    Taps,
    Window,
    line_block,
    long_axes_last,
    reordered,
    tap_count,
    tap_places,
)
from fastnorm._ops.gemm import tile
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan, memory_cycles
from fastnorm._simd.memory import padded, scratch_bytes
from fastnorm._simd.value import ceil_div

_SLAB_BYTES = 1 << 20
_CHUNK = 72  # output channels whose sums stay in the second-level cache
# Estimates in cycles: for a vector copied into a slab, written out or transformed; and for starting on a line.
_COPY, _WRITE, _TRANSFORM, _START = 4, 2, 4, 200
_WEIGHTS, _LOW_TILE = 1, 0.5  # in vectors of a line: fetching its weights, and ending on a tile of one vector
_STRAGGLE = 0.4  # cores differ in speed, so a team also waits for this share of somebody's last unit
_WINOGRAD_POSITIONS = 256  # of a sample: fewer do not repay transforming the weight


class _Problem(NamedTuple):
    x: Operand
    weight: Operand  # (group, output channel, input channel, *kernel)
    bias: Operand
    out: Operand
    axes: list[Taps]

    @property
    def channels(self) -> tuple[int, ...]:
        """The groups, and the output and the input channels of each."""
        return self.weight.shape[:3]

    def cycles(self, products: int) -> int:
        """Given the multiplications for one position, one output channel and one input channel."""
        positions = self.x.shape[0] * math.prod(axis.positions for axis in self.axes)
        arithmetic = positions * math.prod(self.channels) * products // (2 * self.out.element.lanes)
        return arithmetic + memory_cycles(3 * self.x.nbytes + 2 * self.out.nbytes)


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
        copy(plan, bias.expand(1).expand(1).expand(1), result) if bias else zero(plan, result)
        return
    out = result if result.transpose(range(1, 5)).is_contiguous else dense(plan, result)
    order = long_axes_last(out)
    x, weight, out = reordered(order, x, weight, out)
    sizes = zip(order, x.shape[2:], out.shape[2:], strict=True)
    axes = [Taps.of(windows[axis], in_size, out_size, transposed) for axis, in_size, out_size in sizes]
    weight = weight.split_axis(0, groups, weight.shape[0] // groups)
    weight = weight.transpose([0, 2, 1, 3, 4, 5]) if transposed else weight
    problem = _Problem(x, weight, parameter(plan, bias, out.element), out, axes)
    (_by_winograd if _suits_winograd(problem) else _by_gathering)(plan, problem)


def _halvings(most: int) -> Iterator[int]:
    return (most >> power for power in range(most.bit_length()))


def _units(problem: _Problem, products: int, transforms: int, team: int) -> tuple[SlabLayout, int]:
    """The slab and the output channels of a unit, for which the team ends soonest."""
    x, axes, wide = problem.x, problem.axes, problem.out.element.wide
    (groups, out_channels, in_channels), phases = problem.channels, math.prod(axis.phases for axis in axes)

    def cost(choice: tuple[SlabLayout, int]) -> float:
        (slab, tiling), part = (choice[0].slab, choice[0].tiling), choice[1]
        vectors = ceil_div(tiling.block.height * tiling.row - tiling.gap, wide.lanes)
        tiles = vectors + _LOW_TILE * (vectors % panel_vectors() == 1)
        plane = (tiles + _WEIGHTS) * in_channels * products * part / 2 + phases * (_START + _WRITE * vectors * part)
        plane += transforms * _TRANSFORM * vectors * in_channels * slab.width.runs
        unit = tiling.block.depth * plane + _COPY * in_channels * slab.pitch / wide.lanes
        excess = max(1, in_channels * slab.pitch * wide.size / _SLAB_BYTES) ** 0.25
        turns = ceil_div(groups * tiling.boxes * ceil_div(out_channels, part), team) + _STRAGGLE * (team > 1)
        return float(turns * unit * excess)

    whole = Extent(x.shape[0], *(axis.positions for axis in axes))
    planes = dict.fromkeys(line_block(whole, LINE * share // 12, wide.lanes) for share in (12, 9, 6, 4, 2))
    depths = dict.fromkeys(even_block(whole.depth, most) for most in _halvings(min(whole.depth, 16)))
    gaps = (False, True) if len(axes[2].taps) > 1 and whole.width > wide.lanes else (False,)
    layouts = [
        SlabLayout(x, axes, plane._replace(depth=depth), wide, gap)
        for plane, depth, gap in itertools.product(planes, depths, gaps)
    ]
    parts = [even_block(out_channels, ceil_div(out_channels, ways), tile.ROWS) for ways in _halvings(2 * team)]
    return min(itertools.product(layouts, dict.fromkeys([out_channels, *parts])), key=cost)


def _ordered_weight(plan: Plan, problem: _Problem, terms: int, copies: int = 1) -> Block:
    wide = problem.out.element.wide
    ordered = plan.temporary((copies * problem.out.shape[1], padded(terms, wide)), wide)
    return Block(ordered, ordered.shape[1])


def _reorder(problem: _Problem, taps: list[tuple[int, int, int]], ordered: Block) -> Reorder:
    weight, table = problem.weight, [number for tap in sorted(taps) for number in tap]
    return Reorder(weight, walk_of(weight, 0, 2), weight.shape[2], weight.strides[2], len(taps), table, ordered)


def _convolution(
    problem: _Problem, layout: SlabLayout, part: int, phases: Sequence[int], weight: Block
) -> tuple[Convolution, int]:
    """The job's common part, and its units."""
    (groups, out_channels, in_channels), out = problem.channels, problem.out
    depth, height, width = map(Phases, out.shape[2:], phases)
    output, chunk = Output(out, out.strides[0], depth, height, width, problem.bias), even_block(part, _CHUNK, tile.ROWS)
    job = Convolution(layout.slab, layout.tiling, output, weight, groups, in_channels, out_channels, part, chunk)
    return job, groups * layout.tiling.boxes * ceil_div(out_channels, part)


def _by_gathering(plan: Plan, problem: _Problem) -> None:
    weight, axes, in_channels = problem.weight, problem.axes, problem.channels[2]
    ordered = _ordered_weight(plan, problem, in_channels * tap_count(axes))
    reorder = _reorder(problem, tap_places(axes, weight.strides[3:], in_channels), ordered)
    plan.run(gather.reorder_weight, reorder, problem.out.shape[1], 2 * reorder.out.data.size)
    cycles = problem.cycles(tap_count(axes))
    layout, part = _units(problem, tap_count(axes), 0, plan.team(cycles))
    convolution, units = _convolution(problem, layout, part, [axis.phases for axis in axes], reorder.out)
    depth, height, width = (axis.phase_starts() for axis in axes)
    job = Gather(convolution, (depth, height, width), [tap.shift for tap in axes[0].taps], layout.offsets(in_channels))
    plan.run(gather.convolve, job, units, cycles, scratch_bytes(*job.scratch_pieces()))


def _suits_winograd(problem: _Problem) -> bool:
    """Judged on one sample, whose bits must not depend on the batch."""
    depth, height, width = problem.axes
    for axis in depth, height:
        if axis.step != 1 or axis.phases != 1 or [tap.shift - axis.taps[0].shift for tap in axis.taps] != [0, 1, 2]:
            return False
    if width.phases != 1 or depth.positions * height.positions * width.positions < _WINOGRAD_POSITIONS:
        return False
    _, out_channels, in_channels = problem.channels
    product = out_channels * in_channels * len(width.taps) / 2
    planes = sum(
        len(range(max(-tap.shift, 0), min(problem.x.shape[2] - tap.shift, depth.positions))) for tap in depth.taps
    )
    squares = ceil_div(depth.positions, 2) * ceil_div(height.positions, 2)
    transforms = _TRANSFORM * (out_channels + in_channels)
    return bool(1.1 * 16 * squares * (product + transforms) < 3 * planes * height.positions * product)


def _by_winograd(plan: Plan, problem: _Problem) -> None:
    weight, (depth, height, width), in_channels = problem.weight, problem.axes, problem.channels[2]
    channels, count = problem.out.shape[1], len(width.taps)
    ordered = _ordered_weight(plan, problem, in_channels * count, winograd.COPIES)
    taps = []
    for index, tap in enumerate(itertools.product(depth.taps, height.taps, width.taps)):
        offset = sum(part.place * stride for part, stride in zip(tap, weight.strides[3:], strict=True))
        taps.append((offset, (16 + index // count) * channels * ordered.row_stride + index % count, count))
    reorder = _reorder(problem, taps, ordered)
    transform = winograd.Transform(reorder, channels, in_channels * count)
    plan.run(winograd.transform_weight, transform, channels, ordered.data.size)

    # A square of 2 x 2 outputs reads 4 x 4 inputs, as a kernel of 4 with a stride of 2 would.
    squares = [
        Taps([Tap(0, axis.taps[0].shift + i, i) for i in range(4)], 2, 1, ceil_div(axis.positions, 2))
        for axis in (depth, height)
    ]
    problem, products = problem._replace(axes=[*squares, width]), 16 * len(width.taps)
    cycles = problem.cycles(products)
    layout, part = _units(problem, products, 16, plan.team(cycles))
    convolution, units = _convolution(problem, layout, part, (2, 2, 1), reorder.out)
    (planes, rows, columns), runs = layout.tap_offsets, layout.slab.width.runs
    lines = [(channel * runs + run, slot) for channel in range(in_channels) for run, slot in layout.places[2]]
    job = winograd.Winograd(
        convolution,
        depth.taps[0].shift,
        planes,
        rows,
        layout.width_run,
        len(lines),
        [channel * layout.slab.pitch + column for channel in range(in_channels) for column in columns],
        [line * winograd.stretch_stride(problem.out.element) + slot for line, slot in lines],
    )
    plan.run(winograd.convolve, job, units, cycles, scratch_bytes(*job.scratch_pieces()))
