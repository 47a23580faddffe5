"""From the broadcasting and promotion of `matmul` and its gradients to GEMMs."""

from fastnorm._ops.common.copy_plan import copy, dense, gradient
from fastnorm._ops.gemm.plan import gemm
from fastnorm._ops.gemm.route_plan import Factors
from fastnorm._plan.arguments import UnsupportedTypeError
from fastnorm._plan.operand import Operand, Shape, broadcast_shapes
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import FloatsOnly, Input, Output
from fastnorm._simd.element import FLOAT32, FLOAT64, Element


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
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if batch is None:
        raise ValueError(f"a has shape {a.shape} and b has shape {b.shape}, expected their batch axes to broadcast")
    return left, right, batch, batch + left.shape[-2:-1] * (a.ndim > 1) + right.shape[-1:] * (b.ndim > 1)


def _stacked(matrices: Operand, batch: Shape) -> Operand:
    return matrices.broadcast_to(batch + matrices.shape[-2:])


def plan_matmul(
    plan: Plan, a: FloatsOnly, b: FloatsOnly, out: Output, *, transpose_a: bool, transpose_b: bool
) -> Operand:
    left, right, batch, shape = _as_matrices(a, b, transpose_a, transpose_b)
    if out and out.shape != shape and (out.ndim > len(shape) or 1 in shape or out.size == 1):
        raise UnsupportedTypeError("out may broadcast")
    y = plan.result("out", out, shape, _promoted(a.element, b.element))
    gemm(plan, Factors(_stacked(left, batch), _stacked(right, batch), len(batch)), dense(plan, y))
    return y


def gradient_product(plan: Plan, factors: Factors, result: Operand, a_sums: Operand | None = None) -> None:
    """`gemm` into a result of any layout and type, computed in the widest of the three types."""
    element = _promoted(factors.a.element, factors.b.element, result.element)
    if element.kind == result.element.kind:
        gemm(plan, factors, dense(plan, result), a_sums=a_sums)
    else:
        exact = plan.temporary(result.shape, element)
        gemm(plan, factors, exact, a_sums=a_sums)
        copy(plan, exact, result)


def _product_summed_to(plan: Plan, left: Operand, right: Operand, batch: Shape, stack: Shape, result: Operand) -> None:
    """result = left @ right, with the batch axes that `stack` broadcasts along summed inside the product."""
    stack = (1,) * (len(batch) - len(stack)) + stack
    kept = [axis for axis, size in enumerate(stack) if size != 1]
    order = [*kept, *(axis for axis in range(len(batch)) if axis not in kept), -2, -1]
    factors = Factors(_stacked(left, batch).transpose(order), _stacked(right, batch).transpose(order), len(kept))
    gradient_product(plan, factors, result)


def plan_matmul_backward(
    plan: Plan,
    dy: Input,
    a: Input,
    b: Input,
    out_a: Output,
    out_b: Output,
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
