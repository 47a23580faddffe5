"""The gradients of a norm, in one trip to memory.

    h = (z - mean) * rstd        g = dy * weight        t = rstd * (g - h * mean(g * h))
    dz = t - mean(t), or t for RMS        dweight = sum(dy * h)        dbias = sum(dy)

A unit is a chunk of lines, which leaves its own float64 sums of dweight and dbias.
"""

from typing import NamedTuple

from fastnorm._kernels.lines import MOST_TOGETHER, Place, Planes, Site, Strip
from fastnorm._kernels.norm.forward import Lines
from fastnorm._kernels.norm.statistics import Source, Standardiser, given, measure
from fastnorm._kernels.rows import Rows, fill
from fastnorm._simd.control import blocks, cases, loop, when
from fastnorm._simd.memory import Data, Pointer, Scratch, Span, finish_streaming, spans
from fastnorm._simd.pipeline import Shelf
from fastnorm._simd.shuffle import fold
from fastnorm._simd.value import F64, Int, Value, constant, fma, lanes_of, minimum, select

LINES_PER_FLUSH = 32  # summed in the working type before they move to float64


class Backward(NamedTuple):
    lines: Lines
    total_lines: Int
    chunk: Int
    dy: Rows | Planes
    weight: Data  # every array from here on may be null
    mean: Data
    rstd: Data  # null asks for both statistics to be measured
    dx: Data
    dgx: Data
    dweight: Data  # like dbias, a row for each chunk
    dbias: Data
    streaming: Int
    ahead: Int


class _Line(NamedTuple):
    """All that the second pass needs: dz = ((g - level) - h * slope) * rstd."""

    source: Source
    dy: Strip
    standardiser: Standardiser
    rstd: Value


def _add_to(sums: Pointer, place: Place, a: Value, b: Value | float) -> None:
    """sums += a * b, at this place's parameter."""
    if place.row is None:
        whole = Span(place.span.at, place.span.lanes)
        sums[whole] = fma(a, b, sums[whole])
    else:
        sums[place.row] += fold(place.span.keep(a * b))


def _project(job: Backward, line: _Line, dweight: Pointer, dbias: Pointer) -> tuple[Value, Value]:
    """The first pass: the level and the slope, and this line's share of dweight and dbias."""
    source = line.source

    def terms(place: Place, sums: list[Value]) -> list[Value]:
        h = line.standardiser.read(source, place)
        dy = line.dy.read(place).to(h.kind)
        with when(job.dweight.present):
            _add_to(dweight, place, dy, h)
        with when(job.dbias.present):
            _add_to(dbias, place, dy, 1.0)
        g = dy * job.weight.get(place.parameter, 1.0)
        return [fma(g, h, sums[0]), sums[1] + g, sums[2] + h] if source.centred else [fma(g, h, sums[0])]

    slope, *rest = (total / source.line.count.to(F64) for total in source.line.sums(3 if source.centred else 1, terms))
    level = rest[0] - rest[1] * slope if rest else constant(0, F64, slope.lanes)
    return level.to(source.line.kind), slope.to(source.line.kind)


def _write(job: Backward, site: Site, line: _Line, level: Value, slope: Value) -> None:
    """The second pass."""
    dx, dgx = site.output(job.dx), job.dgx and site.output(job.dgx)
    for place in site.line.places(dx.data, job.streaming):
        line.source.prefetch(place, job.ahead)
        line.dy.prefetch(place, job.ahead)
        h = line.standardiser.read(line.source, place)
        g = line.dy.read(place).to(h.kind) * job.weight.get(place.parameter, 1.0)
        dz = fma(h, -slope, g - level if line.source.centred else g) * line.rstd
        if dgx is None:
            dx.write(place, dz)
            continue
        with when(job.dx.present):
            dx.write(place, dz * job.lines.alpha.to(dz.kind))
        with when(job.dgx.present):
            dgx.write_beside(dx, place, dz)


def _flush(totals: Pointer, sums: Pointer, count: Int, is_first: Value) -> None:
    for span in spans(count, lanes_of(F64)):
        totals[span] = sums[span].to(F64) + select(is_first, constant(0, F64), totals[span])


def differentiate(job: Backward, start: Int, stop: Int, scratch: Scratch) -> None:
    lines, wide = job.lines, job.weight.element
    dweight, dbias = scratch.take(wide, lines.count), scratch.take(wide, lines.count)
    buffers = [lines.buffer(source, scratch) for source in (lines.x, lines.gx, job.dy)]
    prepared, projected = Shelf[_Line](MOST_TOGETHER), Shelf[tuple[Value, Value]](MOST_TOGETHER)

    def prepare(index: Int, site: Site) -> None:
        source, dy = lines.source(site, buffers), site.input(job.dy, buffers[2])
        for is_given in cases(job.rstd.present):
            if is_given:
                rstd = site.line.statistic(site.statistics(job.rstd))
                mean = site.line.statistic(site.statistics(job.mean)) if lines.centred else constant(0, F64, rstd.lanes)
                standardiser = given(source, mean, rstd)
            else:
                standardiser, _, rstd = measure(source, lines.eps)
            prepared[index] = _Line(source, dy, standardiser, rstd.to(wide.kind))

    for chunk in loop(start, stop):
        begin = chunk * job.chunk
        for batch, batch_lines in blocks(begin, minimum(begin + job.chunk, job.total_lines), LINES_PER_FLUSH):
            for totals, sums in (job.dweight, dweight), (job.dbias, dbias):
                with when(totals.present):
                    fill(sums, lines.count)
            for first, together in blocks(batch, batch + batch_lines, lines.together):
                for index in loop(together):
                    prepare(index, lines.site(first + index))
                for index in loop(together):
                    projected[index] = _project(job, prepared[index], dweight, dbias)
                with when(job.dx.present if job.dgx is None else job.dx.present | job.dgx.present):
                    for index in loop(together):
                        _write(job, lines.site(first + index), prepared[index], *projected[index])
            for totals, sums in (job.dweight, dweight), (job.dbias, dbias):
                with when(totals.present):
                    _flush(totals + chunk * lines.count, sums, lines.count, batch == begin)
    finish_streaming(job.streaming)
