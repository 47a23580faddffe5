"""Planning a fused loop."""

from collections.abc import Sequence

from fastnorm._ops.common.copy_plan import untransposed
from fastnorm._ops.common.layout_plan import as_rows, in_memory_order, walk_of
from fastnorm._ops.fused.loop import Expression, Loop, Stream, evaluate
from fastnorm._ops.fused.operations import OPERATIONS
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan, memory_cycles, planned
from fastnorm._plan.size import choose, flag, larger, smaller
from fastnorm._runtime.tuning import Fused
from fastnorm._simd.element import FLOAT32, FLOATS
from fastnorm._simd.value import ceil_div, round_up


def _stream(operand: Operand, pieces: int) -> Stream:
    rows, width, step = walk_of(operand, 0, -1), operand.shape[-1], operand.strides[-1]
    is_even = planned(rows.inner_axes) == 0
    stride = planned(rows.stride)
    repeats = is_even and (stride == 0) & ((pieces == 1) | (step == 0))
    return Stream(operand.data, rows, step, flag(is_even and stride == width), flag(repeats))


def run_fused(
    plan: Plan, expression: Expression, inputs: Sequence[Operand], scalars: Sequence[float], out: Operand
) -> None:
    """The inputs broadcast. `out` is not empty, and its innermost axis in memory is contiguous."""
    out, *inputs = in_memory_order(out, *inputs)
    inputs = [untransposed(plan, each) if each.element.dtype in FLOATS else each for each in inputs]
    out, *inputs = as_rows(out, *(each.broadcast_to(out.shape) for each in inputs))
    width = out.shape[-1]
    rows, pieces = out.size // width, ceil_div(width, Fused.UNIT)
    together = choose(width < Fused.SHORT_ROW, larger(1, Fused.UNIT // width), 1)
    piece = smaller(round_up(ceil_div(width, pieces), 2 * FLOAT32.lanes), width)
    streams = tuple(_stream(each, pieces) for each in inputs)
    job = Loop(expression, streams, tuple(scalars), _stream(out, pieces), rows, width, together, piece)

    per_vector = sum(OPERATIONS[name].cycles if name in OPERATIONS else 1 for name, _, _ in expression.steps)
    moved = out.size * sum(each.element.size for each in (out, *inputs))
    cycles = memory_cycles(moved) + per_vector * out.size // FLOAT32.lanes + rows * Fused.CYCLES_PER_ROW
    plan.run(evaluate, job, ceil_div(rows, together) * ceil_div(width, piece), cycles)
