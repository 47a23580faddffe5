"""Laying out arrays as the rows or columns that a norm or a softmax runs along."""

import math

from fastnorm._ops.common.copy_plan import contiguous, dense, gather_bytes, untransposed
from fastnorm._ops.common.layout_plan import rows_of
from fastnorm._ops.common.lines import BAND
from fastnorm._ops.common.rows import Rows
from fastnorm._ops.common.sites import Grid, Planes, column_lanes, spare_size
from fastnorm._plan.operand import Operand, Shape
from fastnorm._plan.plan import Plan, memory_cycles, streams
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.memory import scratch_bytes
from fastnorm._simd.value import ceil_div

_LONGEST_IN_BAND = 256  # longer rows repay their own loops, and can stream
_PREFETCHED_BYTES = 10 << 10  # of a row in all arrays: fetching more ahead would push this one out of the cache
_CYCLES_PER_UNIT = 60


class Layout:
    """Trailing axes make rows, and other adjacent axes columns. Scattered axes are moved to the end."""

    def __init__(self, plan: Plan, x: Operand, axes: Shape, longest_in_band: int = _LONGEST_IN_BAND) -> None:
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
        self._width = None if inner == 1 else inner
        self._height = BAND if inner == 1 and self.count <= longest_in_band else 1
        self._lanes = column_lanes(x.element.kind)
        planes = math.prod(x.shape[: self._first])
        self.units = planes * ceil_div(inner, self._lanes) if self._width else ceil_div(self.lines, self._height)
        self._inputs: list[Rows | Planes] = []
        self._bytes = 0
        self.prefetched_bytes = _PREFETCHED_BYTES

    def input(self, x: Operand) -> Rows | Planes:
        x = untransposed(self._plan, x.transpose(self._order) if self._order else x)
        if x.step(self._first, self._end) is None or x.step(self._end) is None:
            x = contiguous(self._plan, x)
        source: Rows | Planes = rows_of(x, self._first)
        if self._width:
            source = Planes(x, source.walk, x.step(self._first, self._end), x.step(self._end))
        self._inputs.append(source)
        self._bytes += x.nbytes
        return source

    def output(self, result: Operand, *aliases: Operand | None) -> Operand:
        self._bytes += result.nbytes
        if self._order:
            return dense(self._plan, result.transpose(self._order))
        return dense(self._plan, result, *aliases)

    # The rest describes the inputs and outputs that have been laid out.

    @property
    def nbytes(self) -> int:
        return self._bytes

    @property
    def grid(self) -> Grid:
        walk = self._inputs[0].walk
        ahead = self._lanes if self._width else self._height * (self.count if walk.inner_axes else walk.stride)
        if not self._width and self._bytes // self.lines > self.prefetched_bytes and not streams(self._bytes):
            ahead = 0
        return Grid(self.count, self._width, self.lines if self._height > 1 else None, ahead)

    @property
    def _gathered(self) -> int:
        return gather_bytes(self._inputs, (self._lanes if self._width else self._height) * self.count)

    @property
    def scratch(self) -> int:
        return self._gathered + scratch_bytes((FLOAT64, spare_size(self.count) * (self._height > 1)))

    def cycles(self, per_element: float) -> int:
        work = self.lines * self.count * (per_element + bool(self._gathered))
        return max(memory_cycles(self._bytes), int(work)) + self.units * _CYCLES_PER_UNIT
