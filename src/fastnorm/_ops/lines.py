"""Laying out arrays as the rows or columns that a norm or a softmax runs along."""

import math

from fastnorm._kernels.lines import MOST_TOGETHER, Planes, column_lanes
from fastnorm._kernels.rows import Rows
from fastnorm._ops.operand import Operand, Shape
from fastnorm._ops.plan import Plan, memory_cycles
from fastnorm._ops.steps import contiguous, gather_bytes
from fastnorm._simd.value import ceil_div

_TOGETHER_BYTES = 4096  # of each array: little enough that all passes find them in the first-level cache
_CYCLES_PER_LINE = 40


class Layout:
    """Trailing axes make rows, and other adjacent axes columns. Scattered axes are moved to the end."""

    def __init__(self, plan: Plan, x: Operand, axes: Shape) -> None:
        self._plan = plan
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        self.sizes = tuple(x.shape[axis] for axis in axes)
        self.statistics_shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        self.count, self.lines = math.prod(self.sizes), math.prod(self.statistics_shape)
        long = [axis for axis in axes if x.shape[axis] != 1] or [x.ndim]
        self._first, self._end = long[0], long[-1] + 1
        self._order = None
        if math.prod(x.shape[self._first : self._end]) != self.count:
            self._order, self._first, self._end = [*kept, *axes], len(kept), x.ndim
        inner = math.prod(x.shape[self._end :])
        self.width = None if inner == 1 else inner
        lanes = column_lanes(x.element.kind)
        self.units = math.prod(x.shape[: self._first]) * ceil_div(inner, lanes) if self.width else self.lines
        self._line_bytes = self.count * x.element.size
        self._inputs: list[Rows | Planes] = []
        self._bytes = 0

    def input(self, x: Operand) -> Rows | Planes:
        x = x.transpose(self._order) if self._order else x
        if x.step(self._first, self._end) is None or x.step(self._end) != 1:
            x = contiguous(self._plan, x)
        source = (
            Planes(x, x.walk(0, self._first), x.step(self._first, self._end)) if self.width else x.rows(self._first)
        )
        self._inputs.append(source)
        self._bytes += x.nbytes
        return source

    def output(self, result: Operand, *aliases: Operand | None) -> Operand:
        self._bytes += result.nbytes
        if self._order:
            return self._plan.dense(result.transpose(self._order))
        return self._plan.dense(result, *aliases)

    # The rest describes the inputs and outputs that have been laid out.

    @property
    def nbytes(self) -> int:
        return self._bytes

    @property
    def scratch(self) -> int:
        return gather_bytes([source for source in self._inputs if isinstance(source, Rows)], self.count)

    @property
    def together(self) -> int:
        """A gathered row has one buffer, and so goes alone."""
        return 1 if self.scratch or self.width else max(1, min(_TOGETHER_BYTES // self._line_bytes, MOST_TOGETHER))

    def ahead(self, source: Rows | Planes) -> int:
        """From an element to the one at its place in the next group of lines."""
        if isinstance(source, Planes):
            return column_lanes(source.data.element.kind)
        return int(self.together * source.walk.stride) if source.walk.inner_axes == 0 else self.together * self.count

    def cycles(self, per_element: float) -> int:
        work = self.lines * self.count * (per_element + bool(self.scratch))
        return max(memory_cycles(self._bytes), int(work)) + self.units * _CYCLES_PER_LINE
