"""loss = -log(softmax(logits)[target]), and its gradient dy * (softmax(logits) - one_hot(target)).

The exponentials are summed without the target's. That sum keeps its digits when the target's probability is near 1,
and so do the loss and the target's gradient, which come from it without a subtraction.
"""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._ops.common.lines import Cells, Line, Place, Places, Row
from fastnorm._ops.common.rows import Rows
from fastnorm._ops.common.sites import Grid, Planes, Site, Sites
from fastnorm._ops.common.split_row import SplitRow
from fastnorm._ops.softmax import forward as softmax
from fastnorm._simd.control import cases, when
from fastnorm._simd.math import exp_nonpositive, log1p
from fastnorm._simd.memory import Pointer, finish_streaming, output_spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import any_lane, iota
from fastnorm._simd.value import F64, I32, I64, Bool, Int, Value, Var, as_value, clamp, constant, lanes_of, select

REDUCTIONS = 1 + softmax.REDUCTIONS  # of a line: the target's logit comes first


class CrossEntropy(NamedTuple):
    grid: Grid
    logits: Rows | Planes
    targets: Pointer  # contiguous; one that is no class counts as ignored
    ignored: Int
    out: Pointer  # the losses, or the gradient
    dy: Pointer | None = None  # float64, for each row
    streaming: Int = 0

    def scratch(self) -> list[Buffer]:
        return self.grid.scratch(self.logits)


class _Target(NamedTuple):
    """The class of a row, or of each row of a band."""

    line: Line
    position: Value  # 0 if ignored
    counts: Value

    @classmethod
    def of(cls, job: CrossEntropy, site: Site) -> "_Target":
        given = site.statistics(job.targets)[site.line.statistic]
        counts = (given >= 0) & (given < site.line.length) & (given != job.ignored)
        return cls(site.line, select(counts, given, 0), counts)

    def is_at(self, place: Place) -> Value:
        word, span = I64 if self.line.kind == F64 else I32, place.span
        return iota(span.lanes, word) == clamp(place.pick(self.position) - span.at, -1, span.lanes).to(word)

    def logit(self, x: Cells) -> Value:
        places = (self.position.lane(i) if self.position.lanes else self.position for i in range(len(x.members)))
        return self.line.first(Cells([row + at for row, at in zip(x.members, places, strict=True)]))


class _Sums(NamedTuple):
    peak: Value
    logit: Value  # the target's
    others: Value  # the sum of exp(x - peak) over the other classes

    @classmethod
    def of(cls, target: _Target, x: Cells, terms: Cells | None, ahead: Int) -> "_Sums":
        logit = target.logit(x)  # before the terms can overwrite it
        peak, others = softmax.exponentiate(target.line, x, terms, ahead, skips=target.is_at)
        return cls(peak, logit, others)

    @property
    def own(self) -> Value:
        """The target's term, which is exactly 1 at the peak."""
        return exp_nonpositive(self.logit - self.peak).to(F64)


def cross_entropy(job: CrossEntropy, start: Value, stop: Value, *scratch: Pointer) -> None:
    for site in Sites(job.grid, [job.logits], scratch)(start, stop):
        (x,), target = filter(None, site.inputs), _Target.of(job, site)
        loss = Var(constant(0, F64, target.counts.lanes))
        with when(any_lane(target.counts)):
            sums = _Sums.of(target, x, None, job.grid.ahead)
            deficit = sums.peak.to(F64) - sums.logit.to(F64)
            loss.set(select(target.counts, deficit + log1p(sums.others + (sums.own - 1)), 0))
        site.statistics(job.out)[site.line.statistic] = loss


def _wide_sweep(line: Line, out: Cells, streaming: Int) -> Iterator[Places]:
    """Four registers at a time, like a band's, which hide the exponential's latency."""
    if not isinstance(line, Row | SplitRow):
        yield from line.sweep(out)
        return
    first, count = line.written
    for span in output_spans(out.members[0] + first, count, 4 * lanes_of(line.kind), streaming):
        yield [Place(span.moved(first))]


def _differentiate(job: CrossEntropy, site: Site, target: _Target, dx: Cells, keeps_terms: bool) -> None:
    assert job.dy
    (x,), line = filter(None, site.inputs), site.line
    sums = _Sums.of(target, x, dx if keeps_terms else None, job.grid.ahead)
    scale = site.statistics(job.dy)[line.statistic] / (sums.others + sums.own)
    factor, at_target = scale.to(line.kind), (-sums.others * scale).to(line.kind)
    for places in _wide_sweep(line, dx, 0 if keeps_terms else job.streaming):
        terms = [dx.read(place) for place in places] if keeps_terms else softmax.powers_at(places, x, sums.peak)
        for place, term in zip(places, terms, strict=True):
            dx.write(place, select(target.is_at(place), place.pick(at_target), term * place.pick(factor)))


def _zero_ignored(line: Line, target: _Target, dx: Cells, streaming: Int) -> None:
    with when(any_lane(~target.counts)):
        for places in _wide_sweep(line, dx, streaming):
            for place in places:
                with when(~place.pick(target.counts)):
                    dx.write(place, constant(0, line.kind))


def cross_entropy_backward(job: CrossEntropy, start: Value, stop: Value, *scratch: Pointer) -> None:
    # The exponentials wait in the gradient, unless it would round them or is stored past the caches.
    is_cached: Bool = job.grid.rows is not None or as_value(job.streaming) == 0
    may_keep = job.out.element is job.out.element.wide and is_cached
    for site in Sites(job.grid, [job.logits], scratch)(start, stop):
        target, dx = _Target.of(job, site), site.output(job.out)
        with when(any_lane(target.counts)):
            for keeps_terms in cases(may_keep):
                _differentiate(job, site, target, dx, keeps_terms)
        _zero_ignored(site.line, target, dx, job.streaming)
    finish_streaming(job.streaming)
