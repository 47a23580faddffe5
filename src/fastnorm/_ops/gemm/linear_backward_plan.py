"""Planning the gradients of a linear layer: two products, of which the second also sums dy."""

from fastnorm._ops.common.copy_plan import dense, gradient
from fastnorm._ops.gemm.matmul_plan import gradient_product
from fastnorm._ops.gemm.route_plan import Factors
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import Input, Output


def plan_linear_backward(
    plan: Plan,
    dy: Input,
    x: Input,
    weight: Input,
    out_x: Output,
    out_weight: Output,
    out_bias: Output,
    *,
    needs: tuple[bool, ...],
) -> tuple[Operand | None, ...]:
    if weight.ndim != 2:
        raise ValueError(f"weight has shape {weight.shape}, expected (out_features, in_features)")
    features, depth = weight.shape
    if x.shape[-1:] != (depth,):
        raise ValueError(f"x has shape {x.shape}, expected (..., {depth}) for a weight of shape {weight.shape}")
    if dy.shape != (*x.shape[:-1], features):
        raise ValueError(f"dy has shape {dy.shape}, expected {(*x.shape[:-1], features)}")
    dx = gradient(plan, needs[0], out_x, x.shape, x.element)
    dweight = gradient(plan, needs[1], out_weight, weight.shape, weight.element)
    dbias = gradient(plan, needs[2], out_bias, (features,), weight.element)
    if x.ndim == 1:
        dy, x = dy.expand(0), x.expand(0)
    sums = dbias and dense(plan, dbias)
    if dweight:
        gradient_product(plan, Factors(dy.swap_last(), x, item_axes=0), dweight, sums)
    elif sums:
        sum_into(plan, dy, range(dy.ndim - 1), sums)
    if dx:  # last, since the layer before reads it next
        gradient_product(plan, Factors(dy, weight.broadcast_to(dy.shape[:-2] + weight.shape), dy.ndim - 2), dx)
    return dx, dweight, dbias
