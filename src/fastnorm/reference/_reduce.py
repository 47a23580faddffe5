"""Twins of the sums, the means and broadcasting."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.reference._common import Array, Ints, quiet, sorted_axes, wide

__all__ = ["broadcast_to", "broadcast_to_backward", "mean", "mean_backward", "sum", "sum_backward"]


def _kept(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    """The shape that a reduction over `axes` leaves with ``keepdims=True``."""
    return tuple(1 if i in axes else n for i, n in enumerate(shape))


@quiet
def sum(a: ArrayLike, axis: Ints | None = None, *, keepdims: bool = False) -> Array:
    """The sum over `axis`."""
    axes = sorted_axes(axis, np.ndim(a))
    last = tuple(range(-len(axes), 0))
    # NumPy sums pairwise only along contiguous axes. Along the others its error grows with the length.
    total: Array = wide(np.moveaxis(np.asarray(a), axes, last)).sum(last)
    return np.expand_dims(total, axes) if keepdims else total


@quiet
def mean(a: ArrayLike, axis: Ints | None = None, *, keepdims: bool = False) -> Array:
    """The mean over `axis`; NaN if there is nothing to average."""
    return sum(a, axis, keepdims=keepdims) / math.prod(np.shape(a)[i] for i in sorted_axes(axis, np.ndim(a)))


def broadcast_to(array: ArrayLike, shape: Sequence[int]) -> Array:
    """`array` repeated to fill `shape`."""
    return np.broadcast_to(wide(array), shape)


def sum_backward(dy: ArrayLike, shape: Sequence[int], axis: Ints | None = None) -> Array:
    """`dy` repeated along the summed axes."""
    return broadcast_to(wide(dy).reshape(_kept(shape, sorted_axes(axis, len(shape)))), shape).copy()


@quiet
def mean_backward(dy: ArrayLike, shape: Sequence[int], axis: Ints | None = None) -> Array:
    """`dy` shared out along the averaged axes."""
    return sum_backward(dy, shape, axis) / math.prod(shape[i] for i in sorted_axes(axis, len(shape)))


def broadcast_to_backward(dy: ArrayLike, shape: Sequence[int]) -> Array:
    """`dy` summed over the axes along which an array of `shape` was repeated."""
    aligned = (1,) * (np.ndim(dy) - len(shape)) + tuple(shape)
    return np.asarray(sum(dy, [i for i, n in enumerate(aligned) if n == 1])).reshape(shape)
