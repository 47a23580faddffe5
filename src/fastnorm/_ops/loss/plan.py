"""The planners of the cross-entropy and its gradient."""

from fastnorm._ops.common.copy_plan import contiguous, dense, zero
from fastnorm._ops.common.line_plan import Layout
from fastnorm._ops.loss.cross_entropy import REDUCTIONS, CrossEntropy, cross_entropy, cross_entropy_backward
from fastnorm._plan.operand import Operand, Shape
from fastnorm._plan.plan import Plan, streams
from fastnorm._plan.roles import Indices, Input, Output
from fastnorm._runtime import target, tuning
from fastnorm._simd.element import FLOAT64


def _rows(logits: Operand, targets: Operand) -> Shape:
    rows = logits.shape[:-1]
    if targets.shape != rows:
        raise ValueError(f"targets has shape {targets.shape}, expected {rows} for logits of shape {logits.shape}")
    assert targets.is_contiguous
    return rows


def _layout(plan: Plan, logits: Operand) -> Layout:
    layout = Layout(plan, logits, (logits.ndim - 1,))
    layout.prefetched_bytes = target.L2_BYTES  # as for softmax
    return layout


def plan_cross_entropy(plan: Plan, logits: Input, targets: Indices, out: Output, *, ignored: int) -> Operand:
    loss = plan.result("out", out, _rows(logits, targets), logits.element)
    if logits.size == 0:
        zero(plan, loss)
        return loss
    layout = _layout(plan, logits)
    source = layout.input(logits)
    job = CrossEntropy(layout.grid, source, targets.data, ignored, dense(plan, loss).data)
    layout.run(cross_entropy, job, tuning.Elementwise.CYCLES_PER_10, REDUCTIONS)
    return loss


def plan_cross_entropy_backward(
    plan: Plan, dy: Input, logits: Input, targets: Indices, out: Output, *, ignored: int
) -> Operand:
    rows = _rows(logits, targets)
    if not dy.broadcasts_to(rows):
        raise ValueError(f"dy has shape {dy.shape}, expected one that broadcasts to {rows}")
    dlogits = plan.result("out", out, logits.shape, logits.element)
    if logits.size:
        layout, weights = _layout(plan, logits), contiguous(plan, dy.broadcast_to(rows), FLOAT64)
        source, results = layout.input(logits), layout.output(dlogits, logits)
        job = CrossEntropy(layout.grid, source, targets.data, ignored, results, weights.data, streams(layout.nbytes))
        layout.run(cross_entropy_backward, job, tuning.Elementwise.CYCLES_PER_10, REDUCTIONS)
    return dlogits
