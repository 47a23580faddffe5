"""Batched matrix products, linear layers and their gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from fastnorm._ops.gemm.linear_backward_plan import plan_linear_backward
from fastnorm._ops.gemm.linear_plan import plan_linear, plan_quantized_linear
from fastnorm._ops.gemm.matmul_plan import plan_matmul, plan_matmul_backward
from fastnorm._ops.gemm.packed_weight import PackedWeight
from fastnorm._plan.arguments import ArrayLike, Outs, needs_of, outs_of, plain_array
from fastnorm._plan.drop_in import for_numpy, has_own_meaning
from fastnorm._plan.operation import operation

_BOTH, _ALL, _AS_GIVEN = (True, True), (True, True, True), (False, False)


_forward = operation(plan_matmul)
_backward = operation(plan_matmul_backward)
_linear = operation(plan_linear)
_quantized_linear = operation(plan_quantized_linear)
_linear_backward = operation(plan_linear_backward)


def _numpy_operand(name: str, operand: ArrayLike, transpose: bool) -> Any:
    operand = for_numpy(name, operand)
    if not transpose or np.ndim(operand) < 2:
        return operand
    # A data frame keeps its labels only through its own transpose.
    return operand.T if np.ndim(operand) == 2 and hasattr(operand, "T") else np.swapaxes(operand, -1, -2)


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    /,
    out: np.ndarray | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    **numpy_keywords: Any,
) -> Any:
    """Multiply matrices, as `numpy.matmul` does: with broadcasting, 1-D operands and type promotion.

    The 16-bit types are summed in float32 and rounded once. float16 with bfloat16 gives float32.

    Parameters
    ----------
    a, b : array_like
        Of any strides. Types other than the four floats go to NumPy, and so does an object with a meaning of its own,
        such as a masked array or a data frame.
    out : ndarray, optional
        Receives the result. One that needs a cast sends the call to NumPy.
    transpose_a, transpose_b : bool
        Swap that operand's last two axes first. A 1-D operand stays as it is.
    **numpy_keywords
        Any other keyword of `numpy.matmul` sends the call to NumPy.

    Returns
    -------
    ndarray or scalar

    Examples
    --------
    >>> fn.matmul(np.float32([[1, 2]]), np.float32([[3, 4], [5, 6]]), transpose_b=True)
    array([[11., 17.]], dtype=float32)
    """
    is_plain = type(a) is ndarray and type(b) is ndarray and (out is None or type(out) is ndarray)
    if not is_plain and not any(map(has_own_meaning, (a, b, out))):
        a, b, is_plain = plain_array("a", a), plain_array("b", b), True
    if is_plain and not numpy_keywords:
        options = _AS_GIVEN if transpose_a is transpose_b is False else (bool(transpose_a), bool(transpose_b))
        try:
            y = _forward(options, a, b, out)
        except TypeError:
            pass
        else:
            return y if y.ndim or out is not None else y[()]
    a, b = _numpy_operand("a", a, transpose_a), _numpy_operand("b", b, transpose_b)
    return np.matmul(a, b, out=out, **numpy_keywords)


def matmul_backward(
    dy: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    needs: Sequence[bool] = _BOTH,
    out: Outs = None,
) -> tuple[Any, Any]:
    """Return the gradients of `matmul`, summed over broadcast axes.

    Parameters
    ----------
    dy : array_like
        The result's gradient.
    a, b, transpose_a, transpose_b
        As in the forward call.
    needs : sequence of bool
        Which gradients to compute; the other is None.
    out : tuple of ndarray or None, optional
        Receive the gradients; None means "allocate".

    Returns
    -------
    da, db : ndarray
        Each of its input's shape and type.

    Examples
    --------
    >>> fn.matmul_backward([[1.0]], [[1.0, 2.0]], [[3.0], [4.0]])[0]
    array([[3., 4.]])
    """
    options = bool(transpose_a), bool(transpose_b), needs if needs is _BOTH else needs_of(needs, 2)
    return _backward(options, dy, a, b, *outs_of(out, 2))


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
        bits whatever else is in the batch. With a quantised one, `x` must not be float64, and is rounded to 8 bits in
        blocks along each row; a row that holds NaN or inf then gives NaN.
    bias : array_like, optional
        Of shape ``(out_features,)``.
    activation : {None, "relu", "relu6", "leaky_relu", "gelu", "gelu_tanh", "silu"}
        The slope of "leaky_relu" is 0.01.
    residual : array_like, optional
        Broadcasts to the result.
    out : ndarray, optional
        Receives the result. It may be `residual`.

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
    if not isinstance(weight, PackedWeight):
        return _linear((None, activation), x, weight, bias, residual, out)
    if weight._layout:
        return _quantized_linear((weight._layout, activation), x, weight._panels, bias, residual, out)
    return _linear((weight._features, activation), x, weight._panels, bias, residual, out)


def linear_backward(
    dy: ArrayLike, x: ArrayLike, weight: ArrayLike, *, needs: Sequence[bool] = _ALL, out: Outs = None
) -> tuple[Any, Any, Any]:
    """Return the gradients of ``x @ weight.T + bias``. That of the bias is summed on the way to the weight's.

    Parameters
    ----------
    dy : array_like
        The result's gradient, of shape ``(..., out_features)``.
    x : array_like
        Of shape ``(..., in_features)``.
    weight : array_like
        Of shape ``(out_features, in_features)``, and not packed.
    needs : sequence of bool
        Which gradients to compute; the others are None.
    out : tuple of ndarray or None, optional
        Receive the gradients; None means "allocate".

    Returns
    -------
    dx, dweight : ndarray
        Each of its input's shape and type.
    dbias : ndarray
        Of shape ``(out_features,)`` and the weight's type.

    Examples
    --------
    >>> fn.linear_backward([[1.0], [2.0]], [[1.0, 0.0], [0.0, 1.0]], [[3.0, 4.0]])[1:]
    (array([[1., 2.]]), array([3.]))
    """
    if isinstance(weight, PackedWeight):
        raise TypeError("weight is a PackedWeight, expected a plain array such as its unpack() gives")
    return _linear_backward((needs if needs is _ALL else needs_of(needs, 3),), dy, x, weight, *outs_of(out, 3))
