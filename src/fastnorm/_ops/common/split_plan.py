"""Split, then merge: how a long sum is shared among threads."""

from fastnorm._ops.common.split import Merge, merge
from fastnorm._plan.operand import Operand, absent
from fastnorm._plan.plan import Plan
from fastnorm._plan.size import floor_power, larger, smaller
from fastnorm._runtime import tuning
from fastnorm._simd.element import Element
from fastnorm._simd.memory import Pointer
from fastnorm._simd.value import ceil_div, round_up


class SplitSum:
    """A sum of `length` terms in equal parts, which a kernel sums apart and `merge` then adds in order.

    `most_parts` must follow from the shapes alone, or the bits would depend on the threads. The parts are about a
    power of two, which most teams divide.
    """

    def __init__(self, plan: Plan, length: int, most_parts: int, multiple: int = 1) -> None:
        wanted = floor_power(larger(1, smaller(most_parts, tuning.Sums.MOST_PARTS)))
        self.part = round_up(ceil_div(length, wanted), multiple)  # its terms
        self.parts = ceil_div(length, self.part)
        self._plan = plan
        self._pending: list[tuple[Operand, Operand]] = []

    @classmethod
    def of_each(cls, plan: Plan, length: int) -> "SplitSum":
        """With a part for each term."""
        split = cls(plan, length, 1)
        split.part, split.parts = 1, length
        return split

    def partials(self, out: Operand, element: Element, further: int = 0, stride: int | None = None) -> Operand:
        """Room for each part's sums of a contiguous `out`, and for those of some `further` parts."""
        partials = self._plan.temporary((self.parts + further, out.size if stride is None else stride), element)
        self._pending.append((partials, out))
        return partials

    def partials_if_split(self, out: Operand, element: Element, further: int = 0) -> Pointer:
        """Null if there is one part, whose kernel then writes `out` itself."""
        return self.partials(out, element, further).data if self.parts + further > 1 else absent(element)

    def merge(self, divisor: int = 1, shrinkage: int = 1) -> None:
        for partials, out in self._pending:
            job = Merge(partials.data, partials.shape[0], partials.shape[1], divisor, shrinkage, out.data)
            self._plan.run(merge, job, out.size, partials.size // 2, tuning.Copies.ALIGN)
