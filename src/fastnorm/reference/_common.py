"""What the twins of several families share."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Ints = int | Sequence[int]
Padding = Ints | Sequence[Sequence[int]] | str

# NaN and inf are ordinary values here, as they are in the kernels.
quiet = np.errstate(all="ignore")


def wide(x: ArrayLike) -> Array:
    return np.asarray(x).astype(np.float64, order="C")


def sorted_axes(axis: Ints | None, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim) if axis is None else sorted(normalize_axis_tuple(axis, ndim)))


def _along(parameter: ArrayLike, shape: Sequence[int], axes: Sequence[int]) -> Array:
    """A weight or bias, shaped to broadcast along `axes` of an array of `shape`."""
    return wide(parameter).reshape([n if i in axes else 1 for i, n in enumerate(shape)])


def affine(h: Array, weight: ArrayLike | None, bias: ArrayLike | None, axes: Sequence[int]) -> Array:
    y = h if weight is None else h * _along(weight, h.shape, axes)
    return y if bias is None else y + _along(bias, h.shape, axes)


def transposed(a: Array, transpose: bool = True) -> Array:
    return a.swapaxes(-1, -2) if transpose and a.ndim > 1 else a
