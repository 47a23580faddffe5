"""The planners of the group norm and the batch norm."""

import math
from typing import Any

from fastnorm._ops.common.copy_plan import contiguous, copy, dense, gradient, parameter, zero
from fastnorm._ops.common.line_plan import Layout
from fastnorm._ops.common.split_plan import SplitSum
from fastnorm._ops.norm.channel_backward import ChannelBackward, differentiate_channels
from fastnorm._ops.norm.channel_forward import Activation, ChannelForward, normalise_channels
from fastnorm._ops.norm.channel_statistics import Statistics
from fastnorm._ops.norm.forward import Channels
from fastnorm._ops.norm.patches import Volume
from fastnorm._ops.norm.plan import NO_STATISTIC, check_sizes, run_forward
from fastnorm._ops.norm.statistics import Formula
from fastnorm._ops.norm.steps_plan import ChannelLayout, has_channels_last
from fastnorm._plan.arguments import finite
from fastnorm._plan.operand import Operand, Shape, absent, check_like, result_axes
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
    activation: Activation | None,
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
    if x.size and groups and not activation and not has_channels_last(x):
        _normalise_rows(plan, x, groups, (weight, bias), y, wanted, eps)
    elif x.size:
        layout = ChannelLayout(plan, x, groups)
        steps = layout.steps((x,), _statistics(plan, groups, mean, var), eps, needs_sums=not mean)
        weights, biases = (parameter(plan, array, x.element) for array in (weight, bias))
        job = ChannelForward(steps, weights, biases, layout.output(y, x), wanted, layout.streaming, activation)
        layout.run(normalise_channels, job)
    return (y, *statistics) if return_stats else y


def plan_channel_norm_backward(
    plan: Plan,
    dy: Input,
    x: Input,
    weight: OptionalInput,
    mean: OptionalInput,
    rstd: OptionalInput,
    var: OptionalInput,
    out_x: Output,
    out_weight: Output,
    out_bias: Output,
    *,
    groups: int | None,
    training: bool,
    eps: Any,
    order: str,
    needs: tuple[bool, ...],
) -> tuple[Operand | None, ...]:
    """A group norm may bring `rstd`, and a batch norm, which has no `groups`, `var`."""
    eps, shape, axes = finite("eps", eps, 0), _statistics_shape(x, groups), result_axes(order, x)
    check_like(x, dy=dy)
    check_sizes(x.shape[1:2], weight=weight)
    check_sizes(shape, mean=mean, rstd=rstd, var=var)
    if not training and not (mean and var):
        raise ValueError(f"{'var' if mean else 'mean'} is None, expected both mean and var when training is False")
    like_weight = (weight.shape, weight.element) if weight else (x.shape[1:2], x.element)
    dx = plan.result("out", out_x, x.shape, x.element, axes) if needs[0] else None
    totals = gradient(plan, needs[1], out_weight, *like_weight), gradient(plan, needs[2], out_bias, *like_weight)
    if x.size == 0 or not any(needs):
        for result in filter(None, (dx, *totals)):
            zero(plan, result)
        return dx, *totals

    layout = ChannelLayout(plan, x, groups)
    steps = layout.steps((x, dy), _statistics(plan, groups, mean, rstd or var), eps, training or any(totals))
    split = SplitSum.of_each(plan, layout.samples)
    dweight, dbias = (split.partials(dense(plan, total), FLOAT64).data if total else NO_STATISTIC for total in totals)
    dx_out = layout.output(dx, dy, x) if dx else Volume(absent(x.element), 0, 0, 0)
    job = ChannelBackward(
        steps, parameter(plan, weight, x.element), dx_out, dweight, dbias, int(training), layout.streaming
    )
    layout.run(differentiate_channels, job, maps=bool(dx))
    split.merge()
    return dx, *totals
