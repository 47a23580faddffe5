"""dx = y * (dy - sum(dy * y))."""

from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._ops.common.lines import Place, each
from fastnorm._ops.common.rows import Rows
from fastnorm._ops.common.sites import Grid, Planes, Site, Sites
from fastnorm._simd.memory import Pointer, finish_streaming
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, Value, as_value, fma

REDUCTIONS = 1  # of a line


class SoftmaxBackward(NamedTuple):
    grid: Grid
    y: Rows | Planes
    dy: Rows | Planes
    dx: Pointer
    streaming: Int

    def scratch(self) -> list[Buffer]:
        return self.grid.scratch(self.y, self.dy)


def _differentiate(job: SoftmaxBackward, site: Site) -> None:
    (y, dy), dx, kind = filter(None, site.inputs), site.output(job.dx), site.line.kind
    # The first pass asks for the lines of dx, and the second for the next inputs.
    wanted = dx.or_else((as_value(job.streaming) == 0) & (job.grid.ahead != 0), y)

    def terms(place: Place, sums: Sequence[Value]) -> list[Value]:
        wanted.prefetch(place)
        return [fma(y.read(place), dy.read(place).to(kind), sums[0])]

    expectation = site.line.sums(1, each(terms))[0].to(kind)
    for places in site.line.sweep(dx, job.streaming):
        for place in places:
            for cells in y, dy:
                cells.prefetch(place, job.grid.ahead)
            dx.write(place, y.read(place) * (dy.read(place).to(kind) - place.pick(expectation)))


def softmax_backward(job: SoftmaxBackward, start: Value, stop: Value, *scratch: Pointer) -> None:
    for site in Sites(job.grid, [job.y, job.dy], scratch)(start, stop):
        _differentiate(job, site)
    finish_streaming(job.streaming)
