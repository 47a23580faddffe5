"""Convolutions of 1 to 3 axes, ordinary and transposed, and their gradients."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fastnorm._ops.conv.channels.filter_plan import MissingLayoutError
from fastnorm._ops.conv.geometry import Options
from fastnorm._ops.conv.packed_filter import MOST_LAYOUTS, PackedFilter
from fastnorm._ops.conv.plan import plan_conv, plan_conv_backward
from fastnorm._plan.arguments import ArrayLike, Outs, needs_of, outs_of
from fastnorm._plan.operation import operation

Ints: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Ints | Sequence[Sequence[int]] | str

_forward = operation(plan_conv)
_backward = operation(plan_conv_backward)
_NO_LAYOUTS = (None,) * MOST_LAYOUTS


def _convolve(options: Options, activation: Any, x: Any, weight: Any, *arrays: Any) -> Any:
    if not isinstance(weight, PackedFilter):
        return _forward((options, activation, None), x, weight, *arrays, *_NO_LAYOUTS)
    kept = weight._kept
    while True:
        try:
            return _forward((options, activation, kept.packed), x, weight._plain, *arrays, *kept.arrays)
        except MissingLayoutError as missing:
            kept = weight._add(kept, missing)


def _differentiate(options: Options, needs: Any, dy: Any, x: Any, weight: Any, out: Outs) -> Any:
    plain, packed = (weight._plain, weight._kept.packed) if isinstance(weight, PackedFilter) else (weight, None)
    return _backward((options, needs_of(needs, 3), packed), dy, x, plain, *outs_of(out, 3))


def conv1d(
    x: ArrayLike,
    weight: ArrayLike | PackedFilter,
    bias: ArrayLike = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: ArrayLike = None,
    order: str = "C",
    method: str = "auto",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return ``activation(convolution + bias + residual)`` for a 1-D convolution, as PyTorch defines it.

    Parameters
    ----------
    x : array_like
        Of shape ``(N, C, L)`` or ``(C, L)``.
    weight : PackedFilter or array_like
        Of shape ``(C_out, C / groups, k)``.
    bias, stride, padding, dilation, groups, activation, residual, order, out
        As for `conv2d`.
    method : {"auto", "direct"}
        "direct" rules out Winograd's method; see `conv2d`.

    Returns
    -------
    ndarray
        Of `x`'s type.

    Examples
    --------
    >>> fn.conv1d([[1.0, 2.0, 3.0]], [[[1.0, 1.0, 1.0]]], stride=2, padding="same")
    array([[3., 5.]])
    """
    options = Options.of(1, False, stride, padding, 0, dilation, groups, order, method)
    return _convolve(options, activation, x, weight, bias, residual, out)


def conv1d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | PackedFilter,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    order: str = "C",
    method: str = "auto",
    needs: Sequence[bool] = (True, True, True),
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `conv1d`.

    Parameters
    ----------
    x, weight, stride, padding, dilation, groups, method
        As in the forward call.
    dy, order, needs, out
        As for `conv2d_backward`.

    Returns
    -------
    dx, dweight, dbias : ndarray
        Each like its input; `dbias` has the weight's type.

    Examples
    --------
    >>> dy, x, weight = np.ones((1, 2)), np.ones((1, 3)), np.ones((1, 1, 2))
    >>> fn.conv1d_backward(dy, x, weight)[0].ravel()
    array([1., 2., 1.])
    """
    options = Options.of(1, False, stride, padding, 0, dilation, groups, order, method)
    return _differentiate(options, needs, dy, x, weight, out)


def conv2d(
    x: ArrayLike,
    weight: ArrayLike | PackedFilter,
    bias: ArrayLike = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: ArrayLike = None,
    order: str = "C",
    method: str = "auto",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return ``activation(convolution + bias + residual)`` for a 2-D convolution, as PyTorch defines it.

    Parameters
    ----------
    x : array_like
        Of shape ``(N, C, H, W)`` or ``(C, H, W)``.
    weight : PackedFilter or array_like
        Of shape ``(C_out, C / groups, kH, kW)``.
    bias : array_like, optional
        Of shape ``(C_out,)``.
    stride, dilation : int or one for each axis
    padding : int, an int or a (before, after) pair for each axis, "same" or "valid"
        Zeros around the input. "same" gives ``ceil(size / stride)`` positions, and puts an odd element last.
    groups : int
    activation : str, optional
        As for `linear`.
    residual : array_like, optional
        Broadcasts to the result. Unlike in `linear`, it is added before the activation.
    order : {"C", "K"}
        "K" lays the result out as `x` is, so that channels-last data stays so.
    method : {"auto", "direct"}
        "auto" may use Winograd's method for 3 taps at a stride of 1. Either way, an output's error is within 2e-4
        (in float32) of the sum of the magnitudes of its own terms, and a weight of zero passes nothing. "direct" is
        slower and a few bits more accurate.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `x`'s type.

    Examples
    --------
    >>> image = np.ones((1, 4, 4, 3), np.float32).transpose(0, 3, 1, 2)  # channels last
    >>> y = fn.conv2d(image, np.ones((8, 3, 3, 3), np.float32), padding=1, activation="relu6", order="K")
    >>> y.shape, y.transpose(0, 2, 3, 1).flags.c_contiguous, float(y.max())
    ((1, 8, 4, 4), True, 6.0)
    """
    options = Options.of(2, False, stride, padding, 0, dilation, groups, order, method)
    return _convolve(options, activation, x, weight, bias, residual, out)


def conv2d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | PackedFilter,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    order: str = "C",
    method: str = "auto",
    needs: Sequence[bool] = (True, True, True),
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `conv2d`.

    Parameters
    ----------
    dy : array_like
        The gradient of the convolution's result, before any activation.
    x, weight, stride, padding, dilation, groups, method
        As in the forward call.
    order : {"C", "K"}
        "K" lays `dx` out as `x` is.
    needs : sequence of bool
        Which gradients to compute; the others are None.
    out : tuple of ndarray or None, optional
        Receive the gradients; None means "allocate".

    Returns
    -------
    dx, dweight, dbias : ndarray
        Each like its input; `dbias` has the weight's type.

    Examples
    --------
    >>> dy, x, weight = np.ones((1, 1, 2)), np.ones((1, 1, 3)), np.ones((1, 1, 1, 2))
    >>> fn.conv2d_backward(dy, x, weight)[0].ravel()
    array([1., 2., 1.])
    """
    options = Options.of(2, False, stride, padding, 0, dilation, groups, order, method)
    return _differentiate(options, needs, dy, x, weight, out)


def conv3d(
    x: ArrayLike,
    weight: ArrayLike | PackedFilter,
    bias: ArrayLike = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: ArrayLike = None,
    order: str = "C",
    method: str = "auto",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return ``activation(convolution + bias + residual)`` for a 3-D convolution, as PyTorch defines it.

    Parameters
    ----------
    x : array_like
        Of shape ``(N, C, D, H, W)`` or ``(C, D, H, W)``.
    weight : PackedFilter or array_like
        Of shape ``(C_out, C / groups, kD, kH, kW)``.
    bias, stride, padding, dilation, groups, activation, residual, order, out
        As for `conv2d`.
    method : {"auto", "direct"}
        "direct" rules out Winograd's method; see `conv2d`.

    Returns
    -------
    ndarray
        Of `x`'s type.

    Examples
    --------
    >>> fn.conv3d(np.ones((1, 1, 1, 3)), np.ones((1, 1, 1, 1, 3)), padding="same")
    array([[[[2., 3., 2.]]]])
    """
    options = Options.of(3, False, stride, padding, 0, dilation, groups, order, method)
    return _convolve(options, activation, x, weight, bias, residual, out)


def conv3d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | PackedFilter,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    order: str = "C",
    method: str = "auto",
    needs: Sequence[bool] = (True, True, True),
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `conv3d`.

    Parameters
    ----------
    x, weight, stride, padding, dilation, groups, method
        As in the forward call.
    dy, order, needs, out
        As for `conv2d_backward`.

    Returns
    -------
    dx, dweight, dbias : ndarray
        Each like its input; `dbias` has the weight's type.

    Examples
    --------
    >>> dy, x, weight = np.ones((1, 1, 1, 2)), np.ones((1, 1, 1, 3)), np.ones((1, 1, 1, 1, 2))
    >>> fn.conv3d_backward(dy, x, weight)[0].ravel()
    array([1., 2., 1.])
    """
    options = Options.of(3, False, stride, padding, 0, dilation, groups, order, method)
    return _differentiate(options, needs, dy, x, weight, out)


def conv_transpose1d(
    x: ArrayLike,
    weight: ArrayLike | PackedFilter,
    bias: ArrayLike = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    activation: str | None = None,
    residual: ArrayLike = None,
    order: str = "C",
    method: str = "auto",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return ``activation(convolution + bias + residual)`` for a transposed 1-D convolution, as PyTorch defines it.

    Parameters
    ----------
    x : array_like
        Of shape ``(N, C, L)`` or ``(C, L)``.
    weight : PackedFilter or array_like
        Of shape ``(C, C_out / groups, k)``.
    bias, stride, padding, output_padding, groups, dilation, activation, residual, order, out
        As for `conv_transpose2d`.
    method : {"auto", "direct"}
        "direct" rules out Winograd's method; see `conv2d`.

    Returns
    -------
    ndarray
        Of `x`'s type.

    Examples
    --------
    >>> fn.conv_transpose1d([[1.0, 2.0]], [[[1.0, 1.0, 1.0]]], stride=2)
    array([[1., 1., 3., 2., 2.]])
    """
    options = Options.of(1, True, stride, padding, output_padding, dilation, groups, order, method)
    return _convolve(options, activation, x, weight, bias, residual, out)


def conv_transpose1d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | PackedFilter,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    order: str = "C",
    method: str = "auto",
    needs: Sequence[bool] = (True, True, True),
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `conv_transpose1d`.

    Parameters
    ----------
    x, weight, stride, padding, output_padding, groups, dilation, method
        As in the forward call.
    dy, order, needs, out
        As for `conv2d_backward`.

    Returns
    -------
    dx, dweight, dbias : ndarray
        Each like its input; `dbias` has the weight's type.

    Examples
    --------
    >>> dy, x, weight = np.ones((1, 3)), np.ones((1, 2)), np.ones((1, 1, 2))
    >>> fn.conv_transpose1d_backward(dy, x, weight)[0].ravel()
    array([2., 2.])
    """
    options = Options.of(1, True, stride, padding, output_padding, dilation, groups, order, method)
    return _differentiate(options, needs, dy, x, weight, out)


def conv_transpose2d(
    x: ArrayLike,
    weight: ArrayLike | PackedFilter,
    bias: ArrayLike = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    activation: str | None = None,
    residual: ArrayLike = None,
    order: str = "C",
    method: str = "auto",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return ``activation(convolution + bias + residual)`` for a transposed 2-D convolution, as PyTorch defines it.

    Parameters
    ----------
    x : array_like
        Of shape ``(N, C, H, W)`` or ``(C, H, W)``.
    weight : PackedFilter or array_like
        Of shape ``(C, C_out / groups, kH, kW)``.
    padding : int, an int or a (before, after) pair for each axis, "same" or "valid"
        Cropped from the output. "same" gives ``size * stride`` positions.
    output_padding : int or one for each axis
        Added to the end of each axis; less than the stride or the dilation.
    bias, stride, groups, dilation, activation, residual, order, out
        As for `conv2d`.
    method : {"auto", "direct"}
        "direct" rules out Winograd's method; see `conv2d`.

    Returns
    -------
    ndarray
        Of `x`'s type.

    Examples
    --------
    >>> fn.conv_transpose2d(np.ones((1, 8, 5, 5)), np.ones((8, 3, 4, 4)), stride=2, padding=1).shape
    (1, 3, 10, 10)
    """
    options = Options.of(2, True, stride, padding, output_padding, dilation, groups, order, method)
    return _convolve(options, activation, x, weight, bias, residual, out)


def conv_transpose2d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | PackedFilter,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    order: str = "C",
    method: str = "auto",
    needs: Sequence[bool] = (True, True, True),
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `conv_transpose2d`.

    Parameters
    ----------
    x, weight, stride, padding, output_padding, groups, dilation, method
        As in the forward call.
    dy, order, needs, out
        As for `conv2d_backward`.

    Returns
    -------
    dx, dweight, dbias : ndarray
        Each like its input; `dbias` has the weight's type.

    Examples
    --------
    >>> dy, x, weight = np.ones((1, 1, 3)), np.ones((1, 1, 2)), np.ones((1, 1, 1, 2))
    >>> fn.conv_transpose2d_backward(dy, x, weight)[0].ravel()
    array([2., 2.])
    """
    options = Options.of(2, True, stride, padding, output_padding, dilation, groups, order, method)
    return _differentiate(options, needs, dy, x, weight, out)


def conv_transpose3d(
    x: ArrayLike,
    weight: ArrayLike | PackedFilter,
    bias: ArrayLike = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    activation: str | None = None,
    residual: ArrayLike = None,
    order: str = "C",
    method: str = "auto",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return ``activation(convolution + bias + residual)`` for a transposed 3-D convolution, as PyTorch defines it.

    Parameters
    ----------
    x : array_like
        Of shape ``(N, C, D, H, W)`` or ``(C, D, H, W)``.
    weight : PackedFilter or array_like
        Of shape ``(C, C_out / groups, kD, kH, kW)``.
    bias, stride, padding, output_padding, groups, dilation, activation, residual, order, out
        As for `conv_transpose2d`.
    method : {"auto", "direct"}
        "direct" rules out Winograd's method; see `conv2d`.

    Returns
    -------
    ndarray
        Of `x`'s type.

    Examples
    --------
    >>> fn.conv_transpose3d(np.ones((1, 8, 4, 4, 4)), np.ones((8, 3, 2, 2, 2)), stride=2).shape
    (1, 3, 8, 8, 8)
    """
    options = Options.of(3, True, stride, padding, output_padding, dilation, groups, order, method)
    return _convolve(options, activation, x, weight, bias, residual, out)


def conv_transpose3d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | PackedFilter,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    order: str = "C",
    method: str = "auto",
    needs: Sequence[bool] = (True, True, True),
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `conv_transpose3d`.

    Parameters
    ----------
    x, weight, stride, padding, output_padding, groups, dilation, method
        As in the forward call.
    dy, order, needs, out
        As for `conv2d_backward`.

    Returns
    -------
    dx, dweight, dbias : ndarray
        Each like its input; `dbias` has the weight's type.

    Examples
    --------
    >>> dy, x, weight = np.ones((1, 1, 1, 3)), np.ones((1, 1, 1, 2)), np.ones((1, 1, 1, 1, 2))
    >>> fn.conv_transpose3d_backward(dy, x, weight)[0].ravel()
    array([2., 2.])
    """
    options = Options.of(3, True, stride, padding, output_padding, dilation, groups, order, method)
    return _differentiate(options, needs, dy, x, weight, out)
