"""The planners of the norms that run along lines."""

from typing import Any

from fastnorm._ops.common.copy_plan import contiguous, dense, gradient, parameter, zero
from fastnorm._ops.common.line_plan import Layout
from fastnorm._ops.common.rows import Rows
from fastnorm._ops.common.sites import Planes
from fastnorm._ops.common.split_plan import SplitSum
from fastnorm._ops.norm import backward, forward
from fastnorm._ops.norm.backward import Backward
from fastnorm._ops.norm.forward import Forward
from fastnorm._ops.norm.statistics import Formula, most_reductions
from fastnorm._plan.arguments import axes_of, finite
from fastnorm._plan.operand import Operand, Shape, absent, check_like
from fastnorm._plan.plan import Plan, streams
from fastnorm._plan.roles import Input, OptionalInput, Output
from fastnorm._plan.size import larger, smaller
from fastnorm._runtime import tuning
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.memory import Pointer, padded

NO_STATISTIC = absent(FLOAT64)


def check_sizes(expected: Shape, **operands: Operand | None) -> None:
    """Axes of size 1 may come and go."""
    for name, operand in operands.items():
        if operand and [size for size in operand.shape if size != 1] != [size for size in expected if size != 1]:
            raise ValueError(f"{name} has shape {operand.shape}, expected {expected}")


def _formula(centred: bool, alpha: Any, eps: Any) -> Formula:
    return Formula(centred, finite("alpha", alpha), finite("eps", eps, 0))


def run_forward(
    plan: Plan,
    layout: Layout,
    formula: Formula,
    sources: tuple[Rows | Planes, Rows | Planes | None],
    affine: tuple[Operand | None, Operand | None],
    y: Pointer,
    statistics: tuple[Pointer, Pointer] = (NO_STATISTIC, NO_STATISTIC),
    **extras: Any,
) -> None:
    weight, bias = (parameter(plan, operand, y.element) for operand in affine)
    job = Forward(layout.grid, formula, *sources, weight, bias, y, *statistics, streams(layout.nbytes), **extras)
    reductions = most_reductions(has_gx=job.gx is not None and job.total is None)
    layout.run(forward.normalise, job, tuning.Norm.FORWARD_CYCLES_PER_10, reductions)


def plan_norm(
    plan: Plan,
    x: Input,
    gx: OptionalInput,
    weight: OptionalInput,
    bias: OptionalInput,
    out: Output,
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
    check_sizes(layout.sizes, weight=weight, bias=bias)
    y = plan.result("out", out, x.shape, x.element)
    wanted = (1 + centred) * bool(return_stats)
    statistics = [plan.result("", None, layout.statistics_shape, FLOAT64) for _ in range(wanted)]
    if x.size:
        mean, rstd = [NO_STATISTIC] * (2 - wanted) + [statistic.data for statistic in statistics]
        sources = layout.input(x, y), layout.input(gx, y) if gx else None
        run_forward(plan, layout, formula, sources, (weight, bias), layout.output(y, x, gx), (mean, rstd))
    else:
        for statistic in statistics:
            zero(plan, statistic, divisor=0)
    return (y, *statistics) if return_stats else y


def plan_add_norm(
    plan: Plan,
    x: Input,
    residual: Input,
    weight: OptionalInput,
    bias: OptionalInput,
    out: Output,
    out_total: Output,
    *,
    centred: bool,
    eps: Any,
) -> tuple[Operand, Operand]:
    formula = _formula(centred, 1.0, eps)
    layout = Layout(plan, x, axes_of(-1, x.ndim))
    check_like(x, residual=residual)
    check_sizes(layout.sizes, weight=weight, bias=bias)
    y, total = (plan.result("out", given, x.shape, x.element) for given in (out, out_total))
    if x.size:
        sources = layout.input(x, y), layout.input(residual, total)
        y_out, total_out = (layout.output(result, x, residual) for result in (y, total))
        run_forward(plan, layout, formula, sources, (weight, bias), y_out, total=total_out)
    return y, total


def _most_parts(lines: int, elements: int) -> int:
    """Each leaves a row of dweight and dbias, which must stay small beside the input unless many threads need more."""
    for_many = smaller(lines // tuning.Norm.PART_LINES, elements // tuning.Norm.PART_ELEMENTS)
    return larger(smaller(lines // 8, 2), smaller(lines // 16, 4), lines // 64, for_many)


def plan_norm_backward(
    plan: Plan,
    dy: Input,
    x: Input,
    gx: OptionalInput,
    weight: OptionalInput,
    mean: OptionalInput,
    rstd: OptionalInput,
    dsum: OptionalInput,
    out_x: Output,
    out_gx: Output,
    out_weight: Output,
    out_bias: Output,
    *,
    centred: bool,
    alpha: Any,
    axis: Any,
    eps: Any,
    needs: tuple[bool, ...],
) -> tuple[Operand | None, ...]:
    formula = _formula(centred, alpha, eps)
    layout = Layout(plan, x, axes_of(axis, x.ndim), tuning.Norm.LONGEST_IN_BACKWARD_BAND)
    check_like(x, dy=dy, gx=gx, dsum=dsum)
    check_sizes(layout.sizes, weight=weight)
    check_sizes(layout.statistics_shape, mean=mean, rstd=rstd)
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

    sources = layout.input(x, dx), layout.input(gx, dgx) if gx else None
    statistics = [contiguous(plan, given, FLOAT64).data if given else None for given in (mean, rstd)]
    if centred and bool(mean) != bool(rstd):
        missing = plan.temporary(layout.statistics_shape, FLOAT64).data
        wanted = (NO_STATISTIC, missing) if mean else (missing, NO_STATISTIC)
        run_forward(plan, layout, formula, sources, (None, None), absent(x.element), wanted)
        statistics = [given or missing for given in statistics]

    has_sums = bool(dweight or dbias)
    split = SplitSum(plan, layout.units, _most_parts(layout.lines, x.size))
    flushes = has_sums and split.part > tuning.Norm.UNITS_PER_FLUSH
    element, stride = FLOAT64 if flushes else x.element.wide, padded(layout.count, x.element.wide)
    partials = [
        split.partials(dense(plan, total), element, stride=stride).retyped(FLOAT64).data if total else NO_STATISTIC
        for total in (dweight, dbias)
    ]
    dy_source, dsum_source = layout.input(dy, dx), layout.input(dsum, dx) if dsum and dx else None
    dx_out = layout.output(dx, dy, x, gx, dsum) if dx else absent(x.element)
    dgx_out = layout.output(dgx, dy, x, gx) if dgx else absent(gx.element) if gx else None
    job = Backward(
        grid=layout.grid,
        formula=formula,
        x=sources[0],
        gx=sources[1],
        dy=dy_source,
        dsum=dsum_source,
        units=layout.units,
        part=split.part if has_sums else 1,
        weight=parameter(plan, weight, x.element),
        mean=statistics[0] or NO_STATISTIC,
        rstd=statistics[1] or NO_STATISTIC,
        dx=dx_out,
        dgx=dgx_out,
        dweight=partials[0],
        dbias=partials[1],
        streaming=streams(layout.nbytes) if dx else 0,
        flushes=int(flushes),
    )
    reductions = most_reductions(has_gx=gx is not None, is_given=statistics[1] is not None) + 1
    units = split.parts if has_sums else layout.units
    layout.run(backward.differentiate, job, tuning.Norm.BACKWARD_CYCLES_PER_10, reductions, units)
    split.merge()
    return results


def plan_add_norm_backward(
    plan: Plan,
    dy: Input,
    dsum: OptionalInput,
    total: Input,
    weight: OptionalInput,
    out_x: Output,
    out_weight: Output,
    out_bias: Output,
    *,
    centred: bool,
    eps: Any,
    needs: tuple[bool, ...],
) -> tuple[Operand | None, ...]:
    arrays = dy, total, None, weight, None, None, dsum, out_x, None, out_weight, out_bias
    return plan_norm_backward(plan, *arrays, centred=centred, alpha=1.0, axis=-1, eps=eps, needs=needs)
