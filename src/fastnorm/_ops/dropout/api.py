"""Dropout, and the packed masks that it leaves for the backward pass."""

import math
from typing import Any

import numpy as np

from fastnorm._ops.dropout.plan import check_packed, padded_bytes, plan_dropout, plan_dropout_backward
from fastnorm._plan.arguments import ArrayLike, Axes, as_array, integers, real, shape_of
from fastnorm._plan.operation import operation
from fastnorm._simd.value import ceil_div

_forward = operation(plan_dropout)
_backward = operation(plan_dropout_backward)


def dropout(
    x: ArrayLike, p: float = 0.5, *, rng: Any = None, out: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Zero each element with probability `p`, and scale the others by ``1 / (1 - p)``.

    It multiplies: a dropped inf gives NaN, and a dropped negative number -0.

    Parameters
    ----------
    x : array_like
    p : float
        From 0 to 1.
    rng : seed or numpy.random.Generator, optional
        Whatever `numpy.random.default_rng` takes. The mask depends only on it, `p` and the number of elements.
    out : ndarray, optional
        Receives `y`.

    Returns
    -------
    y : ndarray
        Of `x`'s shape and type.
    mask : ndarray
        Packed, as by `pack_mask`.

    Examples
    --------
    >>> y, mask = fn.dropout(np.ones(100, np.float32), 0.5, rng=0)
    >>> np.array_equal(y, 2 * fn.unpack_mask(mask, 100))
    True
    """
    options = (real("p", p),)
    key = np.random.default_rng(rng).integers(0, 2**32, 2, np.uint32)
    return _forward(options, x, key, out)


def dropout_backward(dy: ArrayLike, mask: ArrayLike, scale: float, *, out: np.ndarray | None = None) -> np.ndarray:
    """Return the gradient of `dropout`: ``dy * mask * scale``.

    Parameters
    ----------
    dy : array_like
    mask : array_like
        Packed uint8, with or without its padding; or bool, broadcasting to `dy`.
    scale : float
        ``1 / (1 - p)``: 0 or at least 1. 1 gives a copy of `dy`; 0 and inf give zeros.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `dy`'s shape and type.

    Examples
    --------
    >>> fn.dropout_backward([1.0, 2.0, 3.0], np.uint8([0b101]), 2)
    array([2., 0., 6.])
    """
    return _backward((scale + 0.0 if type(scale) is float else real("scale", scale),), dy, mask, out)


def pack_mask(keep: ArrayLike) -> np.ndarray:
    """Pack a bool mask into bits.

    Parameters
    ----------
    keep : array_like of bool

    Returns
    -------
    ndarray of uint8
        One bit for each element in C order, the least significant first, 1 for kept, zero-padded to a multiple of 16
        bytes.

    Examples
    --------
    >>> fn.pack_mask([True, False, True])[:2]
    array([5, 0], dtype=uint8)
    """
    array = as_array("keep", keep)
    if array.dtype != np.bool_ and array.size:
        raise TypeError(f"keep has type {array.dtype}, expected bool")
    mask = np.zeros(padded_bytes(array.size), np.uint8)
    mask[: ceil_div(array.size, 8)] = np.packbits(array.astype(np.bool_, copy=False), bitorder="little")
    return mask


def unpack_mask(mask: ArrayLike, shape: Axes) -> np.ndarray:
    """Unpack what `pack_mask` or `dropout` packed.

    Parameters
    ----------
    mask : array_like of uint8
        With or without its padding.
    shape : int or sequence of int
        Of the result.

    Returns
    -------
    ndarray of bool

    Examples
    --------
    >>> fn.unpack_mask(np.uint8([5]), 3)
    array([ True, False,  True])
    """
    array, sizes = as_array("mask", mask), shape_of(integers("shape", shape))
    check_packed(array.dtype, array.shape, math.prod(sizes))
    return np.unpackbits(array, count=math.prod(sizes), bitorder="little").view(np.bool_).reshape(sizes)
