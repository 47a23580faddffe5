"""3-D convolutions, ordinary and transposed, and their gradients."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fastnorm._ops.conv.geometry import Options
from fastnorm._ops.conv.plan import plan_conv, plan_conv_backward
from fastnorm._plan.arguments import ArrayLike, Outs, needs_of, outs_of
from fastnorm._plan.operation import operation

Three: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Three | Sequence[Sequence[int]]


_forward = operation(plan_conv)
_backward = operation(plan_conv_backward)


def conv_transpose3d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    stride: Three = 1,
    padding: Padding = 0,
    output_padding: Three = 0,
    groups: int = 1,
    dilation: Three = 1,
    *,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Apply a 3-D transposed convolution, with PyTorch's meaning and order of arguments.

    Parameters
    ----------
    x : array_like
        Of shape ``(N, C, D, H, W)`` or ``(C, D, H, W)``.
    weight : array_like
        Of shape ``(C, C_out / groups, kD, kH, kW)``.
    bias : array_like, optional
        Of shape ``(C_out,)``.
    stride : int or three ints
    padding : int, three ints or three (before, after) pairs
        Cropped from the output.
    output_padding : int or three ints
        Added to the end of each axis; less than the stride or the dilation.
    groups : int
    dilation : int or three ints
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `x`'s type.

    Examples
    --------
    >>> fn.conv_transpose3d(np.ones((1, 8, 4, 4, 4)), np.ones((8, 3, 2, 2, 2)), stride=2).shape
    (1, 3, 8, 8, 8)
    """
    return _forward((Options.of(True, stride, padding, output_padding, dilation, groups),), x, weight, bias, out)


def conv_transpose3d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    stride: Three = 1,
    padding: Padding = 0,
    output_padding: Three = 0,
    groups: int = 1,
    dilation: Three = 1,
    *,
    needs: Sequence[bool] = (True, True, True),
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `conv_transpose3d`.

    Parameters
    ----------
    dy : array_like
        The result's gradient.
    x, weight, stride, padding, output_padding, groups, dilation
        As in the forward call.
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
    >>> x, weight = np.ones((1, 1, 2, 2, 2)), np.ones((1, 1, 2, 2, 2))
    >>> fn.conv_transpose3d_backward(np.ones((1, 1, 4, 4, 4)), x, weight, stride=2)[2]
    array([64.])
    """
    options = Options.of(True, stride, padding, output_padding, dilation, groups)
    return _backward((options, needs_of(needs, 3)), dy, x, weight, *outs_of(out, 3))


def conv3d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    stride: Three = 1,
    padding: Padding | str = 0,
    dilation: Three = 1,
    groups: int = 1,
    *,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Apply a 3-D convolution, with PyTorch's meaning and order of arguments.

    Parameters
    ----------
    x : array_like
        Of shape ``(N, C, D, H, W)`` or ``(C, D, H, W)``.
    weight : array_like
        Of shape ``(C_out, C / groups, kD, kH, kW)``.
    bias : array_like, optional
        Of shape ``(C_out,)``.
    stride : int or three ints
    padding : int, three ints, three (before, after) pairs, "same" or "valid"
        Zeros around the input. "same" needs a stride of 1.
    dilation : int or three ints
    groups : int
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of `x`'s type.

    Examples
    --------
    >>> fn.conv3d(np.ones((1, 1, 1, 3)), np.ones((1, 1, 1, 1, 3)), padding="same")
    array([[[[2., 3., 2.]]]])
    """
    return _forward((Options.of(False, stride, padding, 0, dilation, groups),), x, weight, bias, out)


def conv3d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    stride: Three = 1,
    padding: Padding | str = 0,
    dilation: Three = 1,
    groups: int = 1,
    *,
    needs: Sequence[bool] = (True, True, True),
    out: Outs = None,
) -> tuple[Any, Any, Any]:
    """Return the gradients of `conv3d`.

    Parameters
    ----------
    dy, needs, out
        As for `conv_transpose3d_backward`.
    x, weight, stride, padding, dilation, groups
        As in the forward call.

    Returns
    -------
    dx, dweight, dbias : ndarray
        Each like its input; `dbias` has the weight's type.

    Examples
    --------
    >>> fn.conv3d_backward(np.ones((1, 1, 1, 2)), np.ones((1, 1, 1, 3)), np.ones((1, 1, 1, 1, 2)))[0]
    array([[[[1., 2., 1.]]]])
    """
    options = Options.of(False, stride, padding, 0, dilation, groups)
    return _backward((options, needs_of(needs, 3)), dy, x, weight, *outs_of(out, 3))
