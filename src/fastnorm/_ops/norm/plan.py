"""The planners of the norms."""

import math
from typing import Any

from fastnorm._ops.common.copy_plan import contiguous, dense, gradient, parameter, zero
from fastnorm._ops.common.line_plan import Layout
from fastnorm._ops.norm import backward, forward
from fastnorm._ops.norm.backward import Backward
from fastnorm._ops.norm.forward import Channels, Forward
from fastnorm._ops.norm.statistics import Formula
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._plan.arguments import axes_of, finite
from fastnorm._plan.operand import Operand, Shape, check_like
from fastnorm._plan.plan import Plan, streams
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.memory import padded, scratch_bytes
from fastnorm._simd.value import ceil_div

_NO_STATISTIC = Operand.null(FLOAT64)
_FORWARD_CYCLES, _BACKWARD_CYCLES = 0.4, 0.8  # for each element
_LONGEST_IN_BACKWARD_BAND = 80  # its three sums for each row crowd the registers
_MOST_CHUNKS = 64


def _check_sizes(expected: Shape, **operands: Operand | None) -> None:
    """Axes of size 1 may come and go."""
    for name, operand in operands.items():
        if operand and [size for size in operand.shape if size != 1] != [size for size in expected if size != 1]:
            raise ValueError(f"{name} has shape {operand.shape}, expected {expected}")


def _formula(centred: bool, alpha: Any, eps: Any) -> Formula:
    return Formula(centred, finite("alpha", alpha), finite("eps", eps, 0))


def _run_forward(
    plan: Plan,
    layout: Layout,
    formula: Formula,
    sources: tuple[Any, Any],
    affine: tuple[Operand | None, Operand | None],
    y: Operand,
    statistics: tuple[Operand, Operand] = (_NO_STATISTIC, _NO_STATISTIC),
    **extras: Any,
) -> None:
    weight, bias = (parameter(plan, operand, y.element) for operand in affine)
    job = Forward(layout.grid, formula, *sources, weight, bias, y, *statistics, streams(layout.nbytes), **extras)
    plan.run(forward.normalise, job, layout.units, layout.cycles(_FORWARD_CYCLES), layout.scratch)


def plan_norm(
    plan: Plan,
    x: Operand,
    gx: Operand | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    out: Operand | None = None,
    *,
    centred: bool,
    alpha: Any,
    axis: Any,
    eps: Any,
    return_stats: bool,
) -> Operand | tuple[Operand, ...]:
    formula = _formula(centred, alpha, eps)
    layout = Layout(plan, x, axes_of(axis, x.ndim))
    check_like(x, gx=gx)
    _check_sizes(layout.sizes, weight=weight, bias=bias)
    y = plan.result("out", out, x.shape, x.element)
    wanted = (1 + centred) * bool(return_stats)
    statistics = [plan.result("", None, layout.statistics_shape, FLOAT64) for _ in range(wanted)]
    if x.size:
        mean, rstd = [_NO_STATISTIC] * (2 - wanted) + statistics
        sources = layout.input(x), layout.input(gx) if gx else None
        _run_forward(plan, layout, formula, sources, (weight, bias), layout.output(y, x, gx), (mean, rstd))
    else:
        for statistic in statistics:
            zero(plan, statistic, divisor=0.0)
    return (y, *statistics) if return_stats else y


def plan_add_norm(
    plan: Plan,
    x: Operand,
    residual: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    out: Operand | None = None,
    out_total: Operand | None = None,
    *,
    centred: bool,
    eps: Any,
) -> tuple[Operand, Operand]:
    formula = _formula(centred, 1.0, eps)
    layout = Layout(plan, x, axes_of(-1, x.ndim))
    check_like(x, residual=residual)
    _check_sizes(layout.sizes, weight=weight, bias=bias)
    y, total = (plan.result("out", given, x.shape, x.element) for given in (out, out_total))
    if x.size:
        sources = layout.input(x), layout.input(residual)
        y_out, total_out = (layout.output(result, x, residual) for result in (y, total))
        _run_forward(plan, layout, formula, sources, (weight, bias), y_out, total=total_out)
    return y, total


def plan_group_norm(
    plan: Plan,
    x: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    out: Operand | None = None,
    *,
    groups: int,
    eps: Any,
) -> Operand:
    formula = _formula(True, 1.0, eps)
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.shape}, expected (N, C, ...)")
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"groups is {groups}, expected a positive divisor of x's {x.shape[1]} channels")
    _check_sizes(x.shape[1:2], weight=weight, bias=bias)
    y = plan.result("out", out, x.shape, x.element)
    if x.size:
        channels = Channels(groups, x.shape[1] // groups, math.prod(x.shape[2:]))
        grouped = x.split_axis(1, groups, channels.each)
        layout = Layout(plan, grouped, tuple(range(2, grouped.ndim)), longest_in_band=0)
        sources = layout.input(grouped), None
        _run_forward(plan, layout, formula, sources, (weight, bias), layout.output(y, x), channels=channels)
    return y


def _chunk(units: int, lines_per_unit: int) -> int:
    """The units that share one float64 row of dweight and dbias, which must stay small beside the input."""
    lines = units * lines_per_unit
    chunks = max(1, min(lines // 8, 2), min(lines // 16, 4), min(lines // 64, _MOST_CHUNKS))
    return int(ceil_div(units, 1 << chunks.bit_length() - 1))


def plan_norm_backward(
    plan: Plan,
    dy: Operand,
    x: Operand,
    gx: Operand | None = None,
    weight: Operand | None = None,
    mean: Operand | None = None,
    rstd: Operand | None = None,
    out_x: Operand | None = None,
    out_gx: Operand | None = None,
    out_weight: Operand | None = None,
    out_bias: Operand | None = None,
    *,
    centred: bool,
    alpha: Any,
    axis: Any,
    eps: Any,
    needs: tuple[bool, ...],
) -> tuple[Operand | None, ...]:
    formula = _formula(centred, alpha, eps)
    layout = Layout(plan, x, axes_of(axis, x.ndim), _LONGEST_IN_BACKWARD_BAND)
    check_like(x, dy=dy, gx=gx)
    _check_sizes(layout.sizes, weight=weight)
    _check_sizes(layout.statistics_shape, mean=mean, rstd=rstd)
    like_weight = (weight.shape, weight.element) if weight else (layout.sizes, x.element)
    dx = gradient(plan, needs[0], out_x, x.shape, x.element)
    dgx = gx and gradient(plan, needs[1], out_gx, x.shape, gx.element)
    dweight, dbias = (
        gradient(plan, needs[-2], out_weight, *like_weight),
        gradient(plan, needs[-1], out_bias, *like_weight),
    )
    results = (dx, dgx, dweight, dbias) if gx else (dx, dweight, dbias)
    if x.size == 0 or not any(results):
        for result in filter(None, results):
            zero(plan, result)
        return results

    sources = layout.input(x), layout.input(gx) if gx else None
    statistics = [given and contiguous(plan, given, FLOAT64) for given in (mean, rstd)]
    if centred and bool(mean) != bool(rstd):
        missing = plan.temporary(layout.statistics_shape, FLOAT64)
        wanted = (_NO_STATISTIC, missing) if mean else (missing, _NO_STATISTIC)
        _run_forward(plan, layout, formula, sources, (None, None), Operand.null(x.element), wanted)
        statistics = [given or missing for given in statistics]

    has_sums = bool(dweight or dbias)
    chunk = _chunk(layout.units, layout.lines // layout.units) if has_sums else 1
    chunks = ceil_div(layout.units, chunk)
    shares = [result and plan.temporary((chunks, layout.count), FLOAT64) for result in (dweight, dbias)]
    dy_source = layout.input(dy)
    dx_out = layout.output(dx, dy, x, gx) if dx else Operand.null(x.element)
    dgx_out = gx and (layout.output(dgx, dy, x, gx) if dgx else Operand.null(gx.element))
    job = Backward(
        grid=layout.grid,
        formula=formula,
        x=sources[0],
        gx=sources[1],
        dy=dy_source,
        units=layout.units,
        chunk=chunk,
        weight=parameter(plan, weight, x.element),
        mean=statistics[0] or _NO_STATISTIC,
        rstd=statistics[1] or _NO_STATISTIC,
        dx=dx_out,
        dgx=dgx_out,
        dweight=shares[0] or _NO_STATISTIC,
        dbias=shares[1] or _NO_STATISTIC,
        streaming=streams(layout.nbytes) if dx else 0,
    )
    scratch = layout.scratch + scratch_bytes(*[(x.element.wide, padded(layout.count, x.element.wide))] * 2 * has_sums)
    plan.run(backward.differentiate, job, chunks, layout.cycles(_BACKWARD_CYCLES), scratch)
    for share, total in zip(shares, (dweight, dbias), strict=True):
        if share and total:
            sum_into(plan, share, [0], dense(plan, total))
    return results
