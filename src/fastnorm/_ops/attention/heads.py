"""What the attention kernels share."""

from collections.abc import Callable
from typing import NamedTuple

from fastnorm._ops.attention.dropping import Dropout
from fastnorm._ops.common.matrices import View
from fastnorm._ops.common.rows import Rows, Walk
from fastnorm._simd.control import when
from fastnorm._simd.element import LARGEST, Element
from fastnorm._simd.memory import Pointer
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import F64, Float, Int, Value, Var, call_llvm, clamp, is_finite, select

HIDDEN = float("-inf")


class Heads(NamedTuple):
    """A matrix for each query head of each sample. A key head that serves several has a stride of 0 among them."""

    data: Pointer
    walk: Walk
    row_stride: Int
    step: Int

    def view(self, head: Int) -> View:
        return View(self.data + self.walk.offset(head), self.row_stride, self.step)

    def row(self, head: Int, index: Int, size: Int, buffer: Pointer) -> Pointer:
        """Where it lies, or gathered into `buffer`."""
        return Rows(self.view(head).data, Walk(self.row_stride), self.step).row(index, size, buffer)

    def buffer(self, size: Int) -> Buffer:
        return Buffer(self.data.element, size, self.step != 1)


class Attention(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    allowed: Heads  # a bool mask; null if absent, like the next
    added: Heads
    out: Heads  # with contiguous rows, but for the backward pass, which reads it
    queries: Int
    keys: Int
    depth: Int  # of q and k
    width: Int  # of v and out
    lead: Int  # query i sees the keys before i + lead
    scale: Float
    dropout: Dropout
    logsumexp: Pointer  # (head, query) in float64; null if it is not wanted
    blind: Float = 0.0  # the result of a query that sees no key

    @property
    def wide(self) -> Element:
        return self.out.data.element.wide


def masked(job: Attention, scores: Value, read: Callable[[int], Value]) -> Value:
    """`read` loads from the bool mask (0) or the additive one (1). A hidden key scores -inf, even if it holds NaN."""
    result = Var(scores)
    with when(job.allowed.data.present):
        result.set(select(read(0) != 0, scores, HIDDEN))
    with when(job.added.data.present):
        given = read(1)
        term = given.to(scores.kind)
        if given.kind != term.kind:  # a finite number must not round to -inf, and so come to hide its key
            term = select(is_finite(given), clamp(term, -LARGEST[term.kind], LARGEST[term.kind]), term)
        result.set(select(term == HIDDEN, term, scores + term))
    return result.get()


def store_logsumexp(job: Attention, head: Int, query: Int, peak: Value, total: Value) -> None:
    job.logsumexp[head * job.queries + query] = peak.to(F64) + Value(call_llvm("log.f64", F64, total.to(F64).node))
