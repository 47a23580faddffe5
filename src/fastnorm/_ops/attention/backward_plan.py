"""The planner of attention's gradient."""

import math
from collections.abc import Sequence

from fastnorm._ops.attention.backward import KEYS, Pull, backward_queries, pull_back
from fastnorm._ops.attention.heads import Attention, Heads
from fastnorm._ops.attention.plan import Problem, attend, with_heads
from fastnorm._ops.common.copy_plan import contiguous, copy, dense, gradient, zero
from fastnorm._ops.common.layout_plan import walk, walk_of
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._plan.operand import Operand, absent
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import Input, OptionalInput, OptionalMask, OptionalWords, Output
from fastnorm._plan.size import choose, floor_power, larger, smaller
from fastnorm._runtime import tuning
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.value import ceil_div

_Tuning = tuning.Attention


def _parts(problem: Problem, blocks: int) -> int:
    """Of the `blocks` of a key head's queries. From the shapes alone, since they order the sums of dk and dv."""
    wanted = ceil_div(_Tuning.BACKWARD_UNITS, problem.items // problem.group)
    return floor_power(larger(1, smaller(wanted, blocks // _Tuning.PART_BLOCKS, _Tuning.MOST_PARTS * problem.group)))


def _heads_in_one_pass(key_heads: int, parts: int, team: int) -> int:
    """A last round takes five products' time, however few work on it. Two passes share out seven, and lose one."""
    units = key_heads * parts
    whole = units // team * team // parts
    return choose(7 * (key_heads - whole) * parts < 4 * team, whole, key_heads)


class _Gradient:
    """Where the kernel sums one gradient: in the result itself if it can, or else in a temporary."""

    def __init__(self, plan: Plan, problem: Problem, result: Operand | None, parts: int) -> None:
        wide = problem.q.element.wide
        self._plan, self._result, self._sums = plan, None, Operand.null(wide)
        self.heads, self.is_wanted = Heads(absent(wide), walk((), ()), 0, 1), bool(result and result.size)
        if not result or not self.is_wanted:
            return
        result = with_heads(result)
        *_, heads, rows, columns = result.shape
        shape = (*problem.batch, heads, parts, rows, columns)
        self._is_summed = math.prod(shape) != result.size
        if not self._is_summed and result.element is wide and result.step(-1) == 1:
            self._sums = result.expand(result.ndim - 2).broadcast_to(shape)
        else:
            self._result, self._sums = result, plan.temporary(shape, wide)
        self.heads = Heads(self._sums.data, walk_of(self._sums, 0, -2), self._sums.strides[-2], 1)

    def finish(self) -> None:
        """Add up the parts, and the batch axes along which the input was broadcast."""
        result, sums = self._result, self._sums
        if result and self._is_summed:
            own = (1,) * (sums.ndim - 1 - result.ndim) + result.shape[:-3]
            axes = [axis for axis, size in enumerate(own) if size == 1]
            sum_into(self._plan, sums, [*axes, sums.ndim - 3], dense(self._plan, result))
        elif result:
            copy(self._plan, sums.view(result.shape), result)


def _pull(plan: Plan, problem: Problem, job: Attention, dy: Operand, results: Sequence[Operand | None]) -> None:
    keys, key_heads = problem.keys, problem.items // problem.group
    blocks = problem.group * ceil_div(problem.queries, backward_queries(job.wide))
    parts = _parts(problem, blocks)
    dq, dk, dv = gradients = [_Gradient(plan, problem, *pair) for pair in zip(results, (1, parts, parts), strict=True)]
    pull = Pull(job, problem.stack(dy), dq.heads, dk.heads, dv.heads, problem.group, parts, keys, key_heads * parts)
    cycles = problem.cycles(3 * problem.depth + 2 * problem.width) + 2 * _Tuning.CYCLES_PER_UNIT * key_heads * blocks
    team = plan.team(cycles)
    for_queries, for_keys = dq.is_wanted, dk.is_wanted or dv.is_wanted
    whole = _heads_in_one_pass(key_heads, parts, team) if for_queries and for_keys else 0
    plan.run(pull_back, pull, whole * parts, cycles // key_heads * whole)
    if rest := key_heads - whole:
        ranges = smaller(ceil_div(_Tuning.UNITS_PER_THREAD * team, rest * parts), ceil_div(keys, KEYS))
        range_keys = ceil_div(keys, ranges)
        key_units = for_keys * rest * parts * ceil_div(keys, range_keys)
        split = pull._replace(range_keys=range_keys, first_head=whole, key_units=key_units, splits_dq=1)
        products = 3 * for_queries + 4 * for_keys
        plan.run(pull_back, split, key_units + for_queries * rest * blocks, cycles // key_heads * rest * products // 5)
    for each in gradients:
        each.finish()


def plan_attention_backward(
    plan: Plan,
    dy: Input,
    q: Input,
    k: Input,
    v: Input,
    y: OptionalInput,
    logsumexp: OptionalInput,
    mask: OptionalMask,
    seed: OptionalWords,
    out_q: Output,
    out_k: Output,
    out_v: Output,
    *,
    causal: bool,
    scale: float | None,
    dropout: float,
    needs: tuple[bool, ...],
    outs_are_disjoint: bool,
) -> tuple[Operand | None, ...]:
    problem = Problem(q, k, v, mask, seed, causal, scale, dropout)
    shape = problem.shape
    for name, operand, expected in ("dy", dy, shape), ("y", y, shape), ("logsumexp", logsumexp, shape[:-1]):
        if operand and operand.shape != expected:
            raise ValueError(f"{name} has shape {operand.shape}, expected {expected}")
    wanted = zip(needs, (out_q, out_k, out_v), (q, k, v), strict=True)
    results = tuple(gradient(plan, need, out, x.shape, x.element) for need, out, x in wanted)
    plan.outs_are_disjoint = outs_are_disjoint
    if dy.size == 0 or problem.keys == 0 or not any(needs):
        for result in filter(None, results):
            zero(plan, result)
        return results
    if y is None or logsumexp is None:
        y, logsumexp = plan.temporary(shape, q.element), plan.temporary(shape[:-1], FLOAT64)
        attend(plan, problem, y, logsumexp)
    elif y.element is not q.element:
        y = contiguous(plan, y, q.element)
    _pull(plan, problem, problem.job(y, contiguous(plan, logsumexp, FLOAT64)), dy, results)
    return results
