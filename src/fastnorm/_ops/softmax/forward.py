"""y = exp(x - max(x)) / sum(exp(x - max(x)))."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fastnorm._ops.common.lines import Cells, Line, Place, Places
from fastnorm._ops.common.rows import Rows
from fastnorm._ops.common.sites import Grid, Planes, Sites
from fastnorm._simd.element import LARGEST
from fastnorm._simd.math import exp_nonpositive
from fastnorm._simd.memory import Pointer
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import join, split
from fastnorm._simd.value import Float, Int, Value, maximum, select

REDUCTIONS = 2  # of a line: its peak and its total


class Softmax(NamedTuple):
    grid: Grid
    x: Rows | Planes
    y: Pointer
    blind: Float  # the result for a line that is all -inf

    def scratch(self) -> list[Buffer]:
        return self.grid.scratch(self.x)


def finite_peak(peak: Value) -> Value:
    """What to subtract from a line with this maximum: -inf less -inf would be NaN."""
    return maximum(peak, -LARGEST[peak.kind])


def reciprocal(total: Value) -> Value:
    """1 / total, but 0 for a line that was all -inf."""
    return select(total == 0, total, 1 / total)


def powers_at(places: Places, x: Cells, peak: Value) -> list[Value]:
    """exp(x - peak), as one wide vector whose registers take turns at each operation of that long chain."""
    differences = [x.read(place) - place.pick(peak) for place in places]
    return split(exp_nonpositive(join(differences)), differences[0].lanes)


def exponentiate(
    line: Line,
    x: Cells,
    out: Cells | None,
    ahead: Int | None = None,
    skips: Callable[[Place], Value] | None = None,
) -> tuple[Value, Value]:
    """The peak, and the float64 sum of exp(x - peak), whose terms go to `out`. The sum omits the lanes it `skips`."""
    peak = finite_peak(line.largest(x))

    def terms(places: Places, sums: Sequence[Sequence[Value]]) -> list[list[Value]]:
        powers = powers_at(places, x, peak)
        for place, power in zip(places, powers, strict=True):
            if ahead is not None:
                for cells in filter(None, (x, out)):
                    cells.prefetch(place, ahead)
            if out:
                out.write(place, power)
        if skips:
            powers = [select(skips(place), 0, power) for place, power in zip(places, powers, strict=True)]
        return [[total + power] for (total,), power in zip(sums, powers, strict=True)]

    return peak, line.sums(1, terms, registers=4)[0]


def softmax(job: Softmax, start: Value, stop: Value, *scratch: Pointer) -> None:
    keeps_terms = job.y.element is job.y.element.wide  # a 16-bit y would round them twice, so they are computed again
    for site in Sites(job.grid, [job.x], scratch)(start, stop):
        (x,), y = filter(None, site.inputs), site.output(job.y)
        peak, total = exponentiate(site.line, x, y if keeps_terms else None, job.grid.ahead)
        factor = select(total == 0, job.blind, 1 / total).to(peak.kind)
        for places in site.line.sweep(y):
            for place in places:
                term = y.read(place) if keeps_terms else exp_nonpositive(x.read(place) - place.pick(peak))
                y.write(place, term * place.pick(factor))
