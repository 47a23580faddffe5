"""Scaled dot-product attention, and rotary position embedding."""

import numpy as np

from fastnorm._ops.attention.plan import plan_attention, plan_rope
from fastnorm._plan.arguments import ArrayLike, real
from fastnorm._plan.operation import operation

_attention = operation(plan_attention)
_rope = operation(plan_rope)


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike = None,
    causal: bool = False,
    scale: float | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return ``softmax(scale * q @ k.T + mask) @ v``, without ever storing the whole score matrix.

    A hidden key has no effect, even if it holds NaN. A query that may see nothing gives zeros.

    Parameters
    ----------
    q : array_like
        Of shape ``(..., heads, T, E)``. Like the others, it is read where it lies.
    k, v : array_like
        Of shapes ``(..., key_heads, S, E)`` and ``(..., key_heads, S, E_v)``. Each key head serves
        ``heads / key_heads`` consecutive query heads.
    mask : array_like, optional
        Bool (true = attend) or additive. Broadcasts to ``(..., heads, T, S)``.
    causal : bool
        Hide later keys. The last query sees every key, as a key-value cache needs.
    scale : float, optional
        ``1 / sqrt(E)`` by default.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of shape ``(..., heads, T, E_v)`` and `q`'s type.

    Examples
    --------
    >>> q = k = np.zeros((1, 2, 4))
    >>> fn.attention(q, k, [[[1.0], [3.0]]], causal=True)
    array([[[1.],
            [2.]]])
    """
    return _attention((bool(causal), None if scale is None else real("scale", scale)), q, k, v, mask, out)


def rope(
    x: ArrayLike, cos: ArrayLike, sin: ArrayLike, *, interleaved: bool = False, out: np.ndarray | None = None
) -> np.ndarray:
    """Rotate pairs of features: ``(a, b)`` becomes ``(a cos - b sin, b cos + a sin)``.

    Parameters
    ----------
    x : array_like
        Of shape ``(..., T, E)``, with an even ``E``.
    cos, sin : array_like
        Broadcast to ``(..., T, E / 2)``.
    interleaved : bool
        Pair neighbouring features, instead of the two halves.
    out : ndarray, optional
        Receives the result; it may be a slice of a key cache.

    Returns
    -------
    ndarray
        Of `x`'s shape and type.

    Examples
    --------
    >>> fn.rope([[1.0, 2.0]], [[0.0]], [[1.0]])
    array([[-2.,  1.]])
    """
    return _rope((bool(interleaved),), x, cos, sin, out)
