"""The planner of attention, and the checks that its gradient shares."""

import math

from fastnorm._ops.attention import decode, flash
from fastnorm._ops.attention.dropping import Dropout
from fastnorm._ops.attention.heads import Attention, Heads
from fastnorm._ops.attention.merging import Merging, merge_parts, partial_size
from fastnorm._ops.common.copy_plan import dense, zero
from fastnorm._ops.common.layout_plan import walk_of
from fastnorm._plan.arguments import finite
from fastnorm._plan.operand import Operand, Shape, absent, broadcast_shapes
from fastnorm._plan.plan import Plan, memory_cycles, planned
from fastnorm._plan.roles import Input, OptionalMask, OptionalWords, Output
from fastnorm._plan.size import floor_power, larger, smaller
from fastnorm._runtime import tuning
from fastnorm._simd.element import BOOLEAN, FLOAT64, FLOATS, INDEX, UINT32
from fastnorm._simd.random import threshold_of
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
    return larger(1, ceil_div(keys, floor_power(parts)))


def with_heads(operand: Operand) -> Operand:
    """A lone matrix is one head."""
    return operand.expand(0) if operand.ndim == 2 else operand


class Problem:
    """The checked arguments of attention, which its gradient takes too."""

    def __init__(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        mask: Operand | None,
        seed: Operand | None,
        causal: bool,
        scale: float | None,
        dropout: float,
    ) -> None:
        for name, operand in ("q", q), ("k", k), ("v", v):
            if operand.ndim < 2:
                raise ValueError(f"{name} has shape {operand.shape}, expected (..., heads, T, E)")
        ndim = max(q.ndim, k.ndim, v.ndim)
        self.q, self.k, self.v = q, k, v = with_heads(q), with_heads(k), with_heads(v)
        self.batch = _batch(q, k, v)
        (self.heads, self.queries, self.depth), (self.key_heads, self.keys, self.width) = q.shape[-3:], v.shape[-3:]
        self.shape = (*self.batch, self.heads, self.queries, self.width)[-ndim:]  # of the result
        self.items = math.prod(self.batch) * self.heads
        self._scale = 1 / math.sqrt(self.depth or 1) if scale is None else finite("scale", scale)
        self._lead = self.keys - self.queries + 1 if causal else self.keys
        factor = 1 / (1 - dropout) if dropout < 1 else 0.0
        self._dropout = Dropout(seed.data if seed else absent(UINT32), threshold_of(dropout), factor)
        scores = (*self.batch, self.heads, self.queries, self.keys)
        masks = [Operand.null(BOOLEAN), Operand.null(q.element)]
        if mask:
            if mask.element is not BOOLEAN and mask.element.dtype not in FLOATS:
                raise TypeError(f"mask has type {mask.element.name}, expected bool or a float type")
            if not mask.broadcasts_to(scores[-ndim:]):
                raise ValueError(f"mask has shape {mask.shape}, expected one that broadcasts to {scores[-ndim:]}")
            masks[mask.element is not BOOLEAN] = mask
        self.masks = [each.broadcast_to(scores) for each in masks]

    @property
    def group(self) -> int:
        """The query heads of a key head."""
        return self.heads // self.key_heads

    def stack(self, operand: Operand) -> Heads:
        return _heads(with_heads(operand), self.batch, self.key_heads, self.group)

    def job(self, y: Operand, logsumexp: Operand | None, blind: float = 0.0) -> Attention:
        stacks = map(self.stack, (self.q, self.k, self.v, *self.masks, y))
        sizes = self.queries, self.keys, self.depth, self.width, self._lead
        statistics = logsumexp.data if logsumexp else absent(FLOAT64)
        return Attention._make([*stacks, *sizes, self._scale, self._dropout, statistics, blind])

    def cycles(self, products_per_score: int) -> int:
        scores = self.items * self.queries * self.keys
        arithmetic = scores * (products_per_score + tuning.Attention.SOFTMAX_COST) // (2 * self.q.element.wide.lanes)
        return arithmetic + memory_cycles(self.k.nbytes + self.v.nbytes)


def attend(
    plan: Plan,
    problem: Problem,
    y: Operand,
    logsumexp: Operand | None,
    blind: float = 0.0,
    starts: Operand | None = None,
) -> None:
    """There is at least one query, and `y` has contiguous rows. Sample b has the rows starts[b] to starts[b + 1]."""
    job, wide = problem.job(y, logsumexp, blind), y.element.wide
    items, queries, keys, group = problem.items, problem.queries, problem.keys, problem.group
    cycles = problem.cycles(problem.depth + problem.width)
    read = zip(job[:5], (problem.q, problem.k, problem.v, *problem.masks), strict=True)
    is_contiguous = all(stack.step == 1 for stack, operand in read if operand.base)
    is_decoding = queries <= tuning.Attention.FEW_QUERIES and is_contiguous and keys > 0 and not starts
    blocks = items * ceil_div(queries, flash.block_queries(wide))
    part = decode.KEYS if is_decoding else keys if starts else _part_of_keys(keys, blocks)
    parts = 1 if starts else larger(1, ceil_div(keys, part))
    is_merged = is_decoding or parts > 1
    partials = Operand.null(wide)
    if is_merged:
        partials = plan.temporary((items * parts * queries, planned(partial_size(problem.width, wide))), wide)
    if is_decoding:
        plan.run(decode.attend_by_parts, decode.Decode(job, group, partials.data), items // group * parts, cycles)
    else:
        cycles += tuning.Attention.CYCLES_PER_UNIT * blocks * parts
        spans = flash.Spans(starts.data if starts else absent(INDEX), problem.heads)
        plan.run(flash.attend, flash.Flash(job, part, partials.data, spans), blocks * parts, cycles)
    if is_merged:
        merging = Merging(job, parts, group if is_decoding else 1, partials.data)
        plan.run(merge_parts, merging, items * queries, partials.size // 4)


def plan_attention(
    plan: Plan,
    q: Input,
    k: Input,
    v: Input,
    mask: OptionalMask,
    seed: OptionalWords,
    out: Output,
    *,
    causal: bool,
    scale: float | None,
    dropout: float,
    return_stats: bool,
) -> Operand | tuple[Operand, Operand]:
    problem = Problem(q, k, v, mask, seed, causal, scale, dropout)
    y = plan.result("out", out, problem.shape, q.element)
    logsumexp = plan.result("", None, problem.shape[:-1], FLOAT64) if return_stats else None
    if logsumexp.size if logsumexp else y.size and problem.keys:
        attend(plan, problem, y if y.step(-1) == 1 else dense(plan, y), logsumexp)
    else:
        zero(plan, y)
    return (y, logsumexp) if logsumexp else y
