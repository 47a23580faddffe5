"""Twins of the norms. Those that take ``order`` ignore it, since it changes no value."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.reference._common import Array, Ints, affine, quiet, sorted_axes, wide
from fastnorm.reference._reduce import mean, sum

__all__ = [
    "add_layer_norm",
    "add_layer_norm_backward",
    "add_rms_norm",
    "add_rms_norm_backward",
    "batch_norm",
    "batch_norm_backward",
    "deep_norm",
    "deep_norm_backward",
    "group_norm",
    "group_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "rms_norm",
    "rms_norm_backward",
]


def _standardise(x: Array, axes: tuple[int, ...], eps: float, centre: bool) -> tuple[Array, Array, Array]:
    """``h = (x - mean) * rstd``, `mean` and `rstd`. The mean counts as 0 unless `centre`."""
    # Measured in a power of two near its largest value, a row has squares that neither overflow nor vanish.
    unit = np.ldexp(0.5, np.frexp(np.abs(x).max(axes, keepdims=True, initial=0))[1])
    d, middle = x / unit, np.zeros_like(unit)
    if centre:
        for _ in range(2):  # the second pass removes the rounding error of the first mean
            shift = mean(d, axes, keepdims=True)
            d, middle = d - shift, middle + shift
    spread = np.sqrt(mean(d * d, axes, keepdims=True))
    return d / np.hypot(spread, math.sqrt(eps) / unit), middle * unit, 1 / np.hypot(spread * unit, math.sqrt(eps))


@quiet
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Ints = -1,
    eps: float = 1e-5,
    return_stats: bool = False,
) -> Any:
    """``(x - mean) / sqrt(variance + eps) * weight + bias``; with `return_stats`, ``(y, mean, rstd)``."""
    axes = sorted_axes(axis, np.ndim(x))
    h, middle, rstd = _standardise(wide(x), axes, eps, centre=True)
    y = affine(h, weight, bias, axes)
    return (y, middle, rstd) if return_stats else y


@quiet
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Ints = -1,
    eps: float = 1e-5,
    return_stats: bool = False,
) -> Any:
    """``x / sqrt(mean(x * x) + eps) * weight + bias``; with `return_stats`, ``(y, rstd)``."""
    axes = sorted_axes(axis, np.ndim(x))
    h, _, rstd = _standardise(wide(x), axes, eps, centre=False)
    y = affine(h, weight, bias, axes)
    return (y, rstd) if return_stats else y


@quiet
def deep_norm(
    x: ArrayLike,
    gx: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    alpha: float,
    axis: Ints = -1,
    eps: float = 1e-6,
    return_stats: bool = False,
) -> Any:
    """``layer_norm(alpha * x + gx)``."""
    return layer_norm(alpha * wide(x) + wide(gx), weight, bias, axis=axis, eps=eps, return_stats=return_stats)


def _standardise_with(
    x: Array,
    given_mean: ArrayLike | None,
    given_rstd: ArrayLike | None,
    axes: tuple[int, ...],
    eps: float,
    centre: bool,
) -> tuple[Array, Array, Array]:
    """`_standardise`, but for the statistics that are given."""
    h, middle, rstd = _standardise(x, axes, eps, centre)
    if given_mean is None and given_rstd is None:
        return h, middle, rstd
    middle = middle if given_mean is None else wide(given_mean).reshape(middle.shape)
    rstd = rstd if given_rstd is None else wide(given_rstd).reshape(rstd.shape)
    return (x - middle) * rstd, middle, rstd


def _through_statistics(g: Array, h: Array, rstd: Array, axes: tuple[int, ...], centre: bool) -> Array:
    """The gradient of x, from the gradient `g` of `h`."""
    t = rstd * (g - h * mean(g * h, axes, keepdims=True))
    return t - mean(t, axes, keepdims=True) if centre else t


@quiet
def _norm_backward(
    dy: Array,
    x: Array,
    weight: ArrayLike | None,
    given_mean: ArrayLike | None,
    given_rstd: ArrayLike | None,
    axis: Ints,
    eps: float,
    centre: bool,
) -> tuple[Array, Array, Array]:
    axes = sorted_axes(axis, x.ndim)
    h, _, rstd = _standardise_with(x, given_mean, given_rstd, axes, eps, centre)
    dx = _through_statistics(affine(dy, weight, None, axes), h, rstd, axes, centre)
    rows = [i for i in range(x.ndim) if i not in axes]
    shape = [x.shape[i] for i in axes] if weight is None else np.shape(weight)
    return dx, sum(dy * h, rows).reshape(shape), sum(dy, rows).reshape(shape)


def layer_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    rstd: ArrayLike | None = None,
    axis: Ints = -1,
    eps: float = 1e-5,
) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)``. Statistics that are given are taken as they are."""
    return _norm_backward(wide(dy), wide(x), weight, mean, rstd, axis, eps, centre=True)


def rms_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    rstd: ArrayLike | None = None,
    axis: Ints = -1,
    eps: float = 1e-5,
) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)``. A given `rstd` is taken as it is."""
    return _norm_backward(wide(dy), wide(x), weight, None, rstd, axis, eps, centre=False)


@quiet
def deep_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    gx: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    alpha: float,
    mean: ArrayLike | None = None,
    rstd: ArrayLike | None = None,
    axis: Ints = -1,
    eps: float = 1e-6,
) -> tuple[Array, Array, Array, Array]:
    """``(dx, dgx, dweight, dbias)``."""
    total = alpha * wide(x) + wide(gx)
    dgx, dweight, dbias = layer_norm_backward(dy, total, weight, mean=mean, rstd=rstd, axis=axis, eps=eps)
    return alpha * dgx, dgx, dweight, dbias


@quiet
def _rounded_sum(x: ArrayLike, residual: ArrayLike) -> Array:
    """The sum as `x`'s type stores it, so that a fused norm equals the two steps taken apart."""
    total, dtype = wide(x) + wide(residual), np.asarray(x).dtype
    return total if dtype.kind in "biu" else wide(total.astype(dtype))


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """``(layer_norm(total), total)``, where `total` is ``x + residual`` rounded to `x`'s type."""
    total = _rounded_sum(x, residual)
    return layer_norm(total, weight, bias, eps=eps), total


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """``(rms_norm(total), total)``, where `total` is ``x + residual`` rounded to `x`'s type."""
    total = _rounded_sum(x, residual)
    return rms_norm(total, weight, bias, eps=eps), total


@quiet
def add_layer_norm_backward(
    dy: ArrayLike, dsum: ArrayLike | None, total: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-5
) -> tuple[Array, Array, Array]:
    """`layer_norm_backward` at `total`, with `dsum` added to `dx`."""
    dx, dweight, dbias = layer_norm_backward(dy, total, weight, eps=eps)
    return dx if dsum is None else dx + wide(dsum), dweight, dbias


@quiet
def add_rms_norm_backward(
    dy: ArrayLike, dsum: ArrayLike | None, total: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-5
) -> tuple[Array, Array, Array]:
    """`rms_norm_backward` at `total`, with `dsum` added to `dx`."""
    dx, dweight, dbias = rms_norm_backward(dy, total, weight, eps=eps)
    return dx if dsum is None else dx + wide(dsum), dweight, dbias


def _grouped(x: ArrayLike, groups: int) -> Array:
    shape = np.shape(x)
    return wide(x).reshape(shape[0], groups, math.prod(shape[1:]) // groups)


@quiet
def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    return_stats: bool = False,
    order: str = "C",
) -> Any:
    """A layer norm over each group of channels of ``(N, C, ...)``, then a weight and a bias for each channel."""
    h, middle, rstd = layer_norm(_grouped(x, groups), eps=eps, return_stats=True)
    y = affine(h.reshape(np.shape(x)), weight, bias, [1])
    return (y, middle[..., 0], rstd[..., 0]) if return_stats else y


def _channel_gradients(dy: ArrayLike, h: Array, weight: ArrayLike | None) -> tuple[Array, Array]:
    """``(dweight, dbias)``."""
    others, shape = [0, *range(2, h.ndim)], h.shape[1:2] if weight is None else np.shape(weight)
    return sum(wide(dy) * h, others).reshape(shape), sum(wide(dy), others).reshape(shape)


@quiet
def group_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    rstd: ArrayLike | None = None,
    eps: float = 1e-5,
    order: str = "C",
) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)``. Statistics that are given are taken as they are."""
    shape, rows = np.shape(x), _grouped(x, groups)
    g = _grouped(affine(wide(dy), weight, None, [1]), groups)
    dx = layer_norm_backward(g, rows, mean=mean, rstd=rstd, eps=eps)[0]
    h = _standardise_with(rows, mean, rstd, (2,), eps, centre=True)[0]
    return dx.reshape(shape), *_channel_gradients(dy, h.reshape(shape), weight)


def _over_batch(x: Array, mean: ArrayLike | None, var: ArrayLike | None, eps: float) -> tuple[Array, Array, Array]:
    """`h`, the mean and rstd of each channel."""
    rstd = None if var is None else 1 / np.sqrt(wide(var) + eps)
    return _standardise_with(x, mean, rstd, (0, *range(2, x.ndim)), eps, centre=True)


@quiet
def batch_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    eps: float = 1e-5,
    return_stats: bool = False,
    order: str = "C",
) -> Any:
    """``(x - mean) / sqrt(var + eps) * weight + bias`` for each channel; with `return_stats`, ``(y, mean, var)``."""
    h, middle, _ = _over_batch(wide(x), mean, var, eps)
    y = affine(h, weight, bias, [1])
    if not return_stats:
        return y
    return y, middle.ravel(), (_over_batch(wide(x), None, None, 0)[2] ** -2 if var is None else wide(var)).ravel()


@quiet
def batch_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    training: bool = True,
    eps: float = 1e-5,
    order: str = "C",
) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)``. Unless `training`, the statistics are constants."""
    h, _, rstd = _over_batch(wide(x), mean, var, eps)
    g = affine(wide(dy), weight, None, [1])
    dx = _through_statistics(g, h, rstd, (0, *range(2, h.ndim)), centre=True) if training else g * rstd
    return dx, *_channel_gradients(dy, h, weight)
