"""Batched matrix products and their gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnorm._ops.inputs import ArrayLike, Outs, UnsupportedTypeError, as_array, needs_of, outs_of
from fastnorm._ops.operand import Operand, Shape, can_broadcast
from fastnorm._ops.operation import operation
from fastnorm._ops.plan import Plan
from fastnorm._ops.product_plans import Factors, multiply
from fastnorm._ops.steps import copy, gradient
from fastnorm._simd.element import FLOAT32, FLOAT64, Element

_BOTH = (True, True)


def _promoted(*elements: Element) -> Element:
    return elements[0] if len(set(elements)) == 1 else FLOAT64 if FLOAT64 in elements else FLOAT32


def _as_matrices(a: Operand, b: Operand, transpose_a: bool, transpose_b: bool) -> tuple[Operand, Operand, Shape, Shape]:
    """Both as stacks of matrices that are ready to multiply, the shape of the stack, and that of the result."""
    for name, operand in ("a", a), ("b", b):
        if operand.ndim == 0:
            raise ValueError(f"{name} is a scalar, expected at least one axis")
    left = a.expand(0) if a.ndim == 1 else a.swap_last() if transpose_a else a
    right = b.expand(1) if b.ndim == 1 else b.swap_last() if transpose_b else b
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(
            f"a has shape {a.shape} and b has shape {b.shape}, "
            f"expected their summed axes to match, not {left.shape[-1]} and {right.shape[-2]}"
        )
    ndim = max(left.ndim, right.ndim)
    stacks = [(1,) * (ndim - operand.ndim) + operand.shape[:-2] for operand in (left, right)]
    batch = tuple(other if size == 1 else size for size, other in zip(*stacks, strict=True))
    if not can_broadcast(stacks[1], batch):
        raise ValueError(f"a has shape {a.shape} and b has shape {b.shape}, expected their batch axes to broadcast")
    return left, right, batch, batch + left.shape[-2:-1] * (a.ndim > 1) + right.shape[-1:] * (b.ndim > 1)


def _stacked(matrices: Operand, batch: Shape) -> Operand:
    return matrices.broadcast_to(batch + matrices.shape[-2:])


def _plan_forward(
    plan: Plan, a: Operand, b: Operand, out: Operand | None = None, *, transpose_a: bool, transpose_b: bool
) -> Operand:
    left, right, batch, shape = _as_matrices(a, b, transpose_a, transpose_b)
    if out and out.shape != shape and (out.ndim > len(shape) or 1 in shape or out.size == 1):
        raise UnsupportedTypeError("out may broadcast")
    y = plan.result("out", out, shape, _promoted(a.element, b.element))
    multiply(plan, Factors(_stacked(left, batch), _stacked(right, batch), len(batch)), plan.dense(y))
    return y


def _product_summed_to(plan: Plan, left: Operand, right: Operand, batch: Shape, stack: Shape, result: Operand) -> None:
    """result = left @ right, with the batch axes that `stack` broadcasts along summed inside the product."""
    stack = (1,) * (len(batch) - len(stack)) + stack
    kept = [axis for axis, size in enumerate(stack) if size != 1]
    order = [*kept, *(axis for axis in range(len(batch)) if axis not in kept), -2, -1]
    factors = Factors(_stacked(left, batch).transpose(order), _stacked(right, batch).transpose(order), len(kept))
    element = _promoted(left.element, right.element, result.element)
    if element.kind == result.element.kind:
        multiply(plan, factors, plan.dense(result))
    else:
        exact = plan.temporary(result.shape, element)
        multiply(plan, factors, exact)
        copy(plan, exact, result)


def _plan_backward(
    plan: Plan,
    dy: Operand,
    a: Operand,
    b: Operand,
    out_a: Operand | None = None,
    out_b: Operand | None = None,
    *,
    transpose_a: bool,
    transpose_b: bool,
    needs: tuple[bool, ...],
) -> tuple[Operand | None, Operand | None]:
    left, right, batch, shape = _as_matrices(a, b, transpose_a, transpose_b)
    if dy.shape != shape:
        raise ValueError(f"dy has shape {dy.shape}, expected {shape}")
    dy = dy.expand(len(batch)) if a.ndim == 1 else dy
    dy = dy.expand(dy.ndim) if b.ndim == 1 else dy
    da, db = gradient(plan, needs[0], out_a, a.shape, a.element), gradient(plan, needs[1], out_b, b.shape, b.element)
    for result, (first, second), is_transposed in (
        (da, (dy, right.swap_last()), transpose_a),
        (db, (left.swap_last(), dy), transpose_b),
    ):
        if result:
            pair = (second.swap_last(), first.swap_last()) if is_transposed else (first, second)
            _product_summed_to(plan, *pair, batch, result.shape[:-2], result)
    return da, db


_forward = operation(_plan_forward, widen=False)
_backward = operation(_plan_backward)


def _for_numpy(name: str, operand: ArrayLike, transpose: bool) -> np.ndarray:
    array = operand if isinstance(operand, np.ndarray) else as_array(name, operand)
    return array.swapaxes(-1, -2) if transpose and array.ndim > 1 else array


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    /,
    out: np.ndarray | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    **numpy_keywords: Any,
) -> Any:
    """Multiply matrices, as `numpy.matmul` does: with broadcasting, 1-D operands and type promotion.

    The 16-bit types are summed in float32 and rounded once. float16 with bfloat16 gives float32.

    Parameters
    ----------
    a, b : array_like
        Of any strides. Types other than the four floats go to NumPy.
    out : ndarray, optional
        Receives the result. One that needs a cast sends the call to NumPy.
    transpose_a, transpose_b : bool
        Swap that operand's last two axes first. A 1-D operand stays as it is.
    **numpy_keywords
        Any other keyword of `numpy.matmul` sends the call to NumPy.

    Returns
    -------
    ndarray or scalar

    Examples
    --------
    >>> fn.matmul(np.float32([[1, 2]]), np.float32([[3, 4], [5, 6]]), transpose_b=True)
    array([[11., 17.]], dtype=float32)
    """
    if not numpy_keywords:
        try:
            y = _forward((transpose_a, transpose_b), a, b, out)
        except UnsupportedTypeError:
            pass
        else:
            return y if y.ndim or out is not None else y[()]
    return np.matmul(_for_numpy("a", a, transpose_a), _for_numpy("b", b, transpose_b), out=out, **numpy_keywords)


def matmul_backward(
    dy: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    needs: Sequence[bool] = _BOTH,
    out: Outs = None,
) -> tuple[Any, Any]:
    """Return the gradients of `matmul`, summed over broadcast axes.

    Parameters
    ----------
    dy : array_like
        The result's gradient.
    a, b, transpose_a, transpose_b
        As in the forward call.
    needs : sequence of bool
        Which gradients to compute; the other is None.
    out : tuple of ndarray or None, optional
        Receive the gradients; None means "allocate".

    Returns
    -------
    da, db : ndarray
        Each of its input's shape and type.

    Examples
    --------
    >>> fn.matmul_backward([[1.0]], [[1.0, 2.0]], [[3.0], [4.0]])[0]
    array([[3., 4.]])
    """
    options = transpose_a, transpose_b, needs if needs is _BOTH else needs_of(needs, 2)
    return _backward(options, dy, a, b, *outs_of(out, 2))
