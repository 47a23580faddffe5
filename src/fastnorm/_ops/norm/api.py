"""LayerNorm, RMSNorm, DeepNorm, their forms that add a residual, and their gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnorm._ops.norm.plan import plan_add_norm, plan_add_norm_backward, plan_norm, plan_norm_backward
from fastnorm._plan.arguments import ArrayLike, Axes, Outs, integers, needs_of, outs_of, real
from fastnorm._plan.operation import operation

_forward = operation(plan_norm)
_backward = operation(plan_norm_backward)
_add = operation(plan_add_norm)
_add_backward = operation(plan_add_norm_backward)

_ALL_THREE, _ALL_FOUR = (True,) * 3, (True,) * 4


def _refuse_shape(weight: tuple[Any, ...], call: str) -> None:
    if all(isinstance(size, (int, np.integer)) for size in weight):
        axis = -1 if len(weight) == 1 else tuple(range(-len(weight), 0))
        raise TypeError(
            f"weight is {weight}, which looks like another library's normalized_shape, expected an array: "
            f"call {call.format(axis=f'axis={axis}')}"
        )


def _required(gx: ArrayLike) -> ArrayLike:
    if gx is None:
        raise TypeError("gx is None, expected an array")
    return gx


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    return_stats: bool = False,
    out: np.ndarray | None = None,
) -> Any:
    """Normalise to zero mean and unit variance: ``(x - mean) * rstd * weight + bias``.

    Parameters
    ----------
    x : array_like
    weight, bias : array_like, optional
        With the sizes of the normalised axes, in `x`'s order, and of any float type.
    axis : int or sequence of int
        Exactly the axes to normalise, as in `numpy.mean`.
    eps : float
        ``rstd = 1 / sqrt(biased variance + eps)``. Finite and not negative.
    return_stats : bool
        Also return the statistics, for the backward pass.
    out : ndarray, optional
        Receives `y`.

    Returns
    -------
    y : ndarray
        Of `x`'s shape and type.
    mean, rstd : ndarray
        With `return_stats`: float64, shaped as with ``keepdims=True``.

    Examples
    --------
    >>> fn.layer_norm(np.float32([[1, 3], [10, 30]]), eps=0)
    array([[-1.,  1.],
           [-1.,  1.]], dtype=float32)
    """
    if isinstance(weight, tuple):
        _refuse_shape(weight, "layer_norm(x, weight, bias, {axis})")
    axis = axis if type(axis) is int else integers("axis", axis)
    eps = eps if type(eps) is float else real("eps", eps)
    return _forward((True, 1.0, axis, eps, bool(return_stats)), x, None, weight, bias, out)


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    return_stats: bool = False,
    out: np.ndarray | None = None,
) -> Any:
    """Normalise to unit mean square: ``x * rstd * weight + bias``, with ``rstd = 1 / sqrt(mean(x**2) + eps)``.

    Parameters
    ----------
    x, weight, bias, axis, eps, return_stats, out
        As for `layer_norm`.

    Returns
    -------
    y : ndarray
        Of `x`'s shape and type.
    rstd : ndarray
        With `return_stats`: float64, shaped as with ``keepdims=True``.

    Examples
    --------
    >>> fn.rms_norm([1.0, -7.0], eps=0)
    array([ 0.2, -1.4])
    """
    if isinstance(weight, tuple):
        _refuse_shape(weight, "rms_norm(x, weight, {axis})")
    axis = axis if type(axis) is int else integers("axis", axis)
    eps = eps if type(eps) is float else real("eps", eps)
    return _forward((False, 1.0, axis, eps, bool(return_stats)), x, None, weight, bias, out)


def deep_norm(
    x: ArrayLike,
    gx: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    alpha: float,
    axis: Axes = -1,
    eps: float = 1e-6,
    return_stats: bool = False,
    out: np.ndarray | None = None,
) -> Any:
    """Return ``layer_norm(alpha * x + gx)``, in one pass.

    Parameters
    ----------
    x, gx : array_like
        The residual stream and the sublayer's output, of one shape.
    alpha : float
        The residual's factor.
    weight, bias, axis, eps, return_stats, out
        As for `layer_norm`.

    Returns
    -------
    y : ndarray
        Of `x`'s shape and type.
    mean, rstd : ndarray
        With `return_stats`: those of the sum.

    Examples
    --------
    >>> fn.deep_norm([1.0, 2.0], [4.0, 0.0], alpha=2, eps=0)
    array([ 1., -1.])
    """
    if isinstance(weight, tuple):
        _refuse_shape(weight, "deep_norm(x, gx, weight, bias, alpha=alpha, {axis})")
    options = True, real("alpha", alpha), integers("axis", axis), real("eps", eps), bool(return_stats)
    return _forward(options, x, _required(gx), weight, bias, out)


def layer_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike = None,
    *,
    mean: ArrayLike = None,
    rstd: ArrayLike = None,
    axis: Axes = -1,
    eps: float = 1e-5,
    needs: Sequence[bool] = _ALL_THREE,
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `layer_norm`.

    Parameters
    ----------
    dy : array_like
        The gradient of `y`.
    x, weight, axis, eps
        As in the forward call. An absent weight counts as ones of `x`'s type.
    mean, rstd : array_like, optional
        The forward's statistics, taken as they are. Those not given are recomputed.
    needs : sequence of bool
        Which gradients to compute; the others are None.
    out : tuple of ndarray or None, optional
        Receive the gradients; None means "allocate".

    Returns
    -------
    dx, dweight, dbias : ndarray
        `dx` is like `x`; the others are like `weight`.

    Examples
    --------
    >>> dx, dweight, dbias = fn.layer_norm_backward([[1.0, 2.0]], [[0.0, 4.0]], eps=0)
    >>> dweight, dbias
    (array([-1.,  2.]), array([1., 2.]))
    """
    if isinstance(weight, tuple):
        _refuse_shape(weight, "layer_norm_backward(dy, x, weight, {axis})")
    options = True, 1.0, integers("axis", axis), real("eps", eps), needs if needs is _ALL_THREE else needs_of(needs, 3)
    out_x, out_weight, out_bias = outs_of(out, 3)
    return _backward(options, dy, x, None, weight, mean, rstd, None, out_x, None, out_weight, out_bias)


def rms_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike = None,
    *,
    rstd: ArrayLike = None,
    axis: Axes = -1,
    eps: float = 1e-5,
    needs: Sequence[bool] = _ALL_THREE,
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `rms_norm`.

    Parameters
    ----------
    dy, x, weight, rstd, axis, eps, needs, out
        As for `layer_norm_backward`.

    Returns
    -------
    dx, dweight, dbias : ndarray
        `dx` is like `x`; the others are like `weight`.

    Examples
    --------
    >>> fn.rms_norm_backward([1.0, 0.0], [2.0, 2.0], eps=0, needs=(True, False, False))
    (array([ 0.25, -0.25]), None, None)
    """
    if isinstance(weight, tuple):
        _refuse_shape(weight, "rms_norm_backward(dy, x, weight, {axis})")
    options = False, 1.0, integers("axis", axis), real("eps", eps), needs if needs is _ALL_THREE else needs_of(needs, 3)
    out_x, out_weight, out_bias = outs_of(out, 3)
    return _backward(options, dy, x, None, weight, None, rstd, None, out_x, None, out_weight, out_bias)


def deep_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    gx: ArrayLike,
    weight: ArrayLike = None,
    *,
    alpha: float,
    mean: ArrayLike = None,
    rstd: ArrayLike = None,
    axis: Axes = -1,
    eps: float = 1e-6,
    needs: Sequence[bool] = _ALL_FOUR,
    out: Outs = None,
) -> tuple[Any, Any, Any, Any]:
    """Return the gradients of `deep_norm`.

    Parameters
    ----------
    x, gx, alpha
        As in the forward call.
    dy, weight, mean, rstd, axis, eps, needs, out
        As for `layer_norm_backward`.

    Returns
    -------
    dx, dgx, dweight, dbias : ndarray
        Each like its input, and `dbias` like `weight`. ``dx = alpha * dgx``.

    Examples
    --------
    >>> dx, dgx, _, _ = fn.deep_norm_backward([1.0, 0.0, 0.0], [1.0, 2.0, 4.0], np.zeros(3), alpha=2)
    >>> np.array_equal(dx, 2 * dgx)
    True
    """
    if isinstance(weight, tuple):
        _refuse_shape(weight, "deep_norm_backward(dy, x, gx, weight, alpha=alpha, {axis})")
    needs = needs if needs is _ALL_FOUR else needs_of(needs, 4)
    options = True, real("alpha", alpha), integers("axis", axis), real("eps", eps), needs
    return _backward(options, dy, x, _required(gx), weight, mean, rstd, None, *outs_of(out, 4))


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    eps: float = 1e-5,
    out: Outs = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Add a residual and apply `layer_norm` over the last axis, in one pass.

    Parameters
    ----------
    x, residual : array_like
        Of one shape.
    weight, bias, eps
        As for `layer_norm`.
    out : tuple of ndarray or None, optional
        Receive the two results; None means "allocate".

    Returns
    -------
    y, total : ndarray
        The norm of the sum, and the sum, both of `x`'s type.

    Examples
    --------
    >>> fn.add_layer_norm([1.0, 2.0], [0.0, 1.0], eps=0)
    (array([-1.,  1.]), array([1., 3.]))
    """
    if isinstance(weight, tuple):
        _refuse_shape(weight, "add_layer_norm(x, residual, weight, bias)")
    return _add((True, real("eps", eps)), x, residual, weight, bias, *outs_of(out, 2))


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    eps: float = 1e-5,
    out: Outs = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Add a residual and apply `rms_norm` over the last axis, in one pass.

    Parameters
    ----------
    x, residual, weight, bias, eps, out
        As for `add_layer_norm`.

    Returns
    -------
    y, total : ndarray
        The norm of the sum, and the sum, both of `x`'s type.

    Examples
    --------
    >>> fn.add_rms_norm([1.0, 2.0], [1.0, -4.0], eps=0)
    (array([ 1., -1.]), array([ 2., -2.]))
    """
    if isinstance(weight, tuple):
        _refuse_shape(weight, "add_rms_norm(x, residual, weight)")
    return _add((False, real("eps", eps)), x, residual, weight, bias, *outs_of(out, 2))


def add_layer_norm_backward(
    dy: ArrayLike,
    dsum: ArrayLike,
    total: ArrayLike,
    weight: ArrayLike = None,
    *,
    eps: float = 1e-5,
    needs: Sequence[bool] = _ALL_THREE,
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `add_layer_norm`, in one pass.

    Parameters
    ----------
    dy : array_like
        The gradient of `y`.
    dsum : array_like or None
        The gradient of `total`, if anything else used it.
    total : array_like
        The sum that the forward call returned.
    weight, eps, needs, out
        As for `layer_norm_backward`.

    Returns
    -------
    dx, dweight, dbias : ndarray
        `dx` is like `total`, and is the gradient of both addends; the others are like `weight`.

    Examples
    --------
    >>> fn.add_layer_norm_backward([1.0, 2.0], [5.0, 7.0], [1.0, 3.0], eps=0)
    (array([5., 7.]), array([-1.,  2.]), array([1., 2.]))
    """
    if isinstance(weight, tuple):
        _refuse_shape(weight, "add_layer_norm_backward(dy, dsum, total, weight)")
    return _add_backward((True, real("eps", eps), needs_of(needs, 3)), dy, dsum, total, weight, *outs_of(out, 3))


def add_rms_norm_backward(
    dy: ArrayLike,
    dsum: ArrayLike,
    total: ArrayLike,
    weight: ArrayLike = None,
    *,
    eps: float = 1e-5,
    needs: Sequence[bool] = _ALL_THREE,
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `add_rms_norm`, in one pass.

    Parameters
    ----------
    dy, dsum, total, weight, eps, needs, out
        As for `add_layer_norm_backward`.

    Returns
    -------
    dx, dweight, dbias : ndarray
        `dx` is like `total`, and is the gradient of both addends; the others are like `weight`.

    Examples
    --------
    >>> fn.add_rms_norm_backward([1.0, 0.0], [1.0, 1.0], [2.0, 2.0], eps=0)[0]
    array([1.25, 0.75])
    """
    if isinstance(weight, tuple):
        _refuse_shape(weight, "add_rms_norm_backward(dy, dsum, total, weight)")
    return _add_backward((False, real("eps", eps), needs_of(needs, 3)), dy, dsum, total, weight, *outs_of(out, 3))
