"""y = h * weight + bias, with h = (z - mean) * rstd."""

from typing import NamedTuple

from fastnorm._ops.common.lines import Cells, Places, Row, sweep_range
from fastnorm._ops.common.rows import Rows, pieces
from fastnorm._ops.common.sites import Grid, Planes, Site, Sites
from fastnorm._ops.common.split_row import SplitRow, before_reductions
from fastnorm._ops.norm.statistics import Formula, Source, Standardiser, measure
from fastnorm._simd.control import first_true, when
from fastnorm._simd.memory import Pointer, finish_streaming
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, Value, as_value, fma


class Channels(NamedTuple):
    """A row of a group norm is `each` channels of `size` elements, with one weight for a channel."""

    groups: Int
    each: Int
    size: Int


class Forward(NamedTuple):
    grid: Grid
    formula: Formula
    x: Rows | Planes
    gx: Rows | Planes | None
    weight: Pointer  # like the bias, in the working type, and null if absent
    bias: Pointer
    y: Pointer  # null if only the statistics are wanted
    mean: Pointer  # like rstd, null if unwanted
    rstd: Pointer
    streaming: Int
    total: Pointer | None = None  # if given, x + gx goes here, and its rounded value is normalised
    channels: Channels | None = None

    def scratch(self) -> list[Buffer]:
        return self.grid.scratch(self.x, self.gx)


def _summed(job: Forward, site: Site, total: Cells) -> Source:
    x, gx = filter(None, site.inputs)
    for places in before_reductions(site.line).sweep(total):
        for place in places:
            total.write(place, x.read(place) + gx.read(place).to(site.line.kind))
    return Source(site.line, total, None, job.formula)


def _write(job: Forward, site: Site, source: Source, y: Cells, standardiser: Standardiser) -> None:
    def write_places(places: Places, weight: Value, bias: Value) -> None:
        for place in places:
            for cells in filter(None, site.inputs):
                cells.prefetch(place, job.grid.ahead)
            y.write(place, fma(standardiser.read(source, place), weight, bias))

    if job.channels is None:
        for places in site.line.sweep(y, job.streaming):
            write_places(places, job.weight.get(places[0].parameter, 1.0), job.bias.get(places[0].parameter, -0.0))
        return
    groups, each, size = job.channels
    assert isinstance(site.line, Row | SplitRow)
    first, count = site.line.written
    for channel, start, length in pieces(first, first + count, size, size):
        index = site.outer % groups * each + channel
        weight, bias = job.weight.get(index, 1.0), job.bias.get(index, -0.0)
        for places in sweep_range(y, channel * size + start, length, site.line.kind, job.streaming):
            write_places(places, weight, bias)


def normalise(job: Forward, start: Value, stop: Value, *scratch: Pointer) -> None:
    has_weight, has_bias, is_cached = job.weight.present, job.bias.present, as_value(job.streaming) == 0
    for site in Sites(job.grid, (job.x, job.gx), scratch)(start, stop):
        (x, gx), y = site.inputs, site.output(job.y)
        assert x is not None
        source = _summed(job, site, site.output(job.total)) if job.total else Source(site.line, x, gx, job.formula)
        # The first pass leaves the memory idle, so it asks for y's lines; the second asks for the next x.
        standardiser, mean, rstd = measure(source, y.or_else(is_cached & (job.grid.ahead != 0), x))
        for array, statistic in (job.mean, mean), (job.rstd, rstd):
            with when(array.present):
                site.statistics(array)[site.line.statistic] = statistic
        with when(job.y.present):
            usual = standardiser.is_plain & is_cached
            forms = [has_weight & has_bias, has_weight & ~has_bias, ~has_weight & ~has_bias]
            for is_usual in first_true([usual & form for form in forms] if job.channels is None else [usual]):
                _write(job, site, source, y, standardiser.plain() if is_usual else standardiser)
    finish_streaming(job.streaming)
