"""What the two attention kernels share."""

from collections.abc import Callable
from typing import NamedTuple

from fastnorm._ops.common.matrices import View
from fastnorm._ops.common.rows import Walk
from fastnorm._simd.control import when
from fastnorm._simd.element import LARGEST, Element
from fastnorm._simd.memory import Pointer
from fastnorm._simd.value import Float, Int, Value, Var, clamp, is_finite, select

HIDDEN = float("-inf")


class Heads(NamedTuple):
    """A matrix for each query head of each sample. A key head that serves several has a stride of 0 among them."""

    data: Pointer
    walk: Walk
    row_stride: Int
    step: Int

    def view(self, head: Int) -> View:
        return View(self.data + self.walk.offset(head), self.row_stride, self.step)


class Attention(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    allowed: Heads  # a bool mask; null if absent, like the next
    added: Heads
    out: Heads  # with contiguous rows
    queries: Int
    keys: Int
    depth: Int  # of q and k
    width: Int  # of v and out
    lead: Int  # query i sees the keys before i + lead
    scale: Float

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
