"""The planners of the reductions and their gradients."""

import math
from typing import Any

from fastnorm._ops.common.copy_plan import copy, dense
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._plan.arguments import axes_of
from fastnorm._plan.operand import Operand, Shape, can_broadcast
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import FloatsOnly, Input, Output, Sizes
from fastnorm._runtime import tuning


def _reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes)


def _axes(axis: Any, ndim: int, average: bool) -> Shape:
    """np.sum, unlike np.mean, lets a scalar have an axis 0 or -1."""
    return () if ndim == 0 and not average and axis in (0, -1) else axes_of(axis, ndim)


def _divisor(shape: Shape, axes: Shape, average: bool) -> int:
    return math.prod(shape[axis] for axis in axes) if average else 1


def plan_reduction(plan: Plan, x: FloatsOnly, out: Output, *, axis: Any, keepdims: bool, average: bool) -> Operand:
    axes = _axes(axis, x.ndim, average)
    result = plan.result("out", out, _reduced_shape(x.shape, axes, keepdims), x.element)
    sum_into(plan, x, axes, dense(plan, result), _divisor(x.shape, axes, average))
    return result


def plan_spread(plan: Plan, dy: Input, shape: Sizes, out: Output, *, axis: Any, average: bool) -> Operand:
    axes = _axes(axis, len(shape), average)
    kept, dropped = (_reduced_shape(shape, axes, keepdims) for keepdims in (True, False))
    if dy.shape not in (kept, dropped):
        raise ValueError(f"dy has shape {dy.shape}, expected {dropped} or {kept}")
    for missing in axes if dy.shape != kept else ():
        dy = dy.expand(missing)
    result = plan.result("out", out, shape, dy.element)
    divisor = _divisor(shape, axes, average)
    if divisor >= tuning.Sums.DIVIDE_FIRST:
        dy, undivided = plan.temporary(dy.shape, dy.element), dy
        copy(plan, undivided, dy, divisor)
    copy(plan, dy, result, 1 if divisor >= tuning.Sums.DIVIDE_FIRST else divisor)
    return result


def plan_unbroadcast(plan: Plan, dy: Input, shape: Sizes, out: Output) -> Operand:
    if not can_broadcast(shape, dy.shape):
        raise ValueError(f"shape is {shape}, expected one that broadcasts to dy's {dy.shape}")
    result = plan.result("out", out, shape, dy.element)
    padded = (1,) * (dy.ndim - len(shape)) + shape
    sum_into(plan, dy, [axis for axis, size in enumerate(padded) if size == 1], dense(plan, result))
    return result
