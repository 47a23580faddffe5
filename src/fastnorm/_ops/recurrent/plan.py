"""Planning one direction of a recurrent layer."""

import numpy as np

from fastnorm._ops.common.copy_plan import contiguous, copy, parameter, zero
from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.gemm.packed_weight import float_panels
from fastnorm._ops.recurrent.cells import CELLS
from fastnorm._ops.recurrent.steps import STATES, Recurrence, run_steps
from fastnorm._plan.operand import Operand, absent
from fastnorm._plan.plan import Plan, memory_cycles
from fastnorm._plan.size import larger
from fastnorm._runtime import tuning
from fastnorm._simd.element import INDEX
from fastnorm._simd.lockstep import COUNTER_WORDS, Lockstep
from fastnorm._simd.memory import padded
from fastnorm._simd.value import ceil_div, round_up


def pack_recurrent(weight: np.ndarray, cell: str) -> np.ndarray:
    """The hidden state's weight, (gates * hidden, hidden) in float32 or float64, as `recur` takes it."""
    gates = CELLS[cell].gates
    if weight.dtype not in (np.float32, np.float64):
        raise TypeError(f"weight has type {weight.dtype}, expected float32 or float64")
    if weight.ndim != 2 or len(weight) != gates * weight.shape[1]:
        raise ValueError(f"weight has shape {weight.shape}, expected ({gates} * hidden, hidden) for {cell!r}")
    return float_panels(weight.reshape(gates, weight.shape[1], weight.shape[1]))


def _part(team: int, batch: int, hidden: int, width: int) -> tuple[int, int]:
    """Its rows and hidden units. Rows are split last, since each of their parts reads the same weights."""
    columns = round_up(ceil_div(hidden, team), width)
    return ceil_div(batch, larger(team // ceil_div(hidden, columns), 1)), columns


def recur(
    plan: Plan,
    projected: Operand,
    weight: Operand,
    hidden_bias: Operand | None,
    initial: Operand,
    lengths: Operand | None,
    out: Operand,
    cell: str,
    reverse: bool,
) -> None:
    """out, contiguous (steps + states, batch, hidden) = each step's hidden state, and then the final states.

    `projected` is (steps, batch, gates * hidden), and `initial` (states, batch, hidden). `hidden_bias` is added to the
    candidate's product in "gru_reset_after". Past its length a row gives zeros, and its final states are those of its
    own last step, or as in ONNX Runtime, zeros if it has none.
    """
    (steps, batch, _), (states, _, hidden), element = projected.shape, initial.shape, out.element
    stages, width = len(CELLS[cell].stages), panel_width(element)
    assert projected.element is weight.element is element
    if out.size == 0:
        return
    if steps == 0:
        copy(plan, plan.zero(element) if lengths else initial, out)
        return
    projected = projected if projected.strides[2] == 1 else contiguous(plan, projected)
    kept = plan.temporary((STATES, batch, padded(round_up(hidden, width), element)), element)
    copy(plan, initial, kept.view((states, batch, hidden), kept.strides))

    gate_cycles = hidden // 2 + tuning.Recurrent.CYCLES_PER_GATE
    cycles = larger(batch * projected.shape[2] * gate_cycles // element.lanes, memory_cycles(weight.nbytes))
    rows, columns = _part(plan.team(cycles // stages), batch, hidden, width)
    parts = ceil_div(batch, rows) * ceil_div(hidden, columns)
    counters = plan.temporary((1 + parts, COUNTER_WORDS), INDEX)
    zero(plan, counters)
    patience = tuning.Recurrent.PAUSES + cycles // tuning.Recurrent.CYCLES_PER_PAUSE
    job = Recurrence(
        cell=cell,
        projected=Block(projected.data, projected.strides[1]),
        step_stride=projected.strides[0],
        panels=weight.data,
        hidden_bias=parameter(plan, hidden_bias, element),
        lengths=contiguous(plan, lengths, INDEX).data if lengths else absent(INDEX),
        states=Block(kept.data, kept.strides[1]),
        out=out.data,
        steps=steps,
        batch=batch,
        hidden=hidden,
        reverse=int(reverse),
        part_rows=rows,
        part_columns=columns,
        lockstep=Lockstep(counters.data, steps * stages, parts, patience),
    )
    plan.run(run_steps, job, parts, steps * cycles)
