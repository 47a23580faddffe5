"""Twins of attention and the rotary embedding."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastnorm.reference._common import Array, quiet, transposed, wide
from fastnorm.reference._reduce import broadcast_to_backward, sum
from fastnorm.reference._softmax import softmax

__all__ = ["attention", "attention_backward", "rope", "rope_backward"]


@quiet
def rope(x: ArrayLike, cos: ArrayLike, sin: ArrayLike, *, interleaved: bool = False) -> Array:
    """Rotate pairs of features: neighbours if `interleaved`, otherwise one from each half."""
    x, cos, sin = wide(x), wide(cos), wide(sin)
    half = x.shape[-1] // 2
    first, second = (np.s_[..., 0::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :half], np.s_[..., half:])
    y = np.empty_like(x)
    y[first] = x[first] * cos - x[second] * sin
    y[second] = x[second] * cos + x[first] * sin
    return y


def rope_backward(dy: ArrayLike, cos: ArrayLike, sin: ArrayLike, *, interleaved: bool = False) -> Array:
    """Rotate the other way."""
    return rope(dy, cos, -wide(sin), interleaved=interleaved)


def _for_each_head(q: Array, t: Array) -> Array:
    """`k` or `v`, with each head repeated for the query heads that it serves."""
    is_shared = min(q.ndim, t.ndim) > 2 and q.shape[-3] > t.shape[-3]
    return np.repeat(t, q.shape[-3] // t.shape[-3], axis=-3) if is_shared else t


def _scale(q: Array, scale: float | None) -> float:
    return 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale


def _scores(q: Array, k: Array, mask: ArrayLike | None, causal: bool, scale: float) -> tuple[Array, NDArray[np.bool_]]:
    """The scores, which are -inf for hidden keys, and which keys are seen."""
    scores = q @ transposed(k) * scale
    queries, keys = scores.shape[-2:]
    seen = np.tri(queries, keys, keys - queries if causal else keys, dtype=bool)
    if mask is not None:
        added = np.where(mask, 0.0, -np.inf) if np.asarray(mask).dtype == bool else wide(mask)
        scores, seen = scores + added, seen & (added != -np.inf)
    return np.where(seen, scores, -np.inf), seen


def _product_where(seen: NDArray[np.bool_], a: Array, b: Array) -> Array:
    """``a @ b``, with only the terms whose element of `a` is seen."""
    if np.isfinite(b).all():
        return np.where(seen, a, 0) @ b
    return sum(np.where(seen[..., None], a[..., None] * b[..., None, :, :], 0), -2)


def _dropout_factors(p: float, keep: ArrayLike) -> Array:
    return wide(keep) * (1 / (1 - p) if p < 1 else 0)


@quiet
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    keep: ArrayLike = True,
    return_stats: bool = False,
) -> Array | tuple[Array, Array]:
    """``softmax(scale * q @ k.T + mask) @ v``. A hidden key adds nothing, whatever its `k` and `v` hold.

    In place of `rng`, `keep` says which weights dropout has kept.
    """
    q = wide(q)
    scores, seen = _scores(q, _for_each_head(q, wide(k)), mask, causal, _scale(q, scale))
    y = _product_where(seen, softmax(scores) * _dropout_factors(dropout, keep), _for_each_head(q, wide(v)))
    if not return_stats:
        return y
    return y, np.broadcast_to(np.logaddexp.reduce(scores, -1), y.shape[:-1]).copy()


@quiet
def attention_backward(
    dy: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    y: ArrayLike | None = None,
    logsumexp: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    keep: ArrayLike = True,
) -> tuple[Array, Array, Array]:
    """The gradients of `attention`. `y` and `logsumexp` only save time, so they are not read."""
    dy, q, k, v = wide(dy), wide(q), wide(k), wide(v)
    all_k, all_v, scale, factors = (
        _for_each_head(q, k),
        _for_each_head(q, v),
        _scale(q, scale),
        _dropout_factors(dropout, keep),
    )
    scores, seen = _scores(q, all_k, mask, causal, scale)
    weights, seen = softmax(scores), np.broadcast_to(seen, (*dy.shape[:-1], k.shape[-2]))
    slopes = dy @ transposed(all_v) * factors
    dscores = scale * weights * (slopes - np.where(seen, weights * slopes, 0).sum(-1, keepdims=True))

    def of_keys(a: Array, b: Array, like: Array) -> Array:
        each = _product_where(seen.mT, a.mT, b)
        if like.ndim > 2 and each.shape[-3] > like.shape[-3]:
            each = each.reshape(
                *each.shape[:-3], like.shape[-3], each.shape[-3] // like.shape[-3], *each.shape[-2:]
            ).sum(-3)
        return broadcast_to_backward(each, like.shape)

    dq = broadcast_to_backward(_product_where(seen, dscores, all_k), q.shape)
    return dq, of_keys(dscores, q, k), of_keys(weights * factors, dy, v)
