"""Softmax."""

import numpy as np

from fastnorm._ops.softmax.plan import plan_softmax
from fastnorm._plan.arguments import ArrayLike, Axes, integers
from fastnorm._plan.operation import operation

_softmax = operation(plan_softmax)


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
    return _softmax((integers("axis", axis),), x, out)
