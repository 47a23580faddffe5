"""The planners of attention and rotary position embedding."""

import math
from typing import Any

from fastnorm._ops.attention import decode, flash
from fastnorm._ops.attention.heads import Attention, Heads
from fastnorm._ops.attention.rope import Rope, rotate
from fastnorm._ops.common.copy_plan import dense, gather_bytes, zero
from fastnorm._ops.common.layout_plan import rows_of, walk_of
from fastnorm._plan.arguments import finite
from fastnorm._plan.operand import Operand, Shape, can_broadcast
from fastnorm._plan.plan import Plan, memory_cycles
from fastnorm._simd.element import BOOLEAN, FLOATS
from fastnorm._simd.memory import scratch_bytes
from fastnorm._simd.value import ceil_div

_FEW_QUERIES = 4  # more fill enough lanes of the tiled kernel


_CYCLES_PER_ROW = 40


def _batch(q: Operand, k: Operand, v: Operand) -> Shape:
    """The axes before the heads, once all three have been checked."""
    shapes = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"{shapes}, expected q and k to have the same last axis")
    if k.shape[-3:-1] != v.shape[-3:-1]:
        raise ValueError(f"{shapes}, expected k and v to have the same heads and length")
    if q.shape[-3] % k.shape[-3] if k.shape[-3] else q.shape[-3]:
        raise ValueError(f"{shapes}, expected the heads of k to divide those of q")
    ndim = max(q.ndim, k.ndim, v.ndim)  # np.broadcast_shapes stops at 32 axes
    batches = [(1,) * (ndim - operand.ndim) + operand.shape[:-3] for operand in (q, k, v)]
    batch = tuple(min(set(sizes) - {1}, default=1) for sizes in zip(*batches, strict=True))
    if not all(can_broadcast(each, batch) for each in batches):
        raise ValueError(f"{shapes}, expected their batch axes to broadcast")
    return batch


def _heads(operand: Operand, batch: Shape, key_heads: int, group: int) -> Heads:
    """Of an operand with one head, all key heads or all query heads."""
    heads, matrix = operand.shape[-3], operand.shape[-2:]
    split = operand.split_axis(operand.ndim - 3, *((key_heads, group) if heads == key_heads * group else (heads, 1)))
    stack = split.broadcast_to((*batch, key_heads, group, *matrix))
    return Heads(stack, walk_of(stack, 0, -2), stack.strides[-2], stack.strides[-1] if matrix[1] > 1 else 1)


def plan_attention(
    plan: Plan,
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None = None,
    out: Operand | None = None,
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
    cycles = items * queries * keys * (depth + width + 30) // (2 * wide.lanes) + memory_cycles(k.nbytes + v.nbytes)
    if queries <= _FEW_QUERIES and all(stack.step == 1 for stack in stacks if stack.data.slot):
        parts = ceil_div(keys, decode.KEYS)
        few = decode.Decode(job, group, Operand.null(wide))
        few = few._replace(shares=plan.temporary((items * parts * queries, few.share_size), wide))
        plan.run(
            decode.attend_by_parts, few, items // group * parts, cycles, scratch_bytes(*decode.scratch_pieces(few))
        )
        plan.run(decode.merge_parts, few, items * queries, few.shares.size // 4, scratch_bytes((wide, few.share_size)))
    else:
        units = items * ceil_div(queries, flash.block_queries(wide))
        plan.run(flash.attend, job, units, cycles + 1000 * units, scratch_bytes(*flash.scratch_pieces(job)))
    return y


def plan_rope(
    plan: Plan, x: Operand, cos: Operand, sin: Operand, out: Operand | None = None, *, interleaved: bool
) -> Operand:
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
        job = Rope(rows_of(x), cosines, sines, pairs, int(interleaved), out, walk_of(out, 0, -1))
        rows, scratch = x.size // x.shape[-1], gather_bytes([job.x], 2 * pairs) + gather_bytes([cosines, sines], pairs)
        plan.run(rotate, job, rows, memory_cycles(2 * x.nbytes) + rows * _CYCLES_PER_ROW, scratch)
    return y
