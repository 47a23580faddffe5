"""Laying out arrays as the rows or columns that a norm or a softmax runs along."""

import math
from typing import Any

from fastnorm._ops.common.copy_plan import contiguous, copy, dense, is_transposed, untransposed
from fastnorm._ops.common.layout_plan import walk_of
from fastnorm._ops.common.lines import BAND, part_length
from fastnorm._ops.common.rows import Rows
from fastnorm._ops.common.sites import Grid, Planes, column_lanes
from fastnorm._ops.common.split_row import MOST_VALUES, Rounds
from fastnorm._plan.operand import Operand, Shape
from fastnorm._plan.plan import Plan, memory_cycles, planned, streams
from fastnorm._plan.size import choose, larger
from fastnorm._runtime import tuning
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.function import Kernel
from fastnorm._simd.memory import Pointer
from fastnorm._simd.value import ceil_div, round_up


def leaves_idle(units: int, team: int) -> bool:
    """Whether equal units waste enough of a team's time to be worth cutting."""
    return 100 * units < (100 - tuning.Lines.IDLE_PERCENT) * round_up(units, team)


class Layout:
    """Trailing axes make rows, and other adjacent axes columns. Scattered axes are moved to the end."""

    def __init__(
        self, plan: Plan, x: Operand, axes: Shape, longest_in_band: int = tuning.Lines.LONGEST_IN_BAND
    ) -> None:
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
        self._filled: set[int] = set()  # results that hold an input at first, and so cannot be another input too
        self._bytes = 0
        self.prefetched_bytes = tuning.Lines.PREFETCHED_BYTES

    def input(self, x: Operand, result: Operand | None = None) -> Rows | Planes:
        """A transposed `x` is turned into the `result` that may take its place, which spares a temporary."""
        has_room = result and not self._order and result.is_contiguous and result.element is x.element
        if result and has_room and result.base not in self._filled and is_transposed(x):
            self._filled.add(result.base)
            copy(self._plan, x, result)
            x = result.view(result.shape)
        x = untransposed(self._plan, x.transpose(self._order) if self._order else x)
        stride, step = x.step(self._first, self._end), x.step(self._end)
        if stride is None or step is None:
            x, stride, step = contiguous(self._plan, x), self._width or 1, 1
        walk = walk_of(x, 0, self._first)
        source = Planes(x.data, walk, stride, step) if self._width else Rows(x.data, walk, stride)
        self._inputs.append(source)
        self._bytes += x.nbytes
        return source

    def output(self, result: Operand, *aliases: Operand | None) -> Pointer:
        self._bytes += result.nbytes
        if self._order:
            return dense(self._plan, result.transpose(self._order)).data
        return dense(self._plan, result, *() if result.base in self._filled else aliases).data

    # The rest describes the inputs and outputs that have been laid out.

    @property
    def nbytes(self) -> int:
        return self._bytes

    @property
    def grid(self) -> Grid:
        walk = self._inputs[0].walk
        ahead = self._lanes if self._width else self._height * (self.count if walk.inner_axes else walk.stride)
        if not self._width:
            is_crowding = (self._bytes // self.lines > self.prefetched_bytes) & (streams(self._bytes) == 0)
            ahead = choose(is_crowding, 0, planned(ahead))
        return Grid(self.count, self._width, self.lines if self._height > 1 else None, ahead)

    def _cycles(self, per_10_elements: int) -> int:
        gathers = any(source.step != 1 for source in self._inputs)
        work = self.lines * self.count * (per_10_elements + 10 * gathers) // 10
        return larger(memory_cycles(self._bytes), work) + self.units * tuning.Lines.CYCLES_PER_UNIT

    def _rounds(self, reductions: int, units: int, cycles: int) -> Rounds | None:
        """If the units are too few for the team, and the rows long enough to split."""
        is_long = cycles // self.lines >= (1 + reductions) * tuning.Lines.CYCLES_PER_ROUND
        is_idle = leaves_idle(units, self._plan.team(cycles))
        if self._width or not (is_long & is_idle) or any(source.step != 1 for source in self._inputs):
            return None
        parts = ceil_div(self.count, planned(part_length(self.count)))
        memo = self._plan.temporary((self.lines, reductions, 1 + parts, MOST_VALUES), FLOAT64)
        return Rounds(0, reductions, parts, memo.data)

    def run(self, kernel: Kernel, job: Any, cycles_per_10: int, reductions: int, units: int | None = None) -> None:
        """Launch a kernel that makes at most this many reductions of a line. Its job has this layout's `grid`."""
        cycles, units = self._cycles(cycles_per_10), self.units if units is None else units
        rounds = self._rounds(reductions, units, cycles)
        if rounds is None:
            self._plan.run(kernel, job, units, cycles)
            return
        for current in range(reductions + 1):
            grid = Grid(self.count, rounds=rounds._replace(current=current))
            self._plan.run(kernel, job._replace(grid=grid), units * rounds.parts, cycles)
