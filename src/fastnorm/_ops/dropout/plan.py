"""The planners of dropout."""

import math
from typing import Any

import numpy as np

from fastnorm._ops.common.copy_plan import contiguous, copy, dense, untransposed, zero
from fastnorm._ops.common.layout_plan import as_rows, row_cycles, rows_of
from fastnorm._ops.common.map_plan import map_elements
from fastnorm._ops.dropout.masks import DRAWN_TOGETHER, Apply, Draw, apply_mask, draw_mask, keep_marked
from fastnorm._plan.arguments import real
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan, streams
from fastnorm._plan.roles import Input, Mask, Output, Words
from fastnorm._runtime import tuning
from fastnorm._simd.element import BOOLEAN, BYTE
from fastnorm._simd.random import threshold_of
from fastnorm._simd.value import ceil_div, round_up

_PADDING = 16  # a packed mask's bytes are a multiple of this


def padded_bytes(count: int) -> int:
    return round_up(ceil_div(count, 8), _PADDING)


def check_packed(dtype: np.dtype, shape: tuple[int, ...], count: int) -> None:
    if dtype != np.uint8:
        raise TypeError(f"mask has type {dtype}, expected uint8 for a packed mask")
    if math.prod(shape) not in (ceil_div(count, 8), padded_bytes(count)):
        hint = "; one byte for each element should be a bool mask, or go through pack_mask"
        raise ValueError(
            f"mask has {math.prod(shape)} bytes, expected {padded_bytes(count)} (or {ceil_div(count, 8)} unpadded) "
            f"for {count} elements{hint * (math.prod(shape) == count)}"
        )


def _apply(plan: Plan, x: Operand, mask: Operand, scale: float, result: Operand) -> None:
    if x.size:
        x, out = as_rows(untransposed(plan, x), dense(plan, result, x))
        job = Apply(rows_of(x), x.shape[-1], mask.data, scale, out.data, streams(2 * x.nbytes))
        plan.run(apply_mask, job, x.size, row_cycles(x, out), tuning.Copies.ALIGN)


def plan_dropout(plan: Plan, x: Input, key: Words, out: Output, *, p: Any) -> tuple[Operand, Operand]:
    p = real("p", p)
    if not 0 <= p <= 1:
        raise ValueError(f"p is {p}, expected a probability from 0 to 1")
    y = plan.result("out", out, x.shape, x.element)
    mask = plan.result("", None, (padded_bytes(x.size),), BYTE)
    job = Draw(key.data, threshold_of(p), x.size if p < 1 else 0, mask.data, mask.size // 4)
    plan.run(draw_mask, job, ceil_div(x.size, DRAWN_TOGETHER), x.size // 2)
    _apply(plan, x, mask, 1 / (1 - p) if p < 1 else 0.0, y)
    return y, mask


def plan_dropout_backward(plan: Plan, dy: Input, mask: Mask, out: Output, *, scale: Any) -> Operand:
    scale = real("scale", scale)
    if not (scale == 0 or scale >= 1):
        raise ValueError(f"scale has to be 0 or at least 1, got {scale}")
    if dy.ndim == 0 and mask.size == 0:
        return plan.result("out", out, mask.shape, dy.element)
    if mask.element is not BOOLEAN:
        check_packed(mask.element.dtype, mask.shape, dy.size)
    elif not mask.broadcasts_to(dy.shape):
        raise ValueError(f"mask has shape {mask.shape}, expected one that broadcasts to dy's {dy.shape}")
    dx = plan.result("out", out, dy.shape, dy.element)
    if scale in (0, math.inf):
        zero(plan, dx)
    elif scale == 1:
        copy(plan, dy, dx)
    elif mask.element is BOOLEAN:
        map_elements(plan, keep_marked, [dy, mask], dx, (scale,), cycles_per_10=0)
    else:
        _apply(plan, dy, contiguous(plan, mask), scale, dx)
    return dx
