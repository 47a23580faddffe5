"""The planner of a convolution: a method, boxes that fit the caches, and units that keep all threads busy."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.common.copy_plan import contiguous, dense, parameter
from fastnorm._ops.common.layout_plan import walk_of
from fastnorm._ops.common.matrices import Block, panel_vectors
from fastnorm._ops.conv.error_bound import Gauge
from fastnorm._ops.conv.positions import gather, winograd
from fastnorm._ops.conv.positions.gather import Convolution, Gather, Reorder
from fastnorm._ops.conv.positions.output import Phases, Volumes
from fastnorm._ops.conv.positions.slab import Axis
from fastnorm._ops.conv.positions.slab_plan import SlabLayout, long_axes_last, reordered, sheet_block, term_offsets
from fastnorm._ops.conv.positions.terms import Placement
from fastnorm._ops.conv.problem_plan import Problem, by_group, fill_without_sums, has_channels_last, with_cache_misses
from fastnorm._ops.conv.taps_plan import Reach, cropped, tap_count
from fastnorm._ops.gemm import tile
from fastnorm._plan.blocks import cheapest, even_block, up_to
from fastnorm._plan.operand import Operand, Shape, Table, absent
from fastnorm._plan.plan import Plan, memory_cycles, planned
from fastnorm._plan.size import larger, smaller
from fastnorm._runtime import target
from fastnorm._runtime.tuning import Conv
from fastnorm._simd.element import INDEX
from fastnorm._simd.memory import Pointer, padded
from fastnorm._simd.value import Int, ceil_div


class _Task(NamedTuple):
    x: Operand
    weight: Operand  # (group, output channel, input channel, *taps)
    out: Operand
    axes: list[Reach]
    epilogue: tuple[Pointer, Pointer, int]  # the bias, the residual and the activation

    @property
    def channels(self) -> tuple[int, ...]:
        """The groups, and the output and the input channels of each."""
        return self.weight.shape[:3]

    @property
    def whole(self) -> Shape:
        return self.x.shape[0], *(axis.positions for axis in self.axes)

    def cycles(self, products: int) -> int:
        """Given the multiplications for one position, one output channel and one input channel."""
        arithmetic = math.prod(self.whole) * math.prod(self.channels) * products // (2 * self.out.element.lanes)
        return arithmetic + memory_cycles(3 * self.x.nbytes + 2 * self.out.nbytes)


def _task(problem: Problem, out: Operand, epilogue: tuple[Pointer, Pointer, int]) -> _Task:
    order, reaches = long_axes_last(out), problem.reaches()
    x, weight, out = reordered(order, problem.x, problem.weight, out)
    axes = [reaches[axis] for axis in order]
    return _Task(x, by_group(cropped(weight, axes), problem.groups, problem.transposed), out, axes, epilogue)


def position_cycles(problem: Problem, samples: int, may_transform: bool) -> int:
    """For this many samples on one thread."""
    nothing = absent(INDEX)
    task = _task(problem, problem.out, (nothing, nothing, 0))
    task = task._replace(x=task.x.view((samples, *task.x.shape[1:]), task.x.strides))
    work, weights = _Work(tap_count(task.axes), 0, Conv.SHEET), 2 * task.weight.size
    if may_transform and _suits_winograd(task):
        task, work = _in_squares(task)
    elif _has_three_taps(task.axes[0]):
        work = work._replace(products=work.products * _planes_met(task) // (3 * task.axes[0].positions))
    whole, wide = task.whole, problem.out.element.wide
    together, height, width = sheet_block(whole, Conv.SHEET // 2, wide.lanes)
    block = together, smaller(whole[1], 4), height, width
    layout = SlabLayout(task.x, task.axes, block, wide, work.most_gap * (whole[3] > wide.lanes))
    # A low tile is bound by its loads, unless the phases of a transposed convolution share them.
    rows = task.channels[1] if problem.transposed else larger(task.channels[1], tile.ROWS // 2)
    cycles = problem.groups * _unit_cost(task, work, layout, rows) * math.prod(whole) // math.prod(block)
    # Where a row of the input or of the output is not contiguous, its elements go one at a time.
    step = task.x.strides[4] * task.axes[2].hop
    gathered = (step != 1) * (step != 2) * task.x.size
    scattered = has_channels_last(problem.out) * samples * task.out.size // task.out.shape[0]
    shuffled = (step == 2) * Conv.SHUFFLE * task.x.size
    return cycles + weights + shuffled + Conv.GATHER * (gathered + scattered)


def convolve_by_positions(plan: Plan, problem: Problem, may_transform: bool) -> None:
    result, residual = problem.out, problem.residual
    out = result if not residual and result.transpose(range(1, 5)).is_contiguous else dense(plan, result)
    reaches = problem.reaches()
    has_gaps = any(axis.leaders < axis.phases for axis in reaches)
    if has_gaps:
        fill_without_sums(plan, problem._replace(out=out))
    if residual and not has_gaps and residual.is_contiguous and residual.element is out.element:
        plan.in_place.add((out.base, residual.base))
    beside = contiguous(plan, residual).data if residual else absent(out.element)
    task = _task(problem, out, (parameter(plan, problem.bias, out.element), beside, problem.activation))
    (_by_winograd if may_transform and _suits_winograd(task) else _by_gathering)(plan, task)


class _Work(NamedTuple):
    """What a method does for one position."""

    products: int  # for one output channel and one input channel
    transforms: int  # of one input channel
    most_gap: int  # that it can take between the slots of two width taps


def _unit_cost(task: _Task, work: _Work, layout: SlabLayout, channel_block: int) -> int:
    """In cycles."""
    wide, in_channels, (_, depth, height, _) = task.out.element.wide, task.channels[2], layout.block
    vectors = ceil_div(height * layout.row - layout.gap, wide.lanes)
    halves = 2 * vectors + Conv.LOW_TILE * (vectors % panel_vectors() == 1) + Conv.WEIGHTS
    phases = math.prod(axis.leaders for axis in task.axes)
    plane = channel_block * (halves * in_channels * work.products // 4 + phases * Conv.WRITE * vectors)
    plane += phases * Conv.START + work.transforms * Conv.TRANSFORM * vectors * in_channels * layout.runs[2]
    slab_bytes = in_channels * layout.pitch * wide.size
    cycles = depth * plane + Conv.COPY * slab_bytes // target.current.vector_bytes
    return with_cache_misses(cycles, slab_bytes)


def _layouts(task: _Task, work: _Work, threads: int) -> Iterator[tuple[Shape, int]]:
    """Blocks of positions, each with the gaps of its slab."""
    whole, lanes, taps = task.whole, task.out.element.lanes, task.axes[2].number
    shares = (2, 4, 5, 8, 12, 18, 24) if threads > Conv.FEW_THREADS else (4, 8, 12, 18, 24)
    sizes = up_to((Conv.SHEET * share // shares[-1] for share in shares), whole[0] * whole[2] * whole[3])
    sheets = [sheet_block(whole, size, lanes) for size in reversed(list(sizes))]
    if taps > Conv.LONG_FILTER:  # a lone row wastes no sums on its gap
        sheets.append((1, 1, sheets[0][2]))
    deepest = smaller(whole[1], Conv.MOST_PLANES)
    halvings = range(len(list(up_to((2**power for power in itertools.count()), deepest))))
    depths = [even_block(whole[1], larger(1, deepest // 2**power)) for power in halvings]
    has_gaps = (taps > 1) & ((whole[3] > lanes) | (taps > Conv.LONG_FILTER))
    for (samples, height, width), depth in itertools.product(sheets, depths):
        for most_gap in [0, work.most_gap] if has_gaps else [0]:
            yield (samples, depth, height, width), most_gap


def _units(plan: Plan, task: _Task, work: _Work) -> tuple[SlabLayout, int]:
    """The slab and the output channels of a unit, for which the team ends soonest."""
    wide, (groups, out_channels, _) = task.out.element.wide, task.channels
    team = plan.team(task.cycles(work.products))
    ways = [larger(1, 2 * team // 2**power) for power in range((2 * plan.threads).bit_length()) if team > 1]
    channel_blocks = [out_channels, *(even_block(out_channels, ceil_div(out_channels, n), tile.ROWS) for n in ways)]

    def candidates() -> Iterator[tuple[int, Shape]]:
        for block, most_gap in _layouts(task, work, plan.threads):
            layout = SlabLayout(task.x, task.axes, block, wide, most_gap)
            boxes = groups * math.prod(map(ceil_div, task.whole, block))
            for channels in channel_blocks:
                turns = ceil_div(boxes * ceil_div(out_channels, channels), team)
                percent = 100 * turns + Conv.STRAGGLE_PERCENT * (team > 1)
                yield percent * _unit_cost(task, work, layout, channels), (*block, most_gap, channels)

    *block, most_gap, channels = cheapest(candidates())
    return SlabLayout(task.x, task.axes, tuple(block), wide, most_gap), channels


def _ordered_weight(plan: Plan, task: _Task, terms: int, copies: int = 1) -> Block:
    wide = task.out.element.wide
    ordered = plan.temporary((copies * task.out.shape[1], padded(terms, wide)), wide)
    return Block(ordered.data, ordered.shape[1])


def _convolution(
    task: _Task, layout: SlabLayout, channel_block: int, phases: Sequence[int], weight: Block
) -> tuple[Convolution, Int]:
    """The job's common part, and its units."""
    (groups, out_channels, in_channels), out = task.channels, task.out
    depth, height, width = map(Phases, out.shape[2:], phases)
    output = Volumes(out.data, out.strides[0], depth, height, width, *task.epilogue)
    chunk = even_block(channel_block, Conv.CHUNK, tile.ROWS)
    job = Convolution(
        layout.slab, layout.boxes, output, weight, groups, in_channels, out_channels, channel_block, chunk
    )
    return job, groups * layout.boxes.total * ceil_div(out_channels, channel_block)


def _by_gathering(plan: Plan, task: _Task) -> None:
    weight, taps, in_channels = task.weight, tap_count(task.axes), task.channels[2]
    layout, channel_block = _units(plan, task, _Work(taps, 0, Conv.SHEET))
    placements = tuple(
        placement._replace(weight_stride=stride)
        for placement, stride in zip(layout.placements, weight.strides[3:], strict=True)
    )
    tap_table = plan.temporary((taps, 3), INDEX)
    offsets = term_offsets(plan, placements, in_channels, layout.pitch, tap_table)
    ordered = _ordered_weight(plan, task, in_channels * taps)
    reorder = Reorder(weight.data, walk_of(weight, 0, 2), in_channels, weight.strides[2], taps, tap_table.data, ordered)
    plan.run(gather.reorder_weight, reorder, task.out.shape[1], 2 * weight.size)
    convolution, units = _convolution(task, layout, channel_block, [axis.phases for axis in task.axes], ordered)
    plan.run(gather.convolve, Gather(convolution, offsets), units, task.cycles(taps))


def _has_three_taps(axis: Reach) -> bool:
    return (axis.hop, axis.phases, axis.dilation, axis.number) == (1, 1, 1, 3)


def _planes_met(task: _Task) -> int:
    """By the three taps in depth of all positions. Those that meet the padding are skipped."""
    depth = task.axes[0]
    shifts = [depth.offset + tap for tap in range(3)]
    return sum(smaller(task.x.shape[2] - shift, depth.positions) - larger(-shift, 0) for shift in shifts)


def _suits_winograd(task: _Task) -> bool:
    """Judged on one sample, whose bits must not depend on the batch."""
    depth, height, width = task.axes
    if not (_has_three_taps(depth) and _has_three_taps(height)):
        return False
    if width.phases != 1 or depth.positions * height.positions * width.positions < Conv.WINOGRAD_POSITIONS:
        return False
    _, out_channels, in_channels = task.channels
    products, transforms = out_channels * in_channels * width.number, 2 * Conv.TRANSFORM * (out_channels + in_channels)
    squares = ceil_div(depth.positions, 2) * ceil_div(height.positions, 2)
    direct = 3 * _planes_met(task) * height.positions * products
    return Conv.WINOGRAD_PERCENT * 16 * squares * (products + transforms) < 100 * direct


def _in_squares(task: _Task) -> tuple[_Task, _Work]:
    """A square of 2 x 2 outputs reads 4 x 4 inputs, as a kernel of 4 with a stride of 2 would."""
    *others, width = task.axes
    squares = [Reach(4, ceil_div(axis.positions, 2), axis.offset, hop=2) for axis in others]
    work = _Work(16 * width.number, 16, task.out.element.lanes // larger(1, width.number - 1))
    return task._replace(axes=[*squares, width]), work


def _by_winograd(plan: Plan, task: _Task) -> None:
    weight, width, in_channels = task.weight, task.axes[2], task.channels[2]
    channels, terms = task.out.shape[1], in_channels * width.number
    ordered = _ordered_weight(plan, task, terms, winograd.COPIES)
    gauges = Block(plan.temporary((len(Gauge._fields), channels), task.out.element.wide).data, channels)
    transform = winograd.Transform(
        weight.data, walk_of(weight, 0, 2), channels, in_channels, width.number, weight.strides[2:], ordered, gauges
    )
    plan.run(winograd.transform_weight, transform, channels, winograd.COPIES * channels * terms)

    task, work = _in_squares(task)
    layout, channel_block = _units(plan, task, work)
    convolution, units = _convolution(task, layout, channel_block, (2, 2, 1), ordered)
    in_depth, in_height, in_width = layout.placements
    lone = Placement(Axis(1, 0, Reach(1, 1).taps, 1, 0), 0, 0)
    stretch = winograd.stretch_stride(task.out.element)
    planes, rows = (
        Table([planned(tap % 2 * placement.run_stride + tap // 2 * placement.slot_stride) for tap in range(4)])
        for placement in (in_depth, in_height)
    )
    job = winograd.Winograd(
        convolution=convolution,
        gauges=gauges,
        planes=planes,
        rows=rows,
        width_run=layout.width_run,
        terms=terms,
        slab_offsets=term_offsets(plan, (lone, lone, in_width), in_channels, layout.pitch),
        offsets=term_offsets(
            plan, (lone, lone, in_width._replace(run_stride=stretch)), in_channels, layout.runs[2] * stretch
        ),
    )
    plan.run(winograd.convolve, job, units, task.cycles(work.products))
