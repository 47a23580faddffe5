"""The planners of attention and rotary position embedding."""

import math
from typing import Any

from fastnorm._ops.attention import decode, flash
from fastnorm._ops.attention.heads import Attention, Heads
from fastnorm._ops.attention.merging import Merging, merge_parts, partial_size
from fastnorm._ops.attention.rope import Rope, rotate
from fastnorm._ops.common.copy_plan import dense, zero
from fastnorm._ops.common.layout_plan import rows_of, walk_of
from fastnorm._plan.arguments import finite
from fastnorm._plan.operand import Operand, Shape, broadcast_shapes
from fastnorm._plan.plan import Plan, memory_cycles, planned
from fastnorm._plan.roles import Input, OptionalMask, Output
from fastnorm._plan.size import floor_power, larger, smaller
from fastnorm._runtime import tuning
from fastnorm._simd.element import BOOLEAN, FLOATS
from fastnorm._simd.value import ceil_div


def _batch(q: Operand, k: Operand, v: Operand) -> Shape:
    """The axes before the heads, once all three have been checked."""
    if q.shape[-1] != k.shape[-1]:
        expected = "q and k to have the same last axis"
    elif k.shape[-3:-1] != v.shape[-3:-1]:
        expected = "k and v to have the same heads and length"
    elif q.shape[-3] % k.shape[-3] if k.shape[-3] else q.shape[-3]:
        expected = "the heads of k to divide those of q"
    elif (batch := broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])) is None:
        expected = "their batch axes to broadcast"
    else:
        return batch
    raise ValueError(f"q has shape {q.shape}, k {k.shape} and v {v.shape}, expected {expected}")


def _heads(operand: Operand, batch: Shape, key_heads: int, group: int) -> Heads:
    """Of an operand with one head, all key heads or all query heads."""
    heads, matrix = operand.shape[-3], operand.shape[-2:]
    split = operand.split_axis(operand.ndim - 3, *((key_heads, group) if heads == key_heads * group else (heads, 1)))
    stack = split.broadcast_to((*batch, key_heads, group, *matrix))
    return Heads(stack.data, walk_of(stack, 0, -2), stack.strides[-2], stack.strides[-1] if matrix[1] > 1 else 1)


def _part_of_keys(keys: int, blocks: int) -> int:
    """From the shapes alone, so that the bits do not depend on the threads."""
    parts = larger(1, smaller(tuning.Attention.ENOUGH_UNITS // blocks, keys // tuning.Attention.PART_KEYS))
    return ceil_div(keys, floor_power(parts))


def plan_attention(
    plan: Plan,
    q: Input,
    k: Input,
    v: Input,
    mask: OptionalMask,
    out: Output,
    *,
    causal: bool,
    scale: Any,
) -> Operand:
    for name, operand in ("q", q), ("k", k), ("v", v):
        if operand.ndim < 2:
            raise ValueError(f"{name} has shape {operand.shape}, expected (..., heads, T, E)")
    ndim = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (operand.expand(0) if operand.ndim == 2 else operand for operand in (q, k, v))
    batch, (heads, queries, depth), (key_heads, keys, width) = _batch(q, k, v), q.shape[-3:], v.shape[-3:]
    scale = 1 / math.sqrt(depth or 1) if scale is None else finite("scale", scale)
    scores = (*batch, heads, queries, keys)
    if mask and mask.element is not BOOLEAN and mask.element.dtype not in FLOATS:
        raise TypeError(f"mask has type {mask.element.name}, expected bool or a float type")
    if mask and not mask.broadcasts_to(scores[-ndim:]):
        raise ValueError(f"mask has shape {mask.shape}, expected one that broadcasts to {scores[-ndim:]}")
    y = plan.result("out", out, (*batch, heads, queries, width)[-ndim:], q.element)
    if y.size == 0 or keys == 0:
        zero(plan, y)
        return y

    group, wide = heads // key_heads, q.element.wide
    rows = y if y.step(-1) == 1 else dense(plan, y)
    masks = [Operand.null(BOOLEAN), Operand.null(q.element)]
    if mask:
        masks[mask.element is not BOOLEAN] = mask
    operands = q, k, v, *(m.broadcast_to(scores) for m in masks), rows.expand(0) if ndim == 2 else rows
    stacks = [_heads(operand, batch, key_heads, group) for operand in operands]
    lead = keys - queries + 1 if causal else keys
    job = Attention._make([*stacks, queries, keys, depth, width, lead, scale])
    items = math.prod(batch) * heads
    cycles = items * queries * keys * (depth + width + tuning.Attention.SOFTMAX_COST) // (
        2 * wide.lanes
    ) + memory_cycles(k.nbytes + v.nbytes)
    is_contiguous = all(stack.step == 1 for stack, operand in zip(stacks, operands, strict=True) if operand.base)
    is_decoding = queries <= tuning.Attention.FEW_QUERIES and is_contiguous
    blocks = items * ceil_div(queries, flash.block_queries(wide))
    part = decode.KEYS if is_decoding else _part_of_keys(keys, blocks)
    parts = ceil_div(keys, part)
    is_merged = is_decoding or parts > 1
    partials = Operand.null(wide)
    if is_merged:
        partials = plan.temporary((items * parts * queries, planned(partial_size(width, wide))), wide)
    if is_decoding:
        plan.run(decode.attend_by_parts, decode.Decode(job, group, partials.data), items // group * parts, cycles)
    else:
        cycles += tuning.Attention.CYCLES_PER_UNIT * blocks * parts
        plan.run(flash.attend, flash.Flash(job, part, partials.data), blocks * parts, cycles)
    if is_merged:
        merging = Merging(job, parts, group if is_decoding else 1, partials.data)
        plan.run(merge_parts, merging, items * queries, partials.size // 4)
    return y


def plan_rope(plan: Plan, x: Input, cos: Input, sin: Input, out: Output, *, interleaved: bool) -> Operand:
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"x has shape {x.shape}, expected (..., T, E) with an even E")
    pairs = x.shape[-1] // 2
    angles = (*x.shape[:-1], pairs)
    for name, table in ("cos", cos), ("sin", sin):
        if not table.broadcasts_to(angles):
            raise ValueError(f"{name} has shape {table.shape}, expected one that broadcasts to {angles}")
    y = plan.result("out", out, x.shape, x.element)
    if x.size:
        out = y if y.step(-1) == 1 and not y.is_contiguous else dense(plan, y, x)
        cosines, sines = (rows_of(table.broadcast_to(angles)) for table in (cos, sin))
        job = Rope(rows_of(x), cosines, sines, pairs, int(interleaved), out.data, walk_of(out, 0, -1))
        rows = x.size // x.shape[-1]
        plan.run(rotate, job, rows, memory_cycles(2 * x.nbytes) + rows * tuning.Attention.ROPE_CYCLES_PER_ROW)
    return y
