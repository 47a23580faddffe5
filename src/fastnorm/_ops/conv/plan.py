"""Checking a convolution's call, and splitting its gradient into three problems."""

from fastnorm._ops.common.copy_plan import dense, gradient
from fastnorm._ops.conv.gather_plan import convolve
from fastnorm._ops.conv.geometry import Options, geometry
from fastnorm._ops.conv.weight_gradient_plan import correlate
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan


def _batched(operand: Operand) -> Operand:
    return operand if operand.ndim == 5 else operand.expand(0)


def plan_conv(
    plan: Plan,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    out: Operand | None = None,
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
    dy: Operand,
    x: Operand,
    weight: Operand,
    out_x: Operand | None = None,
    out_weight: Operand | None = None,
    out_bias: Operand | None = None,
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
