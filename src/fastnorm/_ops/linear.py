"""A linear layer with its bias, activation and residual."""

from typing import Any

import numpy as np

from fastnorm._kernels.elementwise import ACTIVATIONS
from fastnorm._kernels.product import Epilogue
from fastnorm._ops.inputs import ArrayLike
from fastnorm._ops.operand import Operand
from fastnorm._ops.operation import operation
from fastnorm._ops.packed_weight import PackedWeight
from fastnorm._ops.plan import Plan
from fastnorm._ops.product_plans import Factors, multiply
from fastnorm._ops.steps import contiguous, copy, parameter, zero
from fastnorm._simd.element import Element
from fastnorm._simd.tile import panel_width
from fastnorm._simd.value import ceil_div

_ACTIVATIONS = (None, *ACTIVATIONS)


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


def _plan(
    plan: Plan,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    residual: Operand | None = None,
    out: Operand | None = None,
    *,
    packed_features: int | None,
    activation: Any,
) -> Operand:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, expected one of {_ACTIVATIONS}")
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
    epilogue = Epilogue(
        parameter(plan, bias, x.element), _ACTIVATIONS.index(activation), residual, residual.walk(0, -1)
    )
    left = x.expand(0) if x.ndim == 1 else x
    factors = Factors(left, right.broadcast_to(left.shape[:-2] + right.shape), left.ndim - 2, panel_stride)
    multiply(plan, factors, plan.dense(y), epilogue)
    return y


_linear = operation(_plan)


def linear(
    x: ArrayLike,
    weight: ArrayLike | PackedWeight,
    bias: ArrayLike = None,
    *,
    activation: str | None = None,
    residual: ArrayLike = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return ``activation(x @ weight.T + bias) + residual``, in one pass.

    Parameters
    ----------
    x : array_like
        Of shape ``(..., in_features)``.
    weight : PackedWeight or array_like
        Of shape ``(out_features, in_features)`` and any float type. A packed one is faster, and gives a row the same
        bits whatever else is in the batch.
    bias : array_like, optional
        Of shape ``(out_features,)``.
    activation : {None, "relu", "gelu", "gelu_tanh", "silu"}
    residual : array_like, optional
        Broadcasts to the result.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of shape ``(..., out_features)`` and `x`'s type.

    Examples
    --------
    >>> weight = fn.pack_weight(np.float32([[1, 1], [1, -1]]))
    >>> fn.linear(np.float32([1, 2]), weight, activation="relu")
    array([3., 0.], dtype=float32)
    """
    if isinstance(weight, PackedWeight):
        return _linear((weight._features, activation), x, weight._panels, bias, residual, out)
    return _linear((None, activation), x, weight, bias, residual, out)
