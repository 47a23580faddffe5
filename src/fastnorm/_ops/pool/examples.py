"""Calls of pooling, for warm-up, the demo and the tests."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastnorm._ops.common.example import Demo, Drawn, Example, WarmUpOnly, data


def _channels_last(array: Any) -> np.ndarray:
    return np.moveaxis(np.moveaxis(np.asarray(array), 1, -1).copy(), -1, 1)


# The input's shape, the result's spatial axes, and the size, stride and padding.
_CASES = {
    "hop 1": ((2, 3, 4, 37), (4, 37), 3, 1, 1),
    "hop 2": ((1, 7, 3, 5, 41), (2, 3, 21), 3, 2, 1),
    "short rows": ((3, 5, 6, 6), (3, 3), 2, 2, 0),
    "hop 3": ((2, 3, 59), (20,), 2, 3, 0),
    "wide windows": ((1, 5, 3, 70), (1, 3), (2, 21), (2, 24), 0),
    "many channels": ((1, 83, 5, 6), (3, 3), 3, 2, 1),  # which Fortran order makes contiguous
    "global": ((2, 5, 7, 7), (1, 1), 7, 7, 0),
    "large": ((2, 19, 83, 85), (42, 43), 3, 2, 1),
}


def _calls(kind: type[Example], name: str, x: Drawn, dy: Drawn, *window: Any, **options: Any) -> Iterator[Example]:
    yield kind("max_pool", name, x, *window, batch=[0], **options)
    yield kind("avg_pool", name, x, *window, **options)
    yield kind("max_pool_backward", name, dy, x, *window, batch=[0, 1], **options)
    yield kind("avg_pool_backward", name, dy, x.shape, *window, **options)


def _paths() -> Iterator[Example]:
    for name, (shape, pooled, *window) in _CASES.items():
        warms = name in ("hop 1", "wide windows", "global")  # the rest differ from these only at run time
        yield from _calls(Example, name, data(*shape), data(*shape[:2], *pooled), *window, warms=warms)
    x, dy = (data(2, 83, *sides).through(_channels_last) for sides in ((5, 6), (3, 3)))
    yield from _calls(WarmUpOnly, "channels last", x, dy, 3, 2, 1, order="K")


def _pool(combine: np.ufunc, x: np.ndarray) -> np.ndarray:
    """Rows first, which halves the work on strided columns."""
    rows = combine(x[..., ::2, :], x[..., 1::2, :]).reshape(-1, 2)
    return np.asarray(combine(rows[:, 0], rows[:, 1])).reshape(*x.shape[:2], x.shape[2] // 2, -1)


def _spread(dy: np.ndarray) -> np.ndarray:
    return np.stack([dy, dy], -1).reshape(*dy.shape[:-1], -1).repeat(2, -2)


def _max_pool_backward(dy: np.ndarray, x: np.ndarray, size: int) -> np.ndarray:
    dx = _spread(dy)
    dx *= x == _spread(_pool(np.maximum, x))
    return dx


def _demos() -> Iterator[Demo]:
    title, x = "64 x 112 x 112, 2 x 2", data(1, 64, 112, 112)
    yield Demo("max_pool", title, x, 2, numpy=lambda x, size: _pool(np.maximum, x))
    yield Demo("avg_pool", title, x, 2, numpy=lambda x, size: _pool(np.add, x) / 4)
    dy = data(1, 64, 56, 56)
    yield Demo("max_pool_backward", title, dy, x, 2, numpy=_max_pool_backward)
    yield Demo("avg_pool_backward", title, dy, x.shape, 2, numpy=lambda dy, shape, size: _spread(dy / 4))


EXAMPLES = [*_paths(), *_demos()]
