"""Scaled dot-product attention, rotary position embedding, and their gradients."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnorm._ops.attention.backward_plan import plan_attention_backward
from fastnorm._ops.attention.plan import plan_attention
from fastnorm._ops.attention.rope_plan import plan_rope, plan_rope_backward
from fastnorm._plan.arguments import ArrayLike, Outs, needs_of, outs_of, real
from fastnorm._plan.operation import operation

_attention = operation(plan_attention)
_attention_backward = operation(plan_attention_backward)
_rope = operation(plan_rope)
_rope_backward = operation(plan_rope_backward)

_OVERLAP_WORK: Any = 1000  # NumPy's search for a shared element gives up after this many steps


def _seed(p: float, rng: Any) -> np.ndarray | None:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout is {p}, expected a probability from 0 to 1")
    return np.random.default_rng(rng).integers(0, 2**32, 2, np.uint32) if p else None


def _are_disjoint(outs: Sequence[Any]) -> bool:
    """The executor compares only extents, by which the views into one packed array overlap."""
    pairs = itertools.combinations([out for out in outs if isinstance(out, np.ndarray)], 2)
    return not any(np.may_share_memory(a, b, _OVERLAP_WORK) for a, b in pairs)


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    rng: Any = None,
    return_stats: bool = False,
    out: np.ndarray | None = None,
) -> Any:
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
    dropout : float
        The probability of zeroing each weight after the softmax. The others are scaled by ``1 / (1 - dropout)``.
    rng : seed or numpy.random.Generator, optional
        Whatever `numpy.random.default_rng` takes. Whether a weight is dropped depends only on it, `dropout`, and the
        weight's head, query and key. Pass the same integer to `attention_backward`.
    return_stats : bool
        Also return `logsumexp`, for `attention_backward`.
    out : ndarray, optional
        Receives `y`.

    Returns
    -------
    y : ndarray
        Of shape ``(..., heads, T, E_v)`` and `q`'s type.
    logsumexp : ndarray
        With `return_stats`: that of each query's scores, float64, of shape ``(..., heads, T)``. It is ``-inf`` for a
        query that sees nothing.

    Examples
    --------
    >>> q = k = np.zeros((1, 2, 4))
    >>> fn.attention(q, k, [[[1.0], [3.0]]], causal=True)
    array([[[1.],
            [2.]]])
    """
    p = real("dropout", dropout)
    options = bool(causal), None if scale is None else real("scale", scale), p, bool(return_stats)
    return _attention(options, q, k, v, mask, _seed(p, rng) if p else None, out)


def attention_backward(
    dy: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    y: ArrayLike = None,
    logsumexp: ArrayLike = None,
    mask: ArrayLike = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    rng: Any = None,
    needs: Sequence[bool] = (True, True, True),
    out: Outs = None,
) -> Any:
    """Return the gradients of `attention`, in memory that is linear in the length.

    A key and a query that is hidden from it have no effect on each other's gradients, even if they hold NaN.

    Parameters
    ----------
    dy : array_like
        Of the shape of `attention`'s result.
    q, k, v : array_like
        As in `attention`.
    y, logsumexp : array_like, optional
        What ``attention(..., return_stats=True)`` returned. Unless both are given, both are computed again.
    mask : array_like, optional
        As in `attention`. An additive one gets no gradient.
    causal : bool
    scale : float, optional
    dropout : float
    rng : seed or numpy.random.Generator
        Required with `dropout`: the forward's seed, or a generator in the state that the forward's had.
    needs : tuple of 3 bools
        Which gradients to compute.
    out : tuple of 3 ndarrays or Nones, optional
        Receive the gradients. They may be views into one packed array.

    Returns
    -------
    dq, dk, dv : ndarray or None
        Each with the shape and type of its input, and so summed over shared heads and broadcast axes.

    Examples
    --------
    >>> q = k = np.zeros((1, 2, 4))
    >>> dq, dk, dv = fn.attention_backward(np.ones((1, 2, 1)), q, k, [[[1.0], [3.0]]], causal=True)
    >>> dv
    array([[[1.5],
            [0.5]]])
    """
    p, outs = real("dropout", dropout), outs_of(out, 3)
    seed = _seed(p, rng)
    if p and rng is None:
        raise ValueError("rng is None, expected the seed with which attention drew its dropout")
    scale = None if scale is None else real("scale", scale)
    options = bool(causal), scale, p, needs_of(needs, 3), out is None or _are_disjoint(outs)
    return _attention_backward(options, dy, q, k, v, y, logsumexp, mask, seed, *outs)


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


def rope_backward(
    dy: ArrayLike, cos: ArrayLike, sin: ArrayLike, *, interleaved: bool = False, out: np.ndarray | None = None
) -> np.ndarray:
    """Return the gradient of `rope` with respect to `x`, which is `dy` rotated the other way.

    Parameters
    ----------
    dy : array_like
        Of shape ``(..., T, E)``, with an even ``E``.
    cos, sin : array_like
        As in `rope`.
    interleaved : bool
    out : ndarray, optional
        Receives the result; it may be `dy`.

    Returns
    -------
    ndarray
        Of `dy`'s shape and type.

    Examples
    --------
    >>> fn.rope_backward([[-2.0, 1.0]], [[0.0]], [[1.0]])
    array([[1., 2.]])
    """
    return _rope_backward((bool(interleaved),), dy, cos, sin, out)
