"""y = exp(x - max(x)) / sum(exp(x - max(x))). A unit is a row, or one vector of columns."""

from typing import NamedTuple

from fastnorm._kernels.lines import MOST_TOGETHER, Place, Planes, Site, Strip
from fastnorm._kernels.rows import Rows
from fastnorm._simd.control import blocks, loop
from fastnorm._simd.element import LARGEST
from fastnorm._simd.math import exp_nonpositive
from fastnorm._simd.memory import Data, Scratch
from fastnorm._simd.pipeline import Shelf
from fastnorm._simd.value import Int, Value, maximum, select


class Softmax(NamedTuple):
    x: Rows | Planes
    count: Int
    width: Int  # of a plane; None for rows
    together: Int
    y: Data


def finite_peak(peak: Value) -> Value:
    """What to subtract from a line with this maximum: -inf less -inf would be NaN."""
    return maximum(peak, -LARGEST[peak.kind])


def share(total: Value) -> Value:
    """1 / total, but 0 for a line that was all -inf."""
    return select(total == 0, total, 1 / total)


def softmax(job: Softmax, start: Int, stop: Int, scratch: Scratch) -> None:
    element = job.y.element
    keeps_terms = element is element.wide  # a 16-bit y would round them twice, so they are computed again
    buffer = job.x.buffer(scratch, job.count) if isinstance(job.x, Rows) else job.y
    peaks, factors = Shelf[tuple[Site, Strip, Value]](MOST_TOGETHER), Shelf[Value](MOST_TOGETHER)

    def add_terms(site: Site, x: Strip, peak: Value) -> Value:
        def terms(place: Place, sums: list[Value]) -> list[Value]:
            term = exp_nonpositive(x.read(place) - peak)
            if keeps_terms:
                site.output(job.y).write(place, term)
            return [sums[0] + term]

        return site.line.sums(1, terms)[0]

    for first, together in blocks(start, stop, job.together):
        for index in loop(together):
            site = Site.find(first + index, job.count, job.width, element.kind)
            x = site.input(job.x, buffer)
            peaks[index] = site, x, finite_peak(site.line.largest(x))
        for index in loop(together):
            factors[index] = share(add_terms(*peaks[index])).to(element.kind)
        for index in loop(together):
            (site, x, peak), factor = peaks[index], factors[index]
            y = site.output(job.y)
            for place in site.line.places(y.data):
                y.write(place, (y.read(place) if keeps_terms else exp_nonpositive(x.read(place) - peak)) * factor)
