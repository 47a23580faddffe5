"""y = h * weight + bias, with h = (z - mean) * rstd."""

from typing import NamedTuple

from fastnorm._ops.common.lines import Place, Row, Step, Strip
from fastnorm._ops.common.rows import Rows
from fastnorm._ops.common.sites import Grid, Planes, Site, Sites
from fastnorm._ops.norm.statistics import Formula, Source, Standardiser, measure
from fastnorm._simd.control import first_true, loop, when
from fastnorm._simd.memory import Data, Scratch, finish_streaming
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
    weight: Data  # like the bias, in the working type, and null if absent
    bias: Data
    y: Data  # null if only the statistics are wanted
    mean: Data  # like rstd, null if unwanted
    rstd: Data
    streaming: Int
    total: Data = None  # if given, x + gx goes here, and its rounded value is normalised
    channels: Channels | None = None


def _summed(job: Forward, site: Site) -> Source:
    x, gx = filter(None, site.inputs)
    total = site.output(job.total)
    for step in site.line.steps(total):
        for place in step:
            total.write(place, x.read(place) + gx.read(place).to(site.line.kind))
    return Source(site.line, total, None, job.formula)


def _write(job: Forward, site: Site, source: Source, y: Strip, standardiser: Standardiser) -> None:
    def write_step(step: Step, weight: Value, bias: Value) -> None:
        for place in step:
            for strip in filter(None, site.inputs):
                strip.prefetch(place, job.grid.ahead)
            y.write(place, fma(standardiser.read(source, place), weight, bias))

    if job.channels is None:
        for step in site.line.steps(y, job.streaming):
            write_step(step, job.weight.get(step[0].parameter, 1.0), job.bias.get(step[0].parameter, -0.0))
        return
    groups, each, size = job.channels
    for channel in loop(each):
        index = site.outer % groups * each + channel
        weight, bias = job.weight.get(index, 1.0), job.bias.get(index, -0.0)
        for (place,) in Row(size, site.line.kind).steps(Strip([y.members[0] + channel * size]), job.streaming):
            write_step([Place(place.span.moved(channel * size))], weight, bias)


def normalise(job: Forward, start: Int, stop: Int, scratch: Scratch) -> None:
    has_weight, has_bias, is_cached = job.weight.present, job.bias.present, as_value(job.streaming) == 0
    for site in Sites(job.grid, (job.x, job.gx), scratch)(start, stop):
        (x, gx), y = site.inputs, site.output(job.y)
        assert x is not None
        source = Source(site.line, x, gx, job.formula) if job.total is None else _summed(job, site)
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
