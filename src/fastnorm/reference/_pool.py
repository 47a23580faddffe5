"""Twins of pooling. They take ``order`` and ignore it, since it changes no value."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.reference._common import Array, Ints, quiet, wide

__all__ = ["avg_pool", "avg_pool_backward", "max_pool", "max_pool_backward"]


class _Windows:
    """The windows over an input of one shape."""

    def __init__(self, shape: Sequence[int], size: Ints, stride: Ints | None, padding: Ints, ceil_mode: bool) -> None:
        self.lengths = np.array(shape[2:])
        options = size, size if stride is None else stride, padding
        self.size, self.stride, self.padding = (np.broadcast_to(option, len(self.lengths)) for option in options)
        room = self.lengths + 2 * self.padding - self.size
        counts = (-(-room // self.stride) if ceil_mode else room // self.stride) + 1
        if ceil_mode:
            counts -= (counts - 1) * self.stride >= self.lengths + self.padding
        self.shape = (*shape[:2], *counts)

    def each(self, count_include_pad: bool = False) -> Iterator[tuple[Any, Any, int]]:
        """A window's index in the result, that of its part of the input, and the divisor of its average."""
        margin = self.padding * count_include_pad
        for position in np.ndindex(self.shape[2:]):
            start = position * self.stride - self.padding
            counted = np.minimum(start + self.size, self.lengths + margin) - np.maximum(start, -margin)
            yield (..., *position), (..., *map(slice, np.maximum(start, 0), start + self.size)), counted.prod()


def _flat(window: Array) -> Array:
    return window.reshape(*window.shape[:2], np.prod(window.shape[2:]))


@quiet
def max_pool(
    x: ArrayLike,
    size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    *,
    ceil_mode: bool = False,
    order: str = "C",
) -> Array:
    """The maximum of each window."""
    x = wide(x)
    windows = _Windows(x.shape, size, stride, padding, ceil_mode)
    y = np.empty(windows.shape)
    for at, window, _ in windows.each():
        y[at] = _flat(x[window]).max(-1)
    return y


@quiet
def max_pool_backward(
    dy: ArrayLike,
    x: ArrayLike,
    size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    *,
    ceil_mode: bool = False,
    order: str = "C",
) -> Array:
    """Each window's dy goes to the element that `np.argmax` picks."""
    dy, x = wide(dy), wide(x)
    dx = np.zeros(x.shape)
    for at, window, _ in _Windows(x.shape, size, stride, padding, ceil_mode).each():
        values = _flat(x[window])
        wins = np.arange(values.shape[-1]) == values.argmax(-1, keepdims=True)
        dx[window] += np.where(wins, dy[at][..., None], 0).reshape(x[window].shape)
    return dx


@quiet
def avg_pool(
    x: ArrayLike,
    size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    order: str = "C",
) -> Array:
    """The average of each window."""
    x = wide(x)
    windows = _Windows(x.shape, size, stride, padding, ceil_mode)
    y = np.empty(windows.shape)
    for at, window, divisor in windows.each(count_include_pad):
        y[at] = _flat(x[window]).sum(-1) / divisor
    return y


@quiet
def avg_pool_backward(
    dy: ArrayLike,
    shape: Sequence[int],
    size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    order: str = "C",
) -> Array:
    """Each element of a window gets an equal share of its dy."""
    dy, dx = wide(dy), np.zeros(shape)
    for at, window, divisor in _Windows(shape, size, stride, padding, ceil_mode).each(count_include_pad):
        dx[window] += np.expand_dims(dy[at], tuple(range(2, dx.ndim))) / divisor
    return dx
