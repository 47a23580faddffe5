"""Calls of attention and the rotary embedding, for warm-up, the demo and the tests."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastnorm._ops.common.example import Demo, Example, WarmUpOnly, bools, data, statistics, weights
from fastnorm._ops.softmax.examples import plain_softmax, plain_softmax_backward

_DROPOUT: dict[str, Any] = {"dropout": 0.3, "rng": 1}
_TRAINING = _DROPOUT | {"return_stats": True}


def _rope_paths() -> Iterator[Example]:
    for name, (heads, length, half) in {"tails": (3, 7, 19), "large": (9, 451, 33)}.items():
        x, table = data(heads, length, 2 * half), weights(length, half)
        for op in "rope", "rope_backward":
            yield Example(op, name, x, table, table)
            yield Example(op, f"{name} interleaved", x, table, table, interleaved=True)


def _attention_paths() -> Iterator[Example]:
    # Query heads, key heads, queries, keys, features, options.
    cases: dict[str, tuple[int, int, int, int, int, dict[str, Any]]] = {
        "one query": (4, 2, 1, 131, 19, {}),
        "one query masked": (3, 3, 1, 131, 19, {"mask": bools(131)}),
        "few queries causal": (2, 1, 3, 70, 19, {"causal": True}),
        "many queries": (3, 3, 37, 41, 19, {}),
        "many queries causal": (4, 2, 37, 70, 35, {"causal": True}),
        "bool mask": (2, 2, 37, 41, 19, {"mask": bools(2, 1, 1, 41)}),
        "additive mask": (2, 2, 37, 41, 19, {"mask": weights(37, 41)}),
        "large one query": (4, 2, 1, 1031, 67, {}),
        "parts of the keys": (1, 1, 9, 1031, 19, {"causal": True}),
        "large": (2, 2, 131, 301, 35, {"causal": True}),
        "one query training": (4, 2, 1, 131, 19, _TRAINING),
        "large training": (1, 1, 37, 1031, 19, _TRAINING),
    }
    for name, (heads, key_heads, queries, keys, width, options) in cases.items():
        cache = weights(2, key_heads, keys, width)
        yield Example("attention", name, data(2, heads, queries, width), cache, cache, **options)
    for queries, cache in itertools.product((1, 8), (data(2, 2), weights(2, 2))):
        yield WarmUpOnly("attention", "type of the mask", data(queries, 2), cache, cache, mask=weights(2))


def _backward_paths() -> Iterator[Example]:
    # Query heads, key heads, queries, keys, features, options.
    cases: dict[str, tuple[int, int, int, int, int, dict[str, Any]]] = {
        "one query": (4, 2, 1, 75, 19, {"mask": bools(75)}),
        "causal": (2, 1, 70, 77, 19, {"causal": True}),
        "additive mask with dropout": (2, 2, 37, 41, 19, {"mask": weights(37, 41)} | _DROPOUT),
        "saved statistics": (2, 2, 9, 11, 19, {"y": data(2, 2, 9, 19), "logsumexp": statistics(2, 2, 9)}),
        "large": (4, 1, 131, 201, 35, {"causal": True} | _DROPOUT),
    }
    for name, (heads, key_heads, queries, keys, width, options) in cases.items():
        q, cache = data(2, heads, queries, width), weights(2, key_heads, keys, width)
        yield Example("attention_backward", name, q, q, cache, cache, **options)
    q, cache = data(2, 2, 9, 19), weights(1, 11, 19)
    yield Example("attention_backward", "broadcast keys", q, q, cache, cache)
    for q, cache in itertools.product((data(1, 2), data(8, 2)), (data(2, 2), weights(2, 2))):
        yield WarmUpOnly("attention_backward", "type of the mask", q, q, cache, cache, mask=weights(2))


def _probabilities(q: np.ndarray, k: np.ndarray) -> np.ndarray:
    scores = (q / 8) @ k.mT
    return plain_softmax(scores, out=scores)


def _attention_backward(dy: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, ...]:
    p, slopes = _probabilities(q, k), (dy / 8) @ v.mT
    dscores = plain_softmax_backward(slopes, p, out=slopes)
    return dscores @ k, dscores.mT @ q, p.mT @ dy


def _rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    """On whole rows, since NumPy is slow on short runs."""
    y = np.roll(x, cos.shape[-1], -1)
    y *= np.concatenate([-sin, sin], -1)
    y += x * np.concatenate([cos, cos], -1)
    return y


def _demos() -> Iterator[Demo]:
    title, heads, table = "12 heads, 256 x 64", data(12, 256, 64), weights(256, 32)
    yield Demo("rope", title, heads, table, table, numpy=_rope)
    yield Demo("attention", title, heads, heads, heads, numpy=lambda q, k, v: _probabilities(q, k) @ v)
    yield Demo("rope_backward", title, heads, table, table, numpy=lambda dy, cos, sin: _rope(dy, cos, -sin))
    yield Demo("attention_backward", title, heads, heads, heads, heads, numpy=_attention_backward)


EXAMPLES = [*_rope_paths(), *_attention_paths(), *_backward_paths(), *_demos()]
