"""The planners of dropout."""

import math
from typing import Any

import numpy as np

from fastnorm._ops.common.copy_plan import contiguous, copy, dense, untransposed, zero
from fastnorm._ops.common.layout_plan import as_rows, in_memory_order, row_cycles, rows_of, walk_of
from fastnorm._ops.common.map_plan import map_elements
from fastnorm._ops.dropout.across import Across, apply_mask_across
from fastnorm._ops.dropout.masks import DRAWN_TOGETHER, Apply, Draw, apply_mask, draw_mask, keep_marked
from fastnorm._plan.arguments import real
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan, memory_cycles, streams
from fastnorm._plan.roles import Input, Mask, Output, Words
from fastnorm._plan.size import choose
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


def _apply_across(plan: Plan, x: Operand, bits: Operand, scale: float, out: Operand) -> None:
    """`x` and `out` are contiguous, and `bits` is so along another axis than the last."""
    x, out, bits = as_rows(x, out, bits)
    along = bits.strides.index(1)
    axes = [*(axis for axis in range(x.ndim - 1) if axis != along), along, -1]
    out, bits = out.transpose(axes), bits.transpose(axes)
    *items, positions, channels = out.shape
    joins = (channels < tuning.Dropout.FEW_CHANNELS) & (out.strides[-2] == channels)
    job = Across(
        x=x.data,
        out=out.data,
        items=walk_of(out, 0, -2),
        stride=out.strides[-2],
        mask=bits.data,
        mask_items=walk_of(bits, 0, -2),
        mask_stride=bits.strides[-1],
        positions=positions,
        channels=channels,
        joined=choose(joins, tuning.Dropout.JOINED, 1),
        scale=scale,
        streaming=streams(2 * x.nbytes),
    )
    plan.run(apply_mask_across, job, math.prod(items) * math.prod(job.blocks), memory_cycles(2 * x.nbytes))


def _apply(plan: Plan, x: Operand, mask: Operand, scale: float, result: Operand) -> None:
    if x.size == 0:
        return
    bits = mask.view(x.shape)  # whose strides count bits
    result, x, bits = in_memory_order(result, x, bits)
    out = dense(plan, result, x)
    if as_rows(bits)[0].strides[-1] != 1:
        _apply_across(plan, contiguous(plan, x), bits, scale, out)
    else:
        x, out, bits = as_rows(untransposed(plan, x), out, bits)
        job = Apply(rows_of(x), x.shape[-1], bits.data, walk_of(bits, 0, -1), scale, out.data, streams(2 * x.nbytes))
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
        zero(plan, in_memory_order(dx)[0])
    elif scale == 1:
        target, source = in_memory_order(dx, dy)
        copy(plan, source, target)
    elif mask.element is BOOLEAN:
        map_elements(plan, keep_marked, [dy, mask], dx, (scale,), cycles_per_10=0)
    else:
        _apply(plan, dy, contiguous(plan, mask), scale, dx)
    return dx
