"""Laying out (N, C, ...) arrays as the patches of a group or batch norm, and launching its steps."""

import itertools
import math
from typing import Any

from fastnorm._ops.common.copy_plan import contiguous, dense
from fastnorm._ops.common.line_plan import leaves_idle
from fastnorm._ops.common.split_plan import SplitSum
from fastnorm._ops.norm.channel_statistics import Statistics, ledger_sizes
from fastnorm._ops.norm.channel_steps import CLOSE, END, MAP, OPEN, Steps
from fastnorm._ops.norm.patches import ChannelGrid, Volume
from fastnorm._plan.blocks import even_block
from fastnorm._plan.operand import Operand, absent
from fastnorm._plan.plan import Plan, memory_cycles, planned, streams
from fastnorm._plan.size import choose, floor_power, larger, smaller
from fastnorm._runtime.tuning import ChannelNorm as Tuning
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.function import Kernel
from fastnorm._simd.value import ceil_div


def has_channels_last(x: Operand) -> bool:
    return bool((math.prod(x.shape[2:]) == 1) | (x.shape[1] > 1) & (x.strides[1] == 1))


class ChannelLayout:
    """All arrays are taken as x lies. Without `groups`, each channel is normalised over the whole batch."""

    def __init__(self, plan: Plan, x: Operand, groups: int | None) -> None:
        self._plan, self._x, self._is_batch, self._is_last = plan, x, groups is None, has_channels_last(x)
        self._order = [0, *range(2, x.ndim), 1] if self._is_last else list(range(x.ndim))
        batch, self._channels, positions = x.shape[0], x.shape[1], math.prod(x.shape[2:])
        self.samples, pooled = (1, batch) if groups is None else (batch, 1)
        self._each = 1 if groups is None else self._channels // groups
        self._rows, self._length = (pooled * positions, 1) if self._is_last else (pooled, positions)
        self._bytes = 0

    def _volume(self, array: Operand) -> Volume | None:
        """Of an array whose axes are in our order, if its strides allow."""
        if self._is_last:
            row, step = array.step(0 if self._is_batch else 1, -1), array.step(-1)
        else:
            row, step = array.strides[0] if self._is_batch else 0, array.step(2)
        if row is None or step != 1:
            return None
        return Volume(array.data, array.strides[0], 1 if self._is_last else array.strides[1], row)

    def _laid_out(self, array: Operand) -> Volume:
        volume = self._volume(array) or self._volume(contiguous(self._plan, array))
        assert volume
        self._bytes += array.nbytes
        return volume

    def output(self, result: Operand, *aliases: Operand) -> Volume:
        ordered = (array.transpose(self._order) for array in (result, *aliases))
        return self._laid_out(dense(self._plan, *ordered))

    @property
    def streaming(self) -> int:
        """Once all arrays have been laid out."""
        return streams(self._bytes)

    def _cut_channels_last(self, inputs: tuple[Volume, ...]) -> tuple[ChannelGrid, int]:
        channels, rows = self._channels, self._rows
        width = self._each * even_block(channels // self._each, larger(1, Tuning.WIDTH // self._each))
        is_dense = width == channels
        for volume in inputs:
            is_dense &= planned(volume.row) == channels

        def together(most_elements: int, rows: int) -> int:
            fitting = smaller(most_elements // channels, rows // Tuning.JOINED_ROWS)
            return choose(is_dense, floor_power(larger(1, fitting)), 1)

        summed = together(Tuning.SUMMED_WIDTH, rows)
        most_parts = smaller(rows // Tuning.PART_ROWS, rows * width // Tuning.PART_ELEMENTS)
        part = SplitSum(self._plan, rows, most_parts, summed).part
        coefficients = 2 + 2 * len(inputs)
        mapped = together(Tuning.TABLE_BYTES // (coefficients * self._x.element.wide.size), part)
        return ChannelGrid(channels, self._each, rows, 1, 1, part, 1, summed, mapped), width

    def _cut_channels_first(self) -> tuple[ChannelGrid, int]:
        rows, length = self._rows, self._length
        most_parts = rows * length // Tuning.PART_ELEMENTS
        down = SplitSum(self._plan, rows, most_parts)
        along = SplitSum(self._plan, length, most_parts // down.parts, Tuning.PART_MULTIPLE)
        groups = smaller(Tuning.UNIT_ELEMENTS // (rows * length), Tuning.WIDTH) // self._each
        width = self._each * even_block(self._channels // self._each, larger(1, groups))
        return ChannelGrid(self._channels, self._each, rows, length, 0, down.part, along.part, 1, 1), width

    def steps(self, inputs: tuple[Operand, ...], given: Statistics, eps: float, needs_sums: bool) -> Steps:
        """For one launch, whose units are whole groups."""
        volumes = tuple(self._laid_out(array.transpose(self._order)) for array in inputs)
        grid, width = self._cut_channels_last(volumes) if self._is_last else self._cut_channels_first()
        ledgers = absent(FLOAT64), absent(self._x.element.wide)
        return Steps(grid, volumes, given, eps, int(needs_sums), width, grid.parts, *ledgers)

    def _units(self, steps: Steps) -> int:
        return self.samples * planned(steps.grid.parts // steps.parts * ceil_div(self._channels, steps.width))

    def run(self, kernel: Kernel, job: Any, maps: bool = True) -> None:
        """The job has this layout's `steps`."""
        plan, whole = self._plan, job.steps
        parts, element = planned(whole.grid.parts), whole.tables.element
        needs_sums = planned(whole.needs_sums)
        filling = larger(1, Tuning.UNIT_ELEMENTS // (self._rows * self._length))
        patches = whole._replace(parts=1, width=whole.width if self._is_last else smaller(whole.width, filling))
        merging = self.samples * self._channels * (Tuning.CYCLES_PER_CHANNEL + parts)
        passing = memory_cycles(self._bytes)
        cycles = passing * (2 + needs_sums) // 2 + merging
        units = self._units(whole)
        if not leaves_idle(units, plan.team(cycles)) & (self._units(patches) > units):
            plan.run(kernel, job, units, cycles)
            return
        sizes = ledger_sizes(self._channels, parts, whole.sums, element)
        numbers, tables = (
            plan.temporary((self.samples, planned(size)), kind).data
            for size, kind in zip(sizes, (FLOAT64, element), strict=True)
        )
        # The team also shares the second sum, which any group far from zero needs. Further ones are rare.
        starts = [OPEN, *(range(OPEN + 1, OPEN + 5) if needs_sums else ()), MAP, *[END] * maps]
        for first, stop in itertools.pairwise(starts):
            is_passing = first == MAP or (first < CLOSE and first % 2 == 1)
            steps = (patches if is_passing else whole)._replace(numbers=numbers, tables=tables, first=first, stop=stop)
            plan.run(kernel, job._replace(steps=steps), self._units(steps), passing if is_passing else merging)
