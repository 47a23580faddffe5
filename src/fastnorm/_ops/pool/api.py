"""Pooling."""

import numpy as np

from fastnorm._ops.pool.geometry import Options
from fastnorm._ops.pool.plan import plan_avg_pool_backward, plan_max_pool_backward, plan_pool
from fastnorm._plan.arguments import ArrayLike, Axes
from fastnorm._plan.operation import operation

_pool = operation(plan_pool)
_max_backward = operation(plan_max_pool_backward)
_avg_backward = operation(plan_avg_pool_backward)


def max_pool(
    x: ArrayLike,
    size: Axes,
    stride: Axes | None = None,
    padding: Axes = 0,
    *,
    ceil_mode: bool = False,
    order: str = "C",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the maximum of each window. That of a window with a NaN is NaN.

    Parameters
    ----------
    x : array_like
        ``(N, C, ...)``, with 1 to 3 spatial axes.
    size : int or sequence of int
        Of a window, for all spatial axes or for each. ``x.shape[2:]`` pools globally.
    stride : int or sequence of int, optional
        `size` by default.
    padding : int or sequence of int
        On both sides, and at most half of `size`. It is never the maximum.
    ceil_mode : bool
        Keep a last window that reaches beyond the padding, unless it starts beyond `x`.
    order : {"C", "K"}
        "K" lays a new result out as `x` is, so that channels-last data stays so.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `x`'s type. An axis has ``(length + 2 * padding - size) // stride + 1`` positions, without `ceil_mode`.

    Examples
    --------
    >>> fn.max_pool([[[1.0, 5.0, 2.0, 3.0, 4.0]]], 2, ceil_mode=True)
    array([[[5., 3., 4.]]])
    """
    return _pool((False, Options.of(size, stride, padding, ceil_mode), order), x, out)


def avg_pool(
    x: ArrayLike,
    size: Axes,
    stride: Axes | None = None,
    padding: Axes = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    order: str = "C",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the average of each window.

    Parameters
    ----------
    x : array_like
        ``(N, C, ...)``, with 1 to 3 spatial axes.
    size : int or sequence of int
        Of a window, for all spatial axes or for each. ``x.shape[2:]`` pools globally.
    stride : int or sequence of int, optional
        `size` by default.
    padding : int or sequence of int
        On both sides, and at most half of `size`. It holds zeros.
    ceil_mode : bool
        Keep a last window that reaches beyond the padding, unless it starts beyond `x`.
    count_include_pad : bool
        Whether the divisor counts the padding. It never counts what lies beyond that.
    order : {"C", "K"}
        "K" lays a new result out as `x` is, so that channels-last data stays so.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `x`'s type, and shaped as by `max_pool`.

    Examples
    --------
    >>> fn.avg_pool([[[2.0, 4.0, 6.0]]], 2, padding=1, count_include_pad=False)
    array([[[2., 5.]]])
    """
    return _pool((True, Options.of(size, stride, padding, ceil_mode, count_include_pad), order), x, out)


def max_pool_backward(
    dy: ArrayLike,
    x: ArrayLike,
    size: Axes,
    stride: Axes | None = None,
    padding: Axes = 0,
    *,
    ceil_mode: bool = False,
    order: str = "C",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the gradient of `max_pool`.

    A window's `dy` goes to its first NaN, or else to its first maximum, in C order.

    Parameters
    ----------
    dy : array_like
        Of the shape that `max_pool` returned.
    x, size, stride, padding, ceil_mode
        As given to `max_pool`.
    order : {"C", "K"}
        "K" lays a new result out as `x` is, so that channels-last data stays so.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `x`'s shape and type.

    Examples
    --------
    >>> fn.max_pool_backward([[[1.0, 2.0]]], [[[3.0, 7.0, 4.0, 4.0]]], 2)
    array([[[0., 1., 2., 0.]]])
    """
    return _max_backward((Options.of(size, stride, padding, ceil_mode), order), dy, x, out)


def avg_pool_backward(
    dy: ArrayLike,
    shape: Axes,
    size: Axes,
    stride: Axes | None = None,
    padding: Axes = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    order: str = "C",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the gradient of `avg_pool`.

    Parameters
    ----------
    dy : array_like
        Of the shape that `avg_pool` returned.
    shape : sequence of int
        Of its input.
    size, stride, padding, ceil_mode, count_include_pad
        As given to `avg_pool`.
    order : {"C", "K"}
        "K" lays a new result out as `dy` is, so that channels-last data stays so.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `shape`, and of `dy`'s type.

    Examples
    --------
    >>> fn.avg_pool_backward([[[2.0, 6.0]]], (1, 1, 5), 2)
    array([[[1., 1., 3., 3., 0.]]])
    """
    return _avg_backward((Options.of(size, stride, padding, ceil_mode, count_include_pad), order), dy, shape, out)
