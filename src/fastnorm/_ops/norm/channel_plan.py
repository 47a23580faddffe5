"""The planners of the group norm and the batch norm."""

import math
from typing import Any

from fastnorm._ops.common.copy_plan import contiguous, copy, parameter, zero
from fastnorm._ops.common.line_plan import Layout
from fastnorm._ops.norm.channel_forward import ChannelForward, normalise_channels
from fastnorm._ops.norm.channel_statistics import Statistics
from fastnorm._ops.norm.forward import Channels
from fastnorm._ops.norm.plan import NO_STATISTIC, check_sizes, run_forward
from fastnorm._ops.norm.statistics import Formula
from fastnorm._ops.norm.steps_plan import ChannelLayout, has_channels_last
from fastnorm._plan.arguments import finite
from fastnorm._plan.operand import Operand, Shape, result_axes
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import Input, OptionalInput, Output
from fastnorm._simd.element import FLOAT64


def _statistics_shape(x: Operand, groups: int | None) -> Shape:
    """Without `groups`, that of a batch norm."""
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.shape}, expected (N, C, ...)")
    if groups is None:
        return x.shape[1:2]
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"groups is {groups}, expected a positive divisor of x's {x.shape[1]} channels")
    return x.shape[0], groups


def _statistics(
    plan: Plan, groups: int | None, mean: Operand | None = None, spread: Operand | None = None
) -> Statistics:
    arrays = (contiguous(plan, array, FLOAT64).data if array else NO_STATISTIC for array in (mean, spread))
    return Statistics(next(arrays), next(arrays), int(groups is None))


def _normalise_rows(
    plan: Plan,
    x: Operand,
    groups: int,
    affine: tuple[Operand | None, Operand | None],
    y: Operand,
    wanted: Statistics,
    eps: float,
) -> None:
    """With channels first, a group is a row like any other."""
    each = x.shape[1] // groups
    grouped, channels = x.split_axis(1, groups, each), Channels(groups, each, math.prod(x.shape[2:]))
    layout = Layout(plan, grouped, tuple(range(2, grouped.ndim)), longest_in_band=0)
    sources, statistics = (layout.input(grouped), None), (wanted.mean, wanted.spread)
    run_forward(
        plan, layout, Formula(True, 1.0, eps), sources, affine, layout.output(y, x), statistics, channels=channels
    )


def plan_channel_norm(
    plan: Plan,
    x: Input,
    weight: OptionalInput,
    bias: OptionalInput,
    mean: OptionalInput,
    var: OptionalInput,
    out: Output,
    *,
    groups: int | None,
    eps: Any,
    order: str,
    return_stats: bool,
) -> Operand | tuple[Operand, ...]:
    """Without `groups`, a batch norm."""
    eps, shape = finite("eps", eps, 0), _statistics_shape(x, groups)
    check_sizes(x.shape[1:2], weight=weight, bias=bias, mean=mean, var=var)
    if bool(mean) != bool(var):
        raise ValueError(f"{'var' if mean else 'mean'} is None, expected both mean and var, or neither")
    y = plan.result("out", out, x.shape, x.element, result_axes(order, x))
    statistics = [plan.result("", None, shape, FLOAT64) for _ in range(2 * return_stats)]
    for statistic, known in zip(statistics, (mean, var), strict=False):
        if known:
            copy(plan, contiguous(plan, known).view(shape), statistic)
        elif not x.size:
            zero(plan, statistic, divisor=0)
    wanted = _statistics(plan, groups, *(() if mean else statistics))
    if x.size and groups and not has_channels_last(x):
        _normalise_rows(plan, x, groups, (weight, bias), y, wanted, eps)
    elif x.size:
        layout = ChannelLayout(plan, x, groups)
        steps = layout.steps((x,), _statistics(plan, groups, mean, var), eps, needs_sums=not mean)
        weights, biases = (parameter(plan, array, x.element) for array in (weight, bias))
        job = ChannelForward(steps, weights, biases, layout.output(y, x), wanted, layout.streaming)
        layout.run(normalise_channels, job)
    return (y, *statistics) if return_stats else y
