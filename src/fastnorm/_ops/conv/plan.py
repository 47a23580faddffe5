"""Checking a convolution's call, and splitting its gradient into three problems."""

from typing import Any, NamedTuple

from fastnorm._ops.common.copy_plan import dense, gradient
from fastnorm._ops.common.epilogue import activation_code
from fastnorm._ops.conv.channels.filter_plan import FilterLayout, KeptLayouts
from fastnorm._ops.conv.geometry import Options, geometry
from fastnorm._ops.conv.method_plan import convolve, correlate
from fastnorm._ops.conv.problem_plan import Problem
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._plan.operand import Operand, result_axes
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import Input, OptionalInput, Output


class Packed(NamedTuple):
    """What a `PackedFilter` says of itself."""

    groups: int
    transposed: bool
    layouts: tuple[FilterLayout, ...]


def _in_3d(operand: Operand, rank: int) -> Operand:
    """With a batch axis, and with dummies before its own spatial axes."""
    operand = operand if operand.ndim == rank + 2 else operand.expand(0)
    for _ in range(3 - rank):
        operand = operand.expand(2)
    return operand


def _check_meaning(packed: Packed | None, options: Options) -> None:
    if packed and packed.transposed != options.transposed:
        raise ValueError(f"weight was packed with transposed={packed.transposed}, expected {options.transposed}")
    if packed and packed.groups != options.groups:
        raise ValueError(f"groups is {options.groups}, expected the {packed.groups} that weight was packed with")


def problem_of(
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    residual: Operand | None,
    y: Operand,
    options: Options,
    activation: Any,
) -> Problem:
    """Of arrays that fit each other."""
    (windows, shape), rank, code = geometry(x, weight, options), options.rank, activation_code(activation)
    x, weight, y = (_in_3d(operand, rank) for operand in (x, weight, y))
    residual = residual and _in_3d(residual.broadcast_to(shape), rank)
    return Problem(x, weight, y, windows, options.groups, options.transposed, bias, residual, code)


def plan_conv(
    plan: Plan,
    x: Input,
    weight: Input,
    bias: OptionalInput,
    residual: OptionalInput,
    out: Output,
    layout_0: OptionalInput,
    layout_1: OptionalInput,
    layout_2: OptionalInput,
    layout_3: OptionalInput,
    *,
    options: Options,
    activation: Any,
    packed: Packed | None,
) -> Operand:
    _check_meaning(packed, options)
    (_, shape), rank = geometry(x, weight, options), options.rank
    if bias and bias.shape != (shape[-1 - rank],):
        raise ValueError(f"bias has shape {bias.shape}, expected {(shape[-1 - rank],)}")
    if residual and not residual.broadcasts_to(shape):
        raise ValueError(f"residual has shape {residual.shape}, expected one that broadcasts to {shape}")
    y = plan.result("out", out, shape, x.element, result_axes(options.order, x))
    kept = KeptLayouts(packed.layouts, (layout_0, layout_1, layout_2, layout_3)) if packed else None
    convolve(plan, problem_of(x, weight, bias, residual, y, options, activation), options.may_transform, kept)
    return y


def plan_conv_backward(
    plan: Plan,
    dy: Input,
    x: Input,
    weight: Input,
    out_x: Output,
    out_weight: Output,
    out_bias: Output,
    *,
    options: Options,
    needs: tuple[bool, ...],
    packed: Packed | None,
) -> tuple[Operand | None, ...]:
    _check_meaning(packed, options)
    (windows, shape), rank = geometry(x, weight, options), options.rank
    axes, may_transform = result_axes(options.order, x), options.may_transform
    if dy.shape != shape:
        raise ValueError(f"dy has shape {dy.shape}, expected {shape}")
    dx = plan.result("out", out_x, x.shape, x.element, axes) if needs[0] else None
    dweight = gradient(plan, needs[1], out_weight, weight.shape, weight.element)
    dbias = gradient(plan, needs[2], out_bias, (shape[-1 - rank],), weight.element)
    dy, x, weight = (_in_3d(operand, rank) for operand in (dy, x, weight))
    if dx:
        convolve(
            plan, Problem(dy, weight, _in_3d(dx, rank), windows, options.groups, not options.transposed), may_transform
        )
    if dweight:
        small, large = (x, dy) if options.transposed else (dy, x)
        correlate(plan, small, large, _in_3d(dweight, rank), windows, options.groups)
    if dbias:
        sum_into(plan, dy, (0, 2, 3, 4), dense(plan, dbias))
    return dx, dweight, dbias
