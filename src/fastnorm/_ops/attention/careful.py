"""One query in float64, for when the fast kernels' result cannot be trusted.

They multiply a hidden key's value by zero, which fails if it is inf or NaN. Their scores may overflow, and so may their
sums, which are divided last. Here hidden keys are skipped, and the weights are divided first.
"""

from collections.abc import Iterator

from fastnorm._ops.attention.dropping import factor_of
from fastnorm._ops.attention.heads import HIDDEN, Attention, masked, store_logsumexp
from fastnorm._ops.common.rows import fill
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
    return [Buffer(FLOAT64, job.width), *(heads.buffer(size) for heads, size in rows)]


def doubt(witness: Value, total: Value) -> Value:
    """Whether a query needs this way, given the sum of 0 * its results. All its scores may have overflowed to -inf."""
    return (witness != 0) | (total == 0)


def wide_dot(a: Pointer, b: Pointer, size: Int) -> Value:
    lanes = 2 * lanes_of(F64)
    products = Var(constant(0, F64, lanes))
    for span in spans(size, lanes):
        products.set(fma(a[span].to(F64), b[span].to(F64), products))
    return fold(products)


def add_multiple(sums: Pointer, factor: Value, row: Pointer, size: Int) -> None:
    for span in spans(size, lanes_of(F64)):
        sums[span] = fma(row[span].to(F64), factor, sums[span].to(F64))


def seen_scores(
    job: Attention, head: Int, query: Int, q: Pointer, buffer: Pointer, first_key: Int, end_key: Int
) -> Iterator[tuple[Value, Pointer, Value]]:
    """Each key that the query sees, its row of k, and its score."""
    for key in loop(first_key, minimum(query + job.lead, end_key)):
        masks = [mask.view(head).at(query, key).data for mask in (job.allowed, job.added)]
        term = masked(job, constant(0, F64), lambda which: masks[which][0])
        with when(term != HIDDEN):
            k = job.k.row(head, key, job.depth, buffer)
            yield key, k, fma(wide_dot(q, k, job.depth), job.scale, term)


def peak_and_total(job: Attention, head: Int, query: Int, q: Pointer, buffer: Pointer) -> tuple[Value, Value]:
    peak, total = Var(constant(-LARGEST[F64], F64)), Var(constant(0, F64))
    for _, _, score in seen_scores(job, head, query, q, buffer, 0, job.keys):
        decay = exp_nonpositive(-abs(score - peak))
        total.set(select(score > peak, fma(total, decay, 1), total + decay))
        peak.set(maximum(peak, score))
    return peak.get(), total.get()


@outlined
def attend_carefully(job: Attention, head: Int, query: Int, sums: Pointer, *buffers: Pointer) -> None:
    q = job.q.row(head, query, job.depth, buffers[0])
    peak, total = peak_and_total(job, head, query, q, buffers[1])
    with when(job.logsumexp.present):
        store_logsumexp(job, head, query, peak, total)
    fill(sums, job.width, select(total == 0, job.blind, 0))
    for key, _, score in seen_scores(job, head, query, q, buffers[1], 0, job.keys):
        weight = exp_nonpositive(score - peak) * reciprocal(total) * factor_of(job.dropout, head, query, key)
        add_multiple(sums, weight, job.v.row(head, key, job.width, buffers[2]), job.width)
    out = job.out.view(head).at(query).data
    for span in spans(job.width, lanes_of(F64)):
        out[span] = sums[Span(span.at, span.lanes)]
