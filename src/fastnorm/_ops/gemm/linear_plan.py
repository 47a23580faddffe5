"""Planning a linear layer with its bias, activation and residual."""

from typing import Any

from fastnorm._ops.common.copy_plan import contiguous, copy, dense, parameter, zero
from fastnorm._ops.common.epilogue import Epilogue, activation_code
from fastnorm._ops.common.layout_plan import walk_of
from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.gemm.plan import gemm
from fastnorm._ops.gemm.route_plan import Factors
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import Input, OptionalInput, Output
from fastnorm._simd.element import Element
from fastnorm._simd.value import ceil_div


def _repacked(plan: Plan, panels: Operand, element: Element) -> Operand:
    """Panels of the width that a tile of `element` has: float64's are half as wide as the other types'."""
    count, depth, width = panels.shape
    new_width = panel_width(element)
    repacked = plan.temporary((ceil_div(count * width, new_width), depth, new_width), element.wide)
    if new_width < width:
        copy(plan, panels.split_axis(2, 2, new_width), repacked.split_axis(0, count, 2).transpose([0, 2, 1, 3]))
    else:
        for half in 0, 1:
            shape = (count + 1 - half) // 2, depth, width
            source = panels.view(shape, (2 * depth * width, width, 1), half * depth * width)
            copy(plan, source, repacked.view(shape, repacked.strides, half * width))
    return repacked


def plan_linear(
    plan: Plan,
    x: Input,
    weight: Input,
    bias: OptionalInput,
    residual: OptionalInput,
    out: Output,
    *,
    packed_features: int | None,
    activation: Any,
) -> Operand:
    code = activation_code(activation)
    if packed_features is None and weight.ndim != 2:
        raise ValueError(f"weight has shape {weight.shape}, expected (out_features, in_features)")
    features, depth = weight.shape[0] if packed_features is None else packed_features, weight.shape[1]
    if x.shape[-1:] != (depth,):
        raise ValueError(f"x has shape {x.shape}, expected (..., {depth}) for a weight of shape {(features, depth)}")
    shape = (*x.shape[:-1], features)
    if bias and not bias.broadcasts_to((1,) * bias.ndim + (features,)):
        raise ValueError(f"bias has shape {bias.shape}, expected {(features,)}")
    if residual and not residual.broadcasts_to(shape):
        raise ValueError(f"residual has shape {residual.shape}, expected one that broadcasts to {shape}")
    y = plan.result("out", out, shape, x.element)
    if y.size == 0:
        return y

    if depth == 0:  # as one term of zeros, the bias and the rest still apply
        depth, packed_features, nothing = 1, None, plan.temporary((), x.element)
        zero(plan, nothing)
        x, weight = nothing.broadcast_to((*shape[:-1], 1)), nothing.broadcast_to((features, 1))
    if packed_features is None:
        right, panel_stride = weight.swap_last(), 0
    else:
        panels = weight if weight.shape[2] == panel_width(x.element) else _repacked(plan, weight, x.element)
        right, panel_stride = panels.view((depth, features), (panels.shape[2], 1)), depth * panels.shape[2]
    bias = bias and bias.view((features,), bias.broadcast_to((1,) * bias.ndim + (features,)).strides[-1:])
    residual = residual and residual.broadcast_to(shape)
    if residual and residual.step(-1) != 1:
        residual = contiguous(plan, residual)
    residual = residual or Operand.null(x.element)
    epilogue = Epilogue(parameter(plan, bias, x.element), code, residual.data, walk_of(residual, 0, -1))
    left = x.expand(0) if x.ndim == 1 else x
    factors = Factors(left, right.broadcast_to(left.shape[:-2] + right.shape), left.ndim - 2, panel_stride)
    gemm(plan, factors, dense(plan, y), epilogue)
    return y
