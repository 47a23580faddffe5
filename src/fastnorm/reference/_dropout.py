"""Twins of dropout and its masks."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastnorm.reference._common import Array, Ints, quiet, wide

__all__ = ["dropout", "dropout_backward", "pack_mask", "unpack_mask"]


def pack_mask(keep: ArrayLike) -> NDArray[np.uint8]:
    """One bit for each element in C order, least significant first, zero-padded to a multiple of 16 bytes."""
    packed = np.packbits(np.ravel(keep), bitorder="little")
    return np.concatenate([packed, np.zeros(-packed.size % 16, np.uint8)])


def unpack_mask(mask: ArrayLike, shape: Ints) -> NDArray[np.bool_]:
    """The bool array of `shape` that `mask` holds."""
    bits = np.unpackbits(np.asarray(mask, np.uint8), bitorder="little")
    return bits[: int(np.prod(shape))].reshape(shape).astype(bool)


def _masked(x: Array, mask: ArrayLike) -> Array:
    return x * (np.asarray(mask) if np.asarray(mask).dtype == bool else unpack_mask(mask, x.shape))


@quiet
def dropout(x: ArrayLike, p: float, mask: ArrayLike) -> Array:
    """The values that dropout gives when it has drawn `mask`, which is packed or bool."""
    return _masked(wide(x), mask) * (1 / (1 - p) if p < 1 else 0)


@quiet
def dropout_backward(dy: ArrayLike, mask: ArrayLike, scale: float) -> Array:
    """``dy * mask * scale``, except that a `scale` of 1 gives `dy`, and one of 0 or inf gives zeros."""
    dy = wide(dy)
    if dy.ndim == 0 and np.size(mask) == 0:
        return np.zeros(np.shape(mask))
    if scale in (0, math.inf):
        return np.zeros_like(dy)
    return dy if scale == 1 else _masked(dy, mask) * scale
