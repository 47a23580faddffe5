"""Calls of dropout and its masks, for warm-up, the demo and the tests."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastnorm._ops.common.example import FLOAT32, Demo, Example, WarmUpOnly, bits, bools, data


def _paths() -> Iterator[Example]:
    for name, shape in {"one byte": (5,), "tails": (7, 67), "large": (515, 517)}.items():
        yield Example("dropout", name, data(*shape), 0.25, rng=1)
        yield Example("dropout_backward", name, data(*shape), bits(*shape), 1.25)
        yield Example("pack_mask", name, bools(*shape), dtypes=[FLOAT32])
        yield Example("unpack_mask", name, bits(*shape), shape, dtypes=[FLOAT32])
    yield Example("dropout_backward", "bool mask", data(7, 67), bools(67), 1.25)
    yield WarmUpOnly("dropout_backward", "strided mask", data(16), bits(16).through(np.flip), 1.25)
    across = data(5, 3).through(np.transpose)
    yield WarmUpOnly("dropout", "across", data(3, 5), 0.25, rng=1, out=across)
    yield WarmUpOnly("dropout_backward", "across", data(3, 5), bits(3, 5), 1.25, out=across)


def _dropout(x: np.ndarray, p: float) -> tuple[Any, ...]:
    keep = np.random.default_rng(0).random(x.shape, dtype=np.float32) >= p
    return _kept(x, keep, 1 / (1 - p)), keep


def _kept(x: np.ndarray, keep: np.ndarray, scale: float) -> np.ndarray:
    y = keep.astype(x.dtype)  # quicker than the cast within a product
    y *= x
    y *= scale
    return y


def _compare_dropout(result: tuple[Any, ...], twin: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """Any fair mask is right, so check the values against the mask that came with them, and its share against p."""
    (y, mask), (x, p) = result, arguments
    keep = _unpack(mask, x.shape)
    is_fair = abs(keep.mean() - (1 - p)) < 0.01
    return (y, is_fair), (x.astype(np.float64) * keep / (1 - p), 1.0)


def _unpack(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.unpackbits(mask, bitorder="little").reshape(shape)


def _dropout_backward(dy: np.ndarray, mask: np.ndarray, scale: float) -> np.ndarray:
    return _kept(dy, _unpack(mask, dy.shape), scale)


def _demos() -> Iterator[Demo]:
    title, x = "1024 x 768", data(1024, 768)
    yield Demo("dropout", title, x, 0.1, rng=0, numpy=_dropout, compare=_compare_dropout)
    yield Demo("dropout_backward", title, x, bits(*x.shape), 2.0, numpy=_dropout_backward)


EXAMPLES = [*_paths(), *_demos()]
