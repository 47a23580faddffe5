"""Softmax and its gradient."""

import numpy as np

from fastnorm._ops.softmax.plan import plan_softmax, plan_softmax_backward
from fastnorm._plan.arguments import ArrayLike, Axes, integers
from fastnorm._plan.operation import operation

_softmax = operation(plan_softmax)
_backward = operation(plan_softmax_backward)


def softmax(x: ArrayLike, axis: Axes = -1, *, out: np.ndarray | None = None) -> np.ndarray:
    """Return ``exp(x) / sum(exp(x))`` along an axis, without overflow. A row that is all -inf gives zeros.

    Parameters
    ----------
    x : array_like
    axis : int or sequence of int
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `x`'s shape and type.

    Examples
    --------
    >>> fn.softmax([1000.0, 1000.0, -np.inf])
    array([0.5, 0.5, 0. ])
    """
    return _softmax((integers("axis", axis), 0.0), x, out)


def softmax_backward(dy: ArrayLike, y: ArrayLike, axis: Axes = -1, *, out: np.ndarray | None = None) -> np.ndarray:
    """Return the gradient of `softmax`: ``y * (dy - sum(dy * y))``.

    Parameters
    ----------
    dy : array_like
        The result's gradient.
    y : array_like
        The forward call's result, not its input.
    axis : int or sequence of int
        As in the forward call.
    out : ndarray, optional
        Receives the gradient.

    Returns
    -------
    ndarray
        Of `y`'s shape and type.

    Examples
    --------
    >>> fn.softmax_backward([1.0, 0.0], [0.5, 0.5])
    array([ 0.25, -0.25])
    """
    return _backward((integers("axis", axis),), dy, y, out)
