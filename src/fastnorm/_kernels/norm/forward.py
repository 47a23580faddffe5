"""y = h * weight + bias, with h = (z - mean) * rstd. A unit is a row, or one vector of columns."""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._kernels.lines import MOST_TOGETHER, Place, Planes, Row, Site, Strip
from fastnorm._kernels.norm.statistics import Source, Standardiser, measure
from fastnorm._kernels.rows import Rows
from fastnorm._simd.control import blocks, loop, when
from fastnorm._simd.memory import Data, Pointer, Scratch, finish_streaming
from fastnorm._simd.pipeline import Shelf
from fastnorm._simd.value import Float, Int, Value, fma


class Lines(NamedTuple):
    """What forward and backward share: the lines, and how to normalise them."""

    x: Rows | Planes
    gx: Rows | Planes | None
    count: Int  # of a line's elements
    width: Int  # of a plane; None for rows
    together: Int  # lines that are measured before any is written, so that their square roots overlap
    alpha: Float
    eps: Float
    centred: bool

    def site(self, unit: Int) -> Site:
        return Site.find(unit, self.count, self.width, self.x.data.element.kind)

    def buffer(self, source: Rows | Planes | None, scratch: Scratch) -> Pointer:
        return source.buffer(scratch, self.count) if isinstance(source, Rows) else scratch.take(self.x.data.element, 0)

    def source(self, site: Site, buffers: list[Pointer]) -> Source:
        gx = self.gx and site.input(self.gx, buffers[1])
        return Source(site.line, site.input(self.x, buffers[0]), gx, self.alpha, self.centred)


class Channels(NamedTuple):
    """A row of a group norm is `each` channels of `size` elements, with one weight for a channel."""

    groups: Int
    each: Int
    size: Int


class Forward(NamedTuple):
    lines: Lines
    weight: Data  # like the bias, in the working type, and null if absent
    bias: Data
    y: Data
    mean: Data  # like rstd, null if unwanted
    rstd: Data
    streaming: Int
    ahead: Int  # how far beyond a line to prefetch
    total: Data = None  # if given, x + gx goes here, and its rounded value is normalised
    channels: Channels | None = None


def _places(job: Forward, site: Site, y: Strip) -> Iterator[tuple[Place, Value, Value]]:
    """Each place of a line, with its weight and bias."""
    if job.channels is None:
        for place in site.line.places(y.data, job.streaming):
            yield place, job.weight.get(place.parameter, 1.0), job.bias.get(place.parameter, -0.0)
        return
    groups, each, size = job.channels
    for channel in loop(each):
        index = site.outer % groups * each + channel
        weight, bias = job.weight.get(index, 1.0), job.bias.get(index, -0.0)
        for place in Row(size, site.line.kind).places(y.data + channel * size, job.streaming):
            yield Place(place.span.moved(channel * size)), weight, bias


def _summed(job: Forward, site: Site, source: Source) -> Source:
    assert source.gx is not None
    total = site.output(job.total)
    for place in site.line.places(total.data):
        total.write(place, source.x.read(place) + source.gx.read(place).to(site.line.kind))
    return source._replace(x=total, gx=None)


def normalise(job: Forward, start: Int, stop: Int, scratch: Scratch) -> None:
    lines = job.lines
    buffers = [lines.buffer(source, scratch) for source in (lines.x, lines.gx)]
    shelf = Shelf[tuple[Source, Standardiser]](MOST_TOGETHER)
    for first, together in blocks(start, stop, lines.together):
        for index in loop(together):
            site = lines.site(first + index)
            source = lines.source(site, buffers)
            if job.total is not None:
                source = _summed(job, site, source)
            standardiser, mean, rstd = measure(source, lines.eps)
            shelf[index] = source, standardiser
            for array, statistic in (job.mean, mean), (job.rstd, rstd):
                with when(array.present):
                    site.line.record(site.statistics(array), statistic)
        with when(job.y.present):
            for index in loop(together):
                source, standardiser = shelf[index]
                site = lines.site(first + index)
                y = site.output(job.y)
                for place, weight, bias in _places(job, site, y):
                    source.prefetch(place, job.ahead)
                    y.write(place, fma(standardiser.read(source, place), weight, bias))
    finish_streaming(job.streaming)
