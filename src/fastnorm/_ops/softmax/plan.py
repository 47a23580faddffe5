"""The planners of softmax and its gradient."""

from typing import Any

from fastnorm._ops.common.line_plan import Layout
from fastnorm._ops.softmax import backward, forward
from fastnorm._plan.arguments import axes_of
from fastnorm._plan.operand import Operand, check_like
from fastnorm._plan.plan import Plan, streams
from fastnorm._plan.roles import Input, Output
from fastnorm._runtime import target, tuning


def plan_softmax(plan: Plan, x: Input, out: Output, *, axis: Any, blind: float) -> Operand:
    layout = Layout(plan, x, axes_of(axis, x.ndim))
    y = plan.result("out", out, x.shape, x.element)
    if x.size:
        source, results = layout.input(x, y), layout.output(y, x)
        layout.prefetched_bytes = target.L2_BYTES  # the exponential leaves time to read from that cache
        job = forward.Softmax(layout.grid, source, results, blind)
        layout.run(forward.softmax, job, tuning.Elementwise.CYCLES_PER_10, forward.REDUCTIONS)
    return y


def plan_softmax_backward(plan: Plan, dy: Input, y: Input, out: Output, *, axis: Any) -> Operand:
    layout = Layout(plan, y, axes_of(axis, y.ndim))
    check_like(y, dy=dy)
    dx = plan.result("out", out, y.shape, y.element)
    if y.size:
        sources, results = (layout.input(y, dx), layout.input(dy, dx)), layout.output(dx, dy, y)
        job = backward.SoftmaxBackward(layout.grid, *sources, results, streams(layout.nbytes))
        layout.run(backward.softmax_backward, job, tuning.Norm.FORWARD_CYCLES_PER_10, backward.REDUCTIONS)
    return dx
