"""Calls of attention and the rotary embedding, for warm-up, the demo and the tests."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastnorm._ops.common.example import Demo, Example, WarmUpOnly, bools, data, weights
from fastnorm._ops.softmax.examples import plain_softmax


def _rope_paths() -> Iterator[Example]:
    for name, (heads, length, half) in {"tails": (3, 7, 19), "large": (9, 451, 33)}.items():
        x, table = data(heads, length, 2 * half), weights(length, half)
        yield Example("rope", name, x, table, table)
        yield Example("rope", f"{name} interleaved", x, table, table, interleaved=True)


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
    }
    for name, (heads, key_heads, queries, keys, width, options) in cases.items():
        cache = weights(2, key_heads, keys, width)
        yield Example("attention", name, data(2, heads, queries, width), cache, cache, **options)
    for queries, cache in itertools.product((1, 8), (data(2, 2), weights(2, 2))):
        yield WarmUpOnly("attention", "type of the mask", data(queries, 2), cache, cache, mask=weights(2))


def _rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _demos() -> Iterator[Demo]:
    title, heads, table = "12 heads, 256 x 64", data(12, 256, 64), weights(256, 32)
    yield Demo("rope", title, heads, table, table, numpy=_rope)
    yield Demo("attention", title, heads, heads, heads, numpy=lambda q, k, v: plain_softmax(q @ k.mT / 8) @ v)


EXAMPLES = [*_rope_paths(), *_attention_paths(), *_demos()]
