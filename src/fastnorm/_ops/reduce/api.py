"""Reductions and broadcasting, each the other's gradient."""

from typing import Any

import numpy as np
from numpy import ndarray

from fastnorm._ops.reduce.plan import plan_reduction, plan_spread, plan_unbroadcast
from fastnorm._plan.arguments import ArrayLike, Axes, integers, plain_array
from fastnorm._plan.drop_in import ABSENT, for_numpy, has_own_meaning
from fastnorm._plan.operation import operation

_reduce = operation(plan_reduction)
_spread = operation(plan_spread)
_unbroadcast = operation(plan_unbroadcast)


def _reduction(average: bool, a: Any, axis: Any, dtype: Any, out: Any, keepdims: Any, initial: Any, where: Any) -> Any:
    is_plain = type(a) is ndarray and (out is None or type(out) is ndarray)
    if not is_plain and not has_own_meaning(a, "mean" if average else "sum"):
        is_plain = not has_own_meaning(out)
        a = plain_array("a", a) if is_plain else for_numpy("a", a)
    if is_plain and dtype is None and initial is where is ABSENT and (keepdims is ABSENT or type(keepdims) is bool):
        try:
            axes = axis if axis is None or type(axis) is int else integers("axis", axis)
            result = _reduce((axes, keepdims is True, average), a, out)
        except TypeError:
            pass
        else:
            return result if result.ndim or out is not None else result[()]
    if isinstance(a, (ndarray, np.generic)) and isinstance(axis, (list, range, ndarray)):
        axis = integers("axis", axis)  # NumPy takes no sequence but a tuple
    # Other libraries' versions of these functions lack some of the arguments.
    given = {name: value for name, value in (("axis", axis), ("dtype", dtype), ("out", out)) if value is not None}
    further = ("keepdims", keepdims), ("initial", initial), ("where", where)
    given |= {name: value for name, value in further if value is not ABSENT}
    return (np.mean if average else np.sum)(a, **given)


def sum(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: Any = None,
    out: np.ndarray | None = None,
    keepdims: bool = ABSENT,
    initial: Any = ABSENT,
    where: ArrayLike = ABSENT,
) -> Any:
    """Sum over the given axes, as `numpy.sum` does, with partial sums kept in float64.

    Parameters
    ----------
    a : array_like
        Types other than the four floats go to NumPy, and so does an object with a meaning of its own, such as a
        sparse matrix or a data frame.
    axis : int or sequence of int, optional
        All axes by default.
    out : ndarray, optional
        Receives the result. One that needs a cast sends the call to NumPy.
    keepdims : bool, optional
        Keep the summed axes, with size 1.
    dtype, initial, where : optional
        Any of these sends the call to NumPy.

    Returns
    -------
    ndarray or scalar
        Of `a`'s type.

    Examples
    --------
    >>> fn.sum(np.float32([[1, 2], [3, 4]]), axis=0)
    array([4., 6.], dtype=float32)
    """
    return _reduction(False, a, axis, dtype, out, keepdims, initial, where)


def mean(
    a: ArrayLike,
    axis: Axes | None = None,
    dtype: Any = None,
    out: np.ndarray | None = None,
    keepdims: bool = ABSENT,
    *,
    where: ArrayLike = ABSENT,
) -> Any:
    """Average over the given axes, as `numpy.mean` does. The mean of nothing is NaN.

    Parameters
    ----------
    a, axis, dtype, out, keepdims, where
        As for `sum`.

    Returns
    -------
    ndarray or scalar
        Of `a`'s type, and finite even where the sum would overflow.

    Examples
    --------
    >>> float(fn.mean(np.float16([60000, 40000])))
    49984.0
    """
    return _reduction(True, a, axis, dtype, out, keepdims, ABSENT, where)


def sum_backward(dy: ArrayLike, shape: Axes, axis: Axes | None = None, *, out: np.ndarray | None = None) -> np.ndarray:
    """Return the gradient of `sum`.

    Parameters
    ----------
    dy : array_like
        The result's gradient, with or without the summed axes.
    shape : sequence of int
        The shape of the forward's `a`.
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
    return _spread((integers("axis", axis), False), dy, shape, out)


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
    return _spread((integers("axis", axis), True), dy, shape, out)


def broadcast_to(array: ArrayLike, shape: Axes, subok: bool = False) -> Any:
    """Return a read-only view of `array` in a larger shape, as `numpy.broadcast_to` does.

    Parameters
    ----------
    array : array_like
        Of any type, which the result keeps.
    shape : int or sequence of int
    subok : bool
        Keep a subclass of ndarray.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> fn.broadcast_to([1.0, 2.0], (2, 2))
    array([[1., 2.],
           [1., 2.]])
    """
    array = for_numpy("array", array)
    return np.broadcast_to(array, shape) if subok is False else np.broadcast_to(array, shape, subok=subok)


def broadcast_to_backward(dy: ArrayLike, shape: Axes, *, out: np.ndarray | None = None) -> np.ndarray:
    """Return the gradient of `broadcast_to`: `dy` summed over the broadcast axes.

    Parameters
    ----------
    dy : array_like
        The result's gradient.
    shape : sequence of int
        The shape of the forward's `array`.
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
    return _unbroadcast((), dy, shape, out)
