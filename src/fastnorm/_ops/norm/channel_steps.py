"""The steps of a group or batch norm and of its gradient: sum the patches, merge the sums, and map the patches.

Where whole groups give the team units enough, one launch runs all steps, and the map finds its data in cache. Otherwise
the steps that pass over the data get launches of their own, whose units are patches. The bits are the same.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block
from fastnorm._ops.norm.channel_statistics import Ledger, Statistics, ledger_sizes
from fastnorm._ops.norm.patches import ChannelGrid, Patch, Volume, sum_patch
from fastnorm._ops.norm.statistics import most_reductions
from fastnorm._simd.control import cases, loop, repeat_while, when
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.memory import Pointer, padded
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Float, Int, Value, Var, as_value, ceil_div, maximum, minimum, select, unravel

# Between the first two, odd steps sum and even ones merge, for as long as a frame is stale.
OPEN, CLOSE = 0, 1 + 2 * most_reductions(has_gx=False)
MAP, END = CLOSE + 1, CLOSE + 2


class Steps(NamedTuple):
    """A unit is `width` channels of a sample, in `parts` of their parts: one, or all."""

    grid: ChannelGrid
    inputs: tuple[Volume, ...]  # x, then dy if there is one
    given: Statistics
    eps: Float
    needs_sums: Int
    width: Int
    parts: Int
    numbers: Pointer  # like the tables, of each sample's ledger; null if they pass to no other launch
    tables: Pointer
    first: Int = OPEN
    stop: Int = END

    @property
    def sums(self) -> int:
        return 2 * len(self.inputs)

    def scratch(self) -> list[Buffer]:
        element, is_alone = self.tables.element, self.stop - self.first == END
        numbers, table = ledger_sizes(self.width, self.grid.parts, self.sums, element)
        own = [Buffer(FLOAT64, numbers, is_alone), Buffer(element, table, is_alone)]
        return [*own, *self.grid.scratch(self.width, element, self.sums)]

    def _ledger(self, sample: Value, channel: Value, scratch: Sequence[Pointer]) -> Ledger:
        grid, is_shared = self.grid, self.numbers.present
        room = select(is_shared, grid.channels, self.width)
        sizes = ledger_sizes(room, grid.parts, self.sums, self.tables.element)
        numbers, table = (
            Block((shared + (sample * size + channel)).where(is_shared, own), padded(room, shared.element))
            for shared, own, size in zip((self.numbers, self.tables), scratch, sizes, strict=False)
        )
        return Ledger(grid, sample, channel, minimum(grid.channels - channel, self.width), self.sums, numbers, table)

    def _measure(self, ledger: Ledger, patches: Iterator[tuple[Value, Patch]], scratch: Sequence[Pointer]) -> None:
        step, measures = Var(maximum(self.first, OPEN + 1)), ~(self.given.mean.present & self.given.spread.present)
        with repeat_while(lambda: (step < minimum(self.stop, CLOSE)) & ledger.is_stale()):
            for sums in cases(step & 1 == 1):
                if sums:
                    for part, patch in patches:
                        sum_patch(patch, self.inputs, ledger.table, ledger.partials(part), scratch)
                else:
                    ledger.merge()
                    ledger.reframe(self.eps, measures & (step == OPEN + 2), measures & (step < CLOSE - 1))
            step += 1

    def run(
        self,
        units: Iterator[Value],
        scratch: Sequence[Pointer],
        close: Callable[[Ledger], None],
        map_patch: Callable[[Patch, Block, Sequence[Pointer]], None],
    ) -> None:
        """`close` makes each channel's coefficients from a ledger whose sums are complete."""
        grid = self.grid

        def runs(step: int) -> Value:
            return as_value((self.first <= step) & (step < self.stop))

        def patches(ledger: Ledger, first: Value) -> Iterator[tuple[Value, Patch]]:
            for part in loop(first, first + self.parts):
                yield part, Patch.of(grid, ledger.sample, ledger.channel, ledger.width, part)

        for unit in units:
            sample, first_part, block = unravel(unit, grid.parts // self.parts, ceil_div(grid.channels, self.width))
            ledger = self._ledger(sample, block * self.width, scratch)
            with when(runs(OPEN)):
                ledger.open(self.given, self.eps, self.needs_sums != 0)
            self._measure(ledger, patches(ledger, first_part), scratch[2:])
            with when(runs(CLOSE)):
                close(ledger)
            with when(runs(MAP)):
                for _, patch in patches(ledger, first_part):
                    map_patch(patch, ledger.table, scratch[2:])
