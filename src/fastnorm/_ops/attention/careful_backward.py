"""One query's share of the gradients in float64, for when the tiles would overflow or let a hidden key in."""

from typing import NamedTuple

from fastnorm._ops.attention.careful import add_multiple, peak_and_total, seen_scores, wide_dot
from fastnorm._ops.attention.dropping import factor_of
from fastnorm._ops.attention.heads import Attention, Heads
from fastnorm._ops.common.matrices import Block
from fastnorm._ops.common.rows import fill
from fastnorm._ops.softmax.forward import reciprocal
from fastnorm._simd.control import when
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.function import outlined
from fastnorm._simd.math import exp_nonpositive
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import F64, Int, Var, lanes_of, minimum

# A larger logsumexp has lost too much of the total to the peak, even in float64.
LARGEST_LOGSUMEXP = 2.0**32


class Targets(NamedTuple):
    """Where one head's gradients are summed. Each is null if it is not wanted."""

    dq: Block
    dk: Block
    dv: Block


def careful_backward_scratch(job: Attention, dy: Heads) -> list[Buffer]:
    """The sums of dq, and room to gather a row of q, k, v, y and dy."""
    rows = (job.q, job.depth), (job.k, job.depth), (job.v, job.width), (job.out, job.width), (dy, job.width)
    return [Buffer(FLOAT64, job.depth), *(heads.buffer(size) for heads, size in rows)]


@outlined
def pull_carefully(
    job: Attention, dys: Heads, head: Int, query: Int, keys: tuple[Int, Int], targets: Targets, *scratch: Pointer
) -> None:
    """Overwrite the query's row of dq, and add to this range of dk and dv."""
    sums, q_buffer, k_buffer, v_buffer, y_buffer, dy_buffer = scratch
    q, dy = job.q.row(head, query, job.depth, q_buffer), dys.row(head, query, job.width, dy_buffer)
    mean_slope = wide_dot(dy, job.out.row(head, query, job.width, y_buffer), job.width)
    peak, total = Var(job.logsumexp[head * job.queries + query]), Var(1.0)
    with when(abs(peak) >= LARGEST_LOGSUMEXP):
        for variable, value in zip((peak, total), peak_and_total(job, head, query, q, k_buffer), strict=True):
            variable.set(value)
    fill(sums, job.depth)
    for key, k, score in seen_scores(job, head, query, q, k_buffer, *keys):
        weight = exp_nonpositive(minimum(score - peak, 0)) * reciprocal(total)
        factor = factor_of(job.dropout, head, query, key)
        slope = wide_dot(dy, job.v.row(head, key, job.width, v_buffer), job.width)
        dscore = weight * (slope * factor - mean_slope) * job.scale
        add_multiple(sums, dscore, k, job.depth)
        with when(targets.dk.data.present):
            add_multiple(targets.dk.at(key).data, dscore, q, job.depth)
        with when(targets.dv.data.present):
            add_multiple(targets.dv.at(key).data, weight * factor, dy, job.width)
    with when(targets.dq.data.present):
        for span in spans(job.depth, lanes_of(F64)):
            targets.dq.at(query).data[span] = sums[Span(span.at, span.lanes)]
