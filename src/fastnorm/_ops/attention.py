"""Scaled dot-product attention."""

import math
from typing import Any

import numpy as np

from fastnorm._kernels.attention import decode, tiled
from fastnorm._kernels.attention.common import Attention, Heads
from fastnorm._ops.inputs import ArrayLike, finite
from fastnorm._ops.operand import Operand, Shape
from fastnorm._ops.operation import operation
from fastnorm._ops.plan import Plan, memory_cycles
from fastnorm._ops.steps import zero
from fastnorm._simd.element import BOOLEAN, FLOATS
from fastnorm._simd.memory import scratch_bytes
from fastnorm._simd.value import ceil_div

_FEW_QUERIES = 4  # more fill enough lanes of the tiled kernel


def _batch(q: Operand, k: Operand, v: Operand) -> Shape:
    """The axes before the heads, once all three have been checked."""
    shapes = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"{shapes}, expected q and k to have the same last axis")
    if k.shape[-3:-1] != v.shape[-3:-1]:
        raise ValueError(f"{shapes}, expected k and v to have the same heads and length")
    if q.shape[-3] % k.shape[-3] if k.shape[-3] else q.shape[-3]:
        raise ValueError(f"{shapes}, expected the heads of k to divide those of q")
    try:
        return np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    except ValueError:
        raise ValueError(f"{shapes}, expected their batch axes to broadcast") from None


def _heads(operand: Operand, batch: Shape, key_heads: int, group: int) -> Heads:
    """Of an operand with one head, all key heads or all query heads."""
    heads, matrix = operand.shape[-3], operand.shape[-2:]
    split = operand.split_axis(operand.ndim - 3, *((key_heads, group) if heads == key_heads * group else (heads, 1)))
    stack = split.broadcast_to((*batch, key_heads, group, *matrix))
    return Heads(stack, stack.walk(0, -2), stack.strides[-2], stack.strides[-1] if matrix[1] > 1 else 1)


def _plan(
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
    dense = y if y.step(-1) == 1 else plan.dense(y)
    masks = [Operand.null(BOOLEAN), Operand.null(q.element)]
    if mask:
        masks[mask.element is not BOOLEAN] = mask
    operands = q, k, v, *(m.broadcast_to(scores) for m in masks), dense.expand(0) if ndim == 2 else dense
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
        units = items * ceil_div(queries, tiled.block_queries(wide))
        plan.run(tiled.attend, job, units, cycles + 1000 * units, scratch_bytes(*tiled.scratch_pieces(job)))
    return y


_attention = operation(_plan)


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike = None,
    causal: bool = False,
    scale: float | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return ``softmax(scale * q @ k.T + mask) @ v``, without ever storing the whole score matrix.

    A hidden key has no effect, even if it holds NaN. A query that may see nothing gives zeros.

    Parameters
    ----------
    q : array_like
        Of shape ``(..., heads, T, E)``. Like the others, it is read where it lies.
    k, v : array_like
        Of shapes ``(..., key_heads, S, E)`` and ``(..., key_heads, S, E_v)``. Each key head serves
        ``heads / key_heads`` consecutive query heads.
    mask : array_like, optional
        Bool (true = attend) or additive. Broadcasts to ``(..., heads, T, S)``.
    causal : bool
        Hide later keys. The last query sees every key, as a key-value cache needs.
    scale : float, optional
        ``1 / sqrt(E)`` by default.
    out : ndarray, optional
        Receives the result.

    Returns
    -------
    ndarray
        Of shape ``(..., heads, T, E_v)`` and `q`'s type.

    Examples
    --------
    >>> q = k = np.zeros((1, 2, 4))
    >>> fn.attention(q, k, [[[1.0], [3.0]]], causal=True)
    array([[[1.],
            [2.]]])
    """
    return _attention((bool(causal), scale), q, k, v, mask, out)
