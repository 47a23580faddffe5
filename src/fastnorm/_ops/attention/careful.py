"""One query in float64, for when the fast kernels' result cannot be trusted.

They multiply a hidden key's value by zero, which fails if it is inf or NaN. Their scores may overflow, and so may their
sums, which are divided last. Here hidden keys are skipped, and the weights are divided first.
"""

from collections.abc import Iterator

from fastnorm._ops.attention.heads import HIDDEN, Attention, Heads, masked
from fastnorm._ops.common.rows import Rows, Walk, fill
from fastnorm._ops.softmax.forward import reciprocal
from fastnorm._simd.control import loop, when
from fastnorm._simd.element import FLOAT64, LARGEST
from fastnorm._simd.function import outlined
from fastnorm._simd.math import exp_nonpositive
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import fold
from fastnorm._simd.value import F64, Int, Value, Var, constant, fma, lanes_of, maximum, minimum, select


def careful_scratch(job: Attention) -> list[Buffer]:
    """The sums, and room to gather a row of q, of k and of v."""
    rows = (job.q, job.depth), (job.k, job.depth), (job.v, job.width)
    return [Buffer(FLOAT64, job.width), *(Buffer(heads.data.element, size, heads.step != 1) for heads, size in rows)]


def doubt(witness: Value, total: Value) -> Value:
    """Whether a query needs this way, given the sum of 0 * its results. All its scores may have overflowed to -inf."""
    return (witness != 0) | (total == 0)


def _row(heads: Heads, head: Int, index: Int, size: Int, buffer: Pointer) -> Pointer:
    return Rows(heads.view(head).data, Walk(heads.row_stride), heads.step).row(index, size, buffer)


def _seen_scores(job: Attention, head: Int, query: Int, q: Pointer, buffer: Pointer) -> Iterator[tuple[Value, Value]]:
    lanes = 2 * lanes_of(F64)
    for key in loop(minimum(query + job.lead, job.keys)):
        masks = [mask.view(head).at(query, key).data for mask in (job.allowed, job.added)]
        term = masked(job, constant(0, F64), lambda which: masks[which][0])
        with when(term != HIDDEN):
            k, products = _row(job.k, head, key, job.depth, buffer), Var(constant(0, F64, lanes))
            for span in spans(job.depth, lanes):
                products.set(fma(q[span].to(F64), k[span].to(F64), products))
            yield key, fma(fold(products), job.scale, term)


@outlined
def attend_carefully(job: Attention, head: Int, query: Int, sums: Pointer, *buffers: Pointer) -> None:
    q, lanes = _row(job.q, head, query, job.depth, buffers[0]), lanes_of(F64)
    peak, total = Var(constant(-LARGEST[F64], F64)), Var(constant(0, F64))
    for _, score in _seen_scores(job, head, query, q, buffers[1]):
        decay = exp_nonpositive(-abs(score - peak))
        total.set(select(score > peak, fma(total, decay, 1), total + decay))
        peak.set(maximum(peak, score))
    fill(sums, job.width)
    for key, score in _seen_scores(job, head, query, q, buffers[1]):
        weight, v = exp_nonpositive(score - peak) * reciprocal(total), _row(job.v, head, key, job.width, buffers[2])
        for span in spans(job.width, lanes):
            whole = Span(span.at, lanes)
            sums[whole] = fma(v[span].to(F64), weight, sums[whole])
    out = job.out.view(head).at(query).data
    for span in spans(job.width, lanes):
        out[span] = sums[Span(span.at, lanes)]
