"""The gradients of a norm, in one trip to memory.

    h = (z - mean) * rstd        g = dy * weight        t = rstd * (g - h * mean(g * h))
    dz = t - mean(t), or t for RMS        dweight = sum(dy * h)        dbias = sum(dy)

A unit is a part of the grid's units, which leaves its own sums of dweight and dbias. If rows are split, it is also
cut along them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._ops.common.lines import Band, Cells, Places
from fastnorm._ops.common.rows import Rows, fill
from fastnorm._ops.common.sites import Grid, Planes, Site, Sites
from fastnorm._ops.common.split_row import elements_of, skip_to_last_reduction
from fastnorm._ops.norm.statistics import Formula, Source, Standardiser, given, measure
from fastnorm._runtime import tuning
from fastnorm._simd.control import Merged, blocks, cases, first_true, loop, when
from fastnorm._simd.memory import Pointer, Span, finish_streaming, padded, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import fold
from fastnorm._simd.value import F64, Int, Value, as_value, constant, fma, lanes_of, minimum, pairwise, select


class Backward(NamedTuple):
    grid: Grid
    formula: Formula
    x: Rows | Planes
    gx: Rows | Planes | None
    dy: Rows | Planes
    dsum: Rows | Planes | None  # is added to dx
    units: Int  # of the grid
    part: Int
    weight: Pointer  # every array from here on may be null
    mean: Pointer
    rstd: Pointer  # null asks for both statistics to be measured
    dx: Pointer
    dgx: Pointer | None
    dweight: Pointer  # like dbias, a padded row for each part: float64 if it is flushed, else the working type
    dbias: Pointer
    streaming: Int
    flushes: Int

    def scratch(self) -> list[Buffer]:
        sums = Buffer(self.weight.element, padded(self.grid.length, self.weight.element), self.flushes != 0)
        return [sums, sums, *self.grid.scratch(self.x, self.gx, self.dy, self.dsum)]


class _Line(NamedTuple):
    source: Source
    standardiser: Standardiser
    dy: Cells
    dx: Cells


def _add_to(sums: Pointer, places: Places, terms: Sequence[Value], factors: Sequence[Value] | None = None) -> None:
    """sums += terms * factors, at the places' parameter."""
    place = places[0]
    if place.row is not None:
        sums[place.row] += fold(place.span.keep(terms[0] * factors[0] if factors else terms[0]))
        return
    whole = Span(place.span.at, place.span.lanes)
    total = sums[whole]
    for term, factor in zip(terms, factors or (), strict=False):
        total = fma(term, factor, total)
    sums[whole] = total if factors else total + pairwise(terms)


def _project(job: Backward, line: _Line, dweight: Pointer, dbias: Pointer) -> tuple[Value, Value]:
    """The first pass adds to dweight and dbias, and finds dz / rstd = g - level - h * slope."""
    source, kind, centred = line.source, line.source.line.kind, job.formula.centred
    wanted = line.dx.or_else((job.streaming == 0) & (job.grid.ahead != 0), source.x)

    def terms(places: Places, sums: Sequence[Sequence[Value]]) -> list[list[Value]]:
        weight, updated = job.weight.get(places[0].parameter, 1.0), []
        hs, dys = (
            [line.standardiser.read(source, place) for place in places],
            [line.dy.read(p).to(kind) for p in places],
        )
        with when(job.dweight.present):
            _add_to(dweight, places, dys, hs)
        with when(job.dbias.present):
            _add_to(dbias, places, dys)
        for place, h, dy, (slope, *rest) in zip(places, hs, dys, sums, strict=True):
            wanted.prefetch(place)
            g = dy * weight
            updated.append([fma(g, h, slope), rest[0] + g, rest[1] + h] if centred else [fma(g, h, slope)])
        return updated

    skip_to_last_reduction(source.line)
    slope, *rest = (total / source.length for total in source.line.sums(3 if centred else 1, terms))
    level = rest[0] - rest[1] * slope if centred else constant(0, F64)
    return level.to(kind), slope.to(kind)


def _write(job: Backward, site: Site, line: _Line, rstd: Value, level: Value, slope: Value) -> None:
    """The second pass."""
    dgx, dsum = site.output(job.dgx) if job.dgx else None, site.inputs[-1]
    for places in site.line.sweep(line.dx, job.streaming):
        weight = job.weight.get(places[0].parameter, 1.0)
        for place in places:
            for cells in filter(None, site.inputs):
                cells.prefetch(place, job.grid.ahead)
            h = line.standardiser.read(line.source, place)
            g = line.dy.read(place).to(h.kind) * weight
            dz = fma(h, -place.pick(slope), g - place.pick(level)) * place.pick(rstd)
            if job.dgx is None or dgx is None:
                line.dx.write(place, dz + dsum.read(place).to(dz.kind) if dsum else dz)
                continue
            with when(job.dx.present):
                line.dx.write(place, dz * as_value(job.formula.alpha).to(dz.kind))
            with when(job.dgx.present):
                dgx.write_beside(line.dx, place, dz)


def _statistics(job: Backward, site: Site, source: Source) -> tuple[Standardiser, Value]:
    line = site.line
    results = Merged()
    for is_given in cases(job.rstd.present):
        if is_given:
            rstd = site.statistics(job.rstd)[line.statistic]
            mean = site.statistics(job.mean)[line.statistic] if job.formula.centred else constant(0, F64, rstd.lanes)
            standardiser = given(source, mean, rstd)
        else:
            standardiser, _, rstd = measure(source)
        if isinstance(line, Band):  # with an eps of 0, the missing members' zeros would add NaN to dweight
            keep = line.statistic.keep
            standardiser = standardiser._replace(gain=keep(standardiser.gain), offset=keep(standardiser.offset))
        results.set(*standardiser, rstd.to(line.kind))
    *fields, rstd = results.get()
    return Standardiser(*fields), rstd


def _differentiate_site(job: Backward, site: Site, dweight: Pointer, dbias: Pointer) -> None:
    x, gx, dy, _ = site.inputs
    assert x is not None and dy is not None
    source = Source(site.line, x, gx, job.formula)
    standardiser, rstd = _statistics(job, site, source)
    usual = standardiser.is_plain & (job.streaming == 0) & job.weight.present & job.dx.present & job.dweight.present
    usual &= job.dgx.present if job.dgx else True
    for is_usual in first_true([usual]):
        line = _Line(source, standardiser.plain() if is_usual else standardiser, dy, site.output(job.dx))
        level, slope = _project(job, line, dweight, dbias)
        with when(job.dx.present | (job.dgx.present if job.dgx else False)):
            _write(job, site, line, rstd, level, slope)


def _flush(totals: Pointer, sums: Pointer, count: Int, is_first: Value) -> None:
    for span in spans(count, lanes_of(F64)):
        totals[span] = sums[span].to(F64) + select(is_first, constant(0, F64), totals[span])


def differentiate(job: Backward, start: Value, stop: Value, *scratch: Pointer) -> None:
    length, wide, rounds = job.grid.length, job.weight.element, job.grid.rounds
    sites, flushes = Sites(job.grid, (job.x, job.gx, job.dy, job.dsum), scratch[2:]), job.flushes != 0
    for part, row_parts in job.grid.outers(start, stop):
        begin, at = part * job.part, part * padded(length, wide)
        column, columns = elements_of(length, *row_parts) if row_parts else (0, length)
        is_summing = rounds is None or rounds.current == rounds.last - 1
        gradients = [
            (totals.present & is_summing, totals + at, buffer.where(flushes, totals.view(wide) + at))
            for totals, buffer in zip((job.dweight, job.dbias), scratch[:2], strict=True)
        ]
        for first, count in blocks(begin, minimum(begin + job.part, job.units), tuning.Norm.UNITS_PER_FLUSH):
            for is_wanted, _, sums in gradients:
                with when(is_wanted):
                    fill(sums + column, columns)
            for unit in loop(first, first + count):
                _differentiate_site(job, sites.at(unit, row_parts), *(sums for _, _, sums in gradients))
            for is_wanted, totals, sums in gradients:
                with when(is_wanted & flushes):
                    _flush(totals + column, sums + column, columns, first == begin)
    finish_streaming(job.streaming)
