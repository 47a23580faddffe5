"""Dropout, and the packed masks that it leaves for the backward pass."""

import math
from typing import Any

import numpy as np

from fastnorm._kernels import dropout as kernels
from fastnorm._kernels.dropout import DRAWN_TOGETHER, Apply, Draw
from fastnorm._kernels.elementwise import PIECE
from fastnorm._ops import steps
from fastnorm._ops.inputs import ArrayLike, Axes, as_array, integers, real, shape_of
from fastnorm._ops.operand import Operand
from fastnorm._ops.operation import operation
from fastnorm._ops.plan import Plan, streams
from fastnorm._simd.element import BOOLEAN, BYTE
from fastnorm._simd.value import ceil_div, round_up

_PADDING = 16  # a packed mask's bytes are a multiple of this


def _padded_bytes(count: int) -> int:
    return int(round_up(ceil_div(count, 8), _PADDING))


def _check_packed(dtype: np.dtype, shape: tuple[int, ...], count: int) -> None:
    if dtype != np.uint8:
        raise TypeError(f"mask has type {dtype}, expected uint8 for a packed mask")
    if math.prod(shape) not in (ceil_div(count, 8), _padded_bytes(count)):
        hint = "; one byte for each element should be a bool mask, or go through pack_mask"
        raise ValueError(
            f"mask has {math.prod(shape)} bytes, expected {_padded_bytes(count)} (or {ceil_div(count, 8)} unpadded) "
            f"for {count} elements{hint * (math.prod(shape) == count)}"
        )


def _apply(plan: Plan, x: Operand, mask: Operand, scale: float, result: Operand) -> None:
    if x.size:
        x, out = steps.as_rows(steps.untransposed(plan, x), plan.dense(result, x))
        job = Apply(x.rows(-1), x.shape[-1], mask, scale, out, streams(2 * x.nbytes))
        scratch = steps.gather_bytes([job.x], PIECE)
        plan.run(kernels.apply_mask, job, x.size, steps.row_cycles(x, out), scratch, steps.ELEMENT_ALIGN)


def _plan_forward(
    plan: Plan, x: Operand, key: Operand, out: Operand | None = None, *, p: Any
) -> tuple[Operand, Operand]:
    p = real("p", p)
    if not 0 <= p <= 1:
        raise ValueError(f"p is {p}, expected a probability from 0 to 1")
    y = plan.result("out", out, x.shape, x.element)
    mask = plan.result("", None, (_padded_bytes(x.size),), BYTE)
    threshold = int(p * 2**64) % 2**64
    signed_threshold = threshold - (threshold >> 63 << 64)
    job = Draw(key, signed_threshold, x.size if p < 1 else 0, mask, mask.size // 4)
    plan.run(kernels.draw_mask, job, ceil_div(x.size, DRAWN_TOGETHER), x.size // 2)
    _apply(plan, x, mask, 1 / (1 - p) if p < 1 else 0.0, y)
    return y, mask


def _plan_backward(plan: Plan, dy: Operand, mask: Operand, out: Operand | None = None, *, scale: Any) -> Operand:
    scale = real("scale", scale)
    if not (scale == 0 or scale >= 1):
        raise ValueError(f"scale has to be 0 or at least 1, got {scale}")
    if dy.ndim == 0 and mask.size == 0:
        return plan.result("out", out, mask.shape, dy.element)
    if mask.element is not BOOLEAN:
        _check_packed(mask.element.dtype, mask.shape, dy.size)
    elif not mask.broadcasts_to(dy.shape):
        raise ValueError(f"mask has shape {mask.shape}, expected one that broadcasts to dy's {dy.shape}")
    dx = plan.result("out", out, dy.shape, dy.element)
    if scale in (0, math.inf):
        steps.zero(plan, dx)
    elif scale == 1:
        steps.copy(plan, dy, dx)
    elif mask.element is BOOLEAN:
        steps.map_elements(plan, "keep", [dy, mask], dx, cycles=0, factor=scale)
    else:
        _apply(plan, dy, steps.contiguous(plan, mask), scale, dx)
    return dx


_forward = operation(_plan_forward)
_backward = operation(_plan_backward)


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
    key = np.random.default_rng(rng).integers(0, 2**32, 2, np.uint32)
    return _forward((p,), x, key, out)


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
    return _backward((scale,), dy, mask, out)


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
    mask = np.zeros(_padded_bytes(array.size), np.uint8)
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
    _check_packed(array.dtype, array.shape, math.prod(sizes))
    return np.unpackbits(array, count=math.prod(sizes), bitorder="little").view(np.bool_).reshape(sizes)
