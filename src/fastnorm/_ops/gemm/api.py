"""Batched matrix products, linear layers and their gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnorm._ops.gemm.linear_plan import plan_linear
from fastnorm._ops.gemm.matmul_plan import plan_matmul, plan_matmul_backward
from fastnorm._ops.gemm.packed_weight import PackedWeight
from fastnorm._plan.arguments import ArrayLike, Outs, UnsupportedTypeError, as_array, needs_of, outs_of
from fastnorm._plan.operation import operation

_BOTH = (True, True)


_forward = operation(plan_matmul)
_backward = operation(plan_matmul_backward)
_linear = operation(plan_linear)


def _for_numpy(name: str, operand: ArrayLike, transpose: bool) -> np.ndarray:
    array = operand if isinstance(operand, np.ndarray) else as_array(name, operand)
    return array.swapaxes(-1, -2) if transpose and array.ndim > 1 else array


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
        Of any strides. Types other than the four floats go to NumPy.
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
    if not numpy_keywords:
        try:
            y = _forward((transpose_a, transpose_b), a, b, out)
        except UnsupportedTypeError:
            pass
        else:
            return y if y.ndim or out is not None else y[()]
    return np.matmul(_for_numpy("a", a, transpose_a), _for_numpy("b", b, transpose_b), out=out, **numpy_keywords)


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
    options = transpose_a, transpose_b, needs if needs is _BOTH else needs_of(needs, 2)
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
