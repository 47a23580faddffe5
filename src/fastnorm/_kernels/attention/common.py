"""What the two attention kernels share."""

from collections.abc import Callable
from typing import NamedTuple

from fastnorm._kernels.pack import View
from fastnorm._kernels.rows import Walk
from fastnorm._simd.control import loop, when
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Data, spans
from fastnorm._simd.tile import Block
from fastnorm._simd.value import Float, Int, Value, Var, select

HIDDEN = float("-inf")


class Heads(NamedTuple):
    """A matrix for each query head of each sample. A key head that serves several has a stride of 0 among them."""

    data: Data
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


def masked(job: Attention, scores: Value, read: Callable[[int], Value]) -> Value:
    """`read` loads from the bool mask (0) or the additive one (1). A hidden key scores -inf, even if it holds NaN."""
    result = Var(scores)
    with when(job.allowed.data.present):
        result.set(select(read(0) != 0, scores, HIDDEN))
    with when(job.added.data.present):
        term = read(1).to(scores.kind)
        result.set(select(term == HIDDEN, term, scores + term))
    return result.get()


@outlined
def add_seen_values(rows: Int, columns: Int, keys: Int, a: View, b: Block, sums: Block, a_weighs: bool) -> None:
    """sums += a @ b, leaving out weights of 0. The slower way, for when a hidden value may be inf or NaN."""
    kind = sums.data.element.kind
    for row in loop(rows):
        for span in spans(columns, sums.data.element.lanes):
            total = Var(sums.at(row).data[span])
            for key in loop(keys):
                left, right = a.at(row, key).data[0].to(kind), b.at(key).data[span].to(kind)
                total += select((left if a_weighs else right) != 0, left * right, 0)
            sums.at(row).data[span] = total
