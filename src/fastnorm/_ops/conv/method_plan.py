"""Choosing how to convolve, by the estimated cycles of each way.

A convolution is judged on a usual batch instead of the real one, since a sample's bits must not depend on the others.
"""

import math
from collections.abc import Sequence
from functools import partial

from fastnorm._ops.common.copy_plan import dense, zero
from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.conv.channels.filter_plan import KeptLayouts
from fastnorm._ops.conv.channels.forward_plan import ChannelMethod
from fastnorm._ops.conv.channels.gradient_plan import correlate_by_channels
from fastnorm._ops.conv.minimal_filters import F2, F4
from fastnorm._ops.conv.positions.gather_plan import convolve_by_positions, position_cycles
from fastnorm._ops.conv.positions.planes_plan import convolve_by_planes, plane_cycles, suits_planes
from fastnorm._ops.conv.positions.weight_gradient_plan import correlate_by_positions
from fastnorm._ops.conv.problem_plan import Problem, fill_without_sums, has_channels_last
from fastnorm._ops.conv.taps_plan import Reach, Window, tap_count
from fastnorm._plan.blocks import cheapest
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan
from fastnorm._plan.size import smaller
from fastnorm._runtime import tuning
from fastnorm._runtime.tuning import ConvChannels
from fastnorm._simd.element import Element
from fastnorm._simd.value import round_up


def convolve(plan: Plan, problem: Problem, may_transform: bool, kept: KeptLayouts | None = None) -> None:
    """From the large side to the small one, or `transposed`, from the small to the large."""
    if problem.out.size == 0:
        return
    if problem.x.size == 0 or tap_count(problem.reaches()) == 0:
        fill_without_sums(plan, problem)
        return
    # F(4, 3) rounds the filter itself, and so is left to a filter that was packed for inference.
    most_outputs = 1 if not may_transform else F4.size if kept else F2.size
    methods = [ChannelMethod(problem, form) for form in ChannelMethod.forms(problem, most_outputs)]
    samples = 1 if kept else ConvChannels.USUAL_BATCH
    by_positions = partial(convolve_by_positions, plan, problem, may_transform)
    ways = [(position_cycles(problem, samples, may_transform), by_positions)]
    if suits_planes(problem):
        ways.append((plane_cycles(problem, samples), partial(convolve_by_planes, plan, problem)))
    ways += [(method.cycles(samples, bool(kept)), partial(method.run, plan, kept)) for method in methods]
    (choice,) = cheapest((cost, [index]) for index, (cost, _) in enumerate(ways))
    _, run = ways[choice]
    run()


def correlate(
    plan: Plan, small: Operand, large: Operand, result: Operand, windows: Sequence[Window], groups: int
) -> None:
    """The weight's gradient."""
    if result.size == 0 or small.size == 0 or large.size == 0:
        zero(plan, result)
        return
    wide = (small.element if small.element.size > large.element.size else large.element).wide
    method = correlate_by_channels if _suits_channels(small, large, windows, groups, wide) else correlate_by_positions
    method(plan, small, large, dense(plan, result), windows, groups, wide)


def _suits_channels(small: Operand, large: Operand, windows: Sequence[Window], groups: int, wide: Element) -> bool:
    """Vectors along positions cost more to fill and to fold, but no channel count leaves their lanes idle."""
    sizes = zip(windows, large.shape[2:], small.shape[2:], strict=True)
    axes = [Reach.of(*each, transposed=False) for each in sizes]
    if any(
        max(window.stride, window.dilation) > ConvChannels.MOST_SPAN or window.padding > ConvChannels.MOST_SPAN
        for window in windows
    ):
        return False
    smalls, larges = small.shape[1] // groups, large.shape[1] // groups
    if groups > 1 and (smalls, larges) == (1, 1):
        return has_channels_last(small) or has_channels_last(large) or groups >= wide.lanes
    by_channels = round_up(smalls, panel_width(wide)) * math.prod(window.kernel for window in windows)
    if not has_channels_last(large):
        by_channels += 2 * ConvChannels.TURN * math.prod(window.stride for window in windows)
    percent = 2 * tuning.Conv.DOT_PERCENT if has_channels_last(large) else tuning.Conv.DOT_PERCENT
    copies = axes[0].hop * axes[1].hop * axes[2].number * smaller(axes[2].hop, 2)  # a stride loads twice the vectors
    return 100 * by_channels <= percent * smalls * tap_count(axes) + 200 * tuning.Conv.COPY * copies
