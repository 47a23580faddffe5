"""Checking a convolution's call, and splitting its gradient into three problems."""

from fastnorm._ops.common.copy_plan import dense, gradient
from fastnorm._ops.conv.gather_plan import convolve
from fastnorm._ops.conv.geometry import Options, geometry
from fastnorm._ops.conv.weight_gradient_plan import correlate
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import Input, OptionalInput, Output


def _batched(operand: Operand) -> Operand:
    return operand if operand.ndim == 5 else operand.expand(0)


def plan_conv(
    plan: Plan,
    x: Input,
    weight: Input,
    bias: OptionalInput,
    out: Output,
    *,
    options: Options,
) -> Operand:
    windows, shape = geometry(x, weight, options)
    if bias and bias.shape != (shape[-4],):
        raise ValueError(f"bias has shape {bias.shape}, expected {(shape[-4],)}")
    y = plan.result("out", out, shape, x.element)
    convolve(plan, _batched(x), weight, bias, _batched(y), windows, options.groups, options.transposed)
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
) -> tuple[Operand | None, ...]:
    windows, shape = geometry(x, weight, options)
    if dy.shape != shape:
        raise ValueError(f"dy has shape {dy.shape}, expected {shape}")
    dx = gradient(plan, needs[0], out_x, x.shape, x.element)
    dweight = gradient(plan, needs[1], out_weight, weight.shape, weight.element)
    dbias = gradient(plan, needs[2], out_bias, (shape[-4],), weight.element)
    dy, x = _batched(dy), _batched(x)
    if dx:
        convolve(plan, dy, weight, None, _batched(dx), windows, options.groups, not options.transposed)
    if dweight:
        small, large = (x, dy) if options.transposed else (dy, x)
        correlate(plan, small, large, dweight, windows, options.groups)
    if dbias:
        sum_into(plan, dy, (0, 2, 3, 4), dense(plan, dbias))
    return dx, dweight, dbias
