"""The norms with a weight for each channel, and their gradients."""

from typing import Any, Literal

import numpy as np

from fastnorm._ops.norm.channel_plan import plan_channel_norm
from fastnorm._plan.arguments import ArrayLike, integer, real
from fastnorm._plan.operation import operation

_forward = operation(plan_channel_norm)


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
    options = integer("groups", groups), real("eps", eps), order, bool(return_stats)
    return _forward(options, x, weight, bias, None, None, out)
