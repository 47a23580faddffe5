"""Reductions and broadcasting, each the other's gradient."""

from typing import Any

import numpy as np

from fastnorm._ops.reduce.plan import plan_reduction, plan_spread, plan_unbroadcast
from fastnorm._plan.arguments import ArrayLike, Axes, UnsupportedTypeError, as_array, as_floats, integers, shape_of
from fastnorm._plan.operand import can_broadcast
from fastnorm._plan.operation import operation

_reduce = operation(plan_reduction)
_spread = operation(plan_spread)
_unbroadcast = operation(plan_unbroadcast)


def _reduction(average: bool, x: ArrayLike, axis: Any, keepdims: bool, out: Any, numpy_keywords: dict[str, Any]) -> Any:
    axis = integers("axis", axis)
    if not numpy_keywords:
        try:
            result = _reduce((axis, bool(keepdims), average), x, out)
        except UnsupportedTypeError:
            pass
        else:
            return result if result.ndim or out is not None else result[()]
    x = x if isinstance(x, np.ndarray) else as_array("x", x)
    if keepdims:  # which some subclasses do not take
        numpy_keywords["keepdims"] = keepdims
    return (np.mean if average else np.sum)(x, axis, out=out, **numpy_keywords)


def sum(
    x: ArrayLike,
    axis: Axes | None = None,
    *,
    keepdims: bool = False,
    out: np.ndarray | None = None,
    **numpy_keywords: Any,
) -> Any:
    """Sum over the given axes, as `numpy.sum` does, with partial sums kept in float64.

    Parameters
    ----------
    x : array_like
        Types other than the four floats go to NumPy.
    axis : int or sequence of int, optional
        All axes by default.
    keepdims : bool
        Keep the summed axes, with size 1.
    out : ndarray, optional
        Receives the result.
    **numpy_keywords
        Any other keyword of `numpy.sum` sends the call to NumPy.

    Returns
    -------
    ndarray or scalar
        Of `x`'s type.

    Examples
    --------
    >>> fn.sum(np.float32([[1, 2], [3, 4]]), axis=0)
    array([4., 6.], dtype=float32)
    """
    return _reduction(False, x, axis, keepdims, out, numpy_keywords)


def mean(
    x: ArrayLike,
    axis: Axes | None = None,
    *,
    keepdims: bool = False,
    out: np.ndarray | None = None,
    **numpy_keywords: Any,
) -> Any:
    """Average over the given axes, as `numpy.mean` does. The mean of nothing is NaN.

    Parameters
    ----------
    x, axis, keepdims, out
        As for `sum`.
    **numpy_keywords
        Any other keyword of `numpy.mean` sends the call to NumPy.

    Returns
    -------
    ndarray or scalar
        Of `x`'s type, and finite even where the sum would overflow.

    Examples
    --------
    >>> float(fn.mean(np.float16([60000, 40000])))
    49984.0
    """
    return _reduction(True, x, axis, keepdims, out, numpy_keywords)


def sum_backward(dy: ArrayLike, shape: Axes, axis: Axes | None = None, *, out: np.ndarray | None = None) -> np.ndarray:
    """Return the gradient of `sum`.

    Parameters
    ----------
    dy : array_like
        The result's gradient, with or without the summed axes.
    shape : sequence of int
        The shape of the forward's `x`.
    axis : int or sequence of int, optional
        As in the forward call.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of this shape and `dy`'s type.

    Examples
    --------
    >>> fn.sum_backward([1.0, 2.0], (2, 3), axis=1)
    array([[1., 1., 1.],
           [2., 2., 2.]])
    """
    return _spread((integers("shape", shape), integers("axis", axis), False), dy, out)


def mean_backward(dy: ArrayLike, shape: Axes, axis: Axes | None = None, *, out: np.ndarray | None = None) -> np.ndarray:
    """Return the gradient of `mean`.

    Parameters
    ----------
    dy, shape, axis, out
        As for `sum_backward`.

    Returns
    -------
    ndarray
        Of this shape and `dy`'s type.

    Examples
    --------
    >>> fn.mean_backward(1.0, (4,))
    array([0.25, 0.25, 0.25, 0.25])
    """
    return _spread((integers("shape", shape), integers("axis", axis), True), dy, out)


def broadcast_to(x: ArrayLike, shape: Axes) -> np.ndarray:
    """Return a read-only view of `x` in a larger shape, as `numpy.broadcast_to` does.

    Parameters
    ----------
    x : array_like
    shape : sequence of int

    Returns
    -------
    ndarray

    Examples
    --------
    >>> fn.broadcast_to([1.0, 2.0], (2, 2))
    array([[1., 2.],
           [1., 2.]])
    """
    array, sizes = as_floats("x", x), shape_of(integers("shape", shape))
    if not can_broadcast(array.shape, sizes):
        raise ValueError(f"shape is {sizes}, expected one that x's {array.shape} broadcasts to")
    return np.broadcast_to(array, sizes)


def broadcast_to_backward(dy: ArrayLike, shape: Axes, *, out: np.ndarray | None = None) -> np.ndarray:
    """Return the gradient of `broadcast_to`: `dy` summed over the broadcast axes.

    Parameters
    ----------
    dy : array_like
        The result's gradient.
    shape : sequence of int
        The shape of the forward's `x`.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of this shape and `dy`'s type.

    Examples
    --------
    >>> fn.broadcast_to_backward(np.ones((3, 2)), (1, 2))
    array([[3., 3.]])
    """
    return _unbroadcast((integers("shape", shape),), dy, out)
