"""The norms with a weight for each channel, and their gradients."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from fastnorm._ops.norm.channel_plan import plan_channel_norm, plan_channel_norm_backward
from fastnorm._plan.arguments import ArrayLike, Outs, integer, needs_of, outs_of, real
from fastnorm._plan.operation import operation

_forward = operation(plan_channel_norm)
_backward = operation(plan_channel_norm_backward)


def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    eps: float = 1e-5,
    return_stats: bool = False,
    order: Literal["C", "K"] = "C",
    out: np.ndarray | None = None,
) -> Any:
    """Normalise each group of channels of each sample to zero mean and unit variance.

    Parameters
    ----------
    x : array_like
        Of shape ``(N, C, ...)``. Channels may come first or last in memory.
    groups : int
        A divisor of ``C``. ``groups = C`` is instance norm.
    weight, bias : array_like, optional
        One value for each channel.
    order : {"C", "K"}
        "K" lays `y` out as `x` is, which spares channels-last data a transposition.
    eps, return_stats, out
        As for `layer_norm`.

    Returns
    -------
    y : ndarray
        Of `x`'s shape and type.
    mean, rstd : ndarray
        With `return_stats`: float64, of shape ``(N, groups)``.

    Examples
    --------
    >>> fn.group_norm([[[1.0, 3.0], [8.0, 0.0]]], 2, eps=0)
    array([[[-1.,  1.],
            [ 1., -1.]]])
    """
    options = integer("groups", groups), real("eps", eps), order, bool(return_stats), None
    return _forward(options, x, weight, bias, None, None, out)


def group_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    groups: int,
    weight: ArrayLike = None,
    *,
    mean: ArrayLike = None,
    rstd: ArrayLike = None,
    eps: float = 1e-5,
    order: Literal["C", "K"] = "C",
    needs: Sequence[bool] = (True, True, True),
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `group_norm`.

    Parameters
    ----------
    dy : array_like
        The gradient of `y`. It is copied unless its channels lie as those of `x` do, first or last.
    x, groups, weight, eps
        As in the forward call.
    order : {"C", "K"}
        "K" lays `dx` out as `x` is.
    mean, rstd, needs, out
        As for `layer_norm_backward`.

    Returns
    -------
    dx, dweight, dbias : ndarray
        `dx` is like `x`; the others are like `weight`.

    Examples
    --------
    >>> dx, dweight, dbias = fn.group_norm_backward([[1.0, 2.0]], [[0.0, 4.0]], 1, eps=0)
    >>> dweight, dbias
    (array([-1.,  2.]), array([1., 2.]))
    """
    options = integer("groups", groups), True, real("eps", eps), order, needs_of(needs, 3)
    return _backward(options, dy, x, weight, mean, rstd, None, *outs_of(out, 3))


def batch_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    mean: ArrayLike = None,
    var: ArrayLike = None,
    eps: float = 1e-5,
    return_stats: bool = False,
    order: Literal["C", "K"] = "C",
    out: np.ndarray | None = None,
) -> Any:
    """Normalise each channel over the whole batch: ``(x - mean) / sqrt(var + eps) * weight + bias``.

    Parameters
    ----------
    x : array_like
        Of shape ``(N, C, ...)``. Channels may come first or last in memory.
    mean, var : array_like, optional
        Running statistics, one value for each channel: both or neither. By default, the batch's own.
    weight, bias, eps, return_stats, order, out
        As for `group_norm`.

    Returns
    -------
    y : ndarray
        Of `x`'s shape and type.
    mean, var : ndarray
        With `return_stats`: those that were used, float64 and of shape ``(C,)``. The batch's variance is biased.

    Examples
    --------
    >>> fn.batch_norm([[1.0, 30.0], [3.0, 10.0]], eps=0)
    array([[-1.,  1.],
           [ 1., -1.]])
    >>> fn.batch_norm([[1.0, 30.0]], mean=[0.0, 10.0], var=[4.0, 16.0], eps=0)
    array([[0.5, 5. ]])
    """
    return _forward((None, real("eps", eps), order, bool(return_stats), None), x, weight, bias, mean, var, out)


def batch_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike = None,
    *,
    mean: ArrayLike = None,
    var: ArrayLike = None,
    training: bool = True,
    eps: float = 1e-5,
    order: Literal["C", "K"] = "C",
    needs: Sequence[bool] = (True, True, True),
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `batch_norm`.

    Parameters
    ----------
    mean, var : array_like, optional
        The forward's statistics, taken as they are. In training, those not given are recomputed: leave them out for
        float64 data whose variance is beyond that type's range.
    training : bool
        Whether the statistics were the batch's own. If not, they count as constants, and both must be given.
    dy, x, weight, eps, order, needs, out
        As for `group_norm_backward`.

    Returns
    -------
    dx, dweight, dbias : ndarray
        `dx` is like `x`; the others are like `weight`.

    Examples
    --------
    >>> fn.batch_norm_backward([[1.0]], [[6.0]], mean=[0.0], var=[4.0], training=False, eps=0)
    (array([[0.5]]), array([3.]), array([1.]))
    """
    options = None, bool(training), real("eps", eps), order, needs_of(needs, 3)
    return _backward(options, dy, x, weight, mean, None, var, *outs_of(out, 3))
