"""Twins of attention and the rotary embedding."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.reference._common import Array, quiet, transposed, wide
from fastnorm.reference._reduce import sum
from fastnorm.reference._softmax import softmax

__all__ = ["attention", "rope"]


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


@quiet
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    """``softmax(scale * q @ k.T + mask) @ v``. A hidden key adds nothing, whatever its `k` and `v` hold."""
    q, k, v = wide(q), wide(k), wide(v)
    if k.ndim > 2 and q.shape[-3] > k.shape[-3]:
        k, v = (np.repeat(t, q.shape[-3] // t.shape[-3], axis=-3) for t in (k, v))
    scores = q @ transposed(k) * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)
    queries, keys = scores.shape[-2:]
    seen = np.tri(queries, keys, keys - queries if causal else keys, dtype=bool)
    if mask is not None:
        added = np.where(mask, 0.0, -np.inf) if np.asarray(mask).dtype == bool else wide(mask)
        scores, seen = scores + added, seen & (added != -np.inf)
    weights = softmax(np.where(seen, scores, -np.inf))
    if np.isfinite(v).all():
        return weights @ v
    return sum(np.where(seen[..., None], weights[..., None] * v[..., None, :, :], 0), -2)
