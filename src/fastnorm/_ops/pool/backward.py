"""The gradients of pooling. Each position gathers from the windows that hold it, in their order, so none is raced."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.pool.windows import Axis, Cut, Volume, channel_tiles, look_ahead, narrow, store_rows
from fastnorm._simd.control import loop, switch
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.shuffle import iota, shuffle
from fastnorm._simd.value import I32, Value, Var, as_value, ceil_div, constant, minimum, select


class Spread(NamedTuple):
    dy: Volume
    winners: Pointer | None  # the tap of each window's maximum, laid out as dy; None for an average
    dx: Volume
    axes: tuple[Axis, Axis, Axis]
    cut: Cut

    def share(self, read: Callable[[Pointer], Value], tap: Value, divisor: Value) -> Value:
        """What windows give to their tap of this number. `read` finds them in an array like dy."""
        dy = read(self.dy.data)
        return dy * (1 / divisor) if self.winners is None else select(read(self.winners) == tap, dy, 0)

    def zeros(self, count: int) -> list[Var]:
        element = self.dy.data.element
        return [Var(constant(0, element.kind, element.lanes)) for _ in range(count)]


class _Row:
    """What the positions of one row share: the windows that hold them in depth and height."""

    def __init__(self, job: Spread, z: Value, y: Value) -> None:
        self.job, self.z, self.y, self.kind = job, z, y, job.dy.data.element.kind
        self.reaches = job.axes[0].windows_over(z), job.axes[1].windows_over(y)

    def windows(self) -> Iterator[tuple[Value, Value, Value]]:
        """For each row of windows: its offset in dy, the number of its first tap in this row, and its divisor."""
        depth, height, width = self.job.axes
        for z in loop(*self.reaches[0]):
            for y in loop(*self.reaches[1]):
                tap = ((self.z - depth.start(z)) * height.taps + self.y - height.start(y)) * width.taps
                yield self.job.dy.offset(z, y), tap.to(I32), (depth.divisor(z) * height.divisor(y)).to(self.kind)


def spread_channels(job: Spread, start: Value, stop: Value) -> None:
    """Vectors run along the channels."""
    width = job.axes[2]
    for strip in job.cut.strips(start, stop):
        sample, channel, channels = job.cut.chunk_of(strip.group)
        source, target = (volume.items.offset(sample) + channel for volume in (job.dy, job.dx))
        for y in loop(*strip.rows):
            row = _Row(job, strip.z, y)
            for column in loop(*strip.columns):
                windows = width.windows_over(column)
                for tile in channel_tiles(channels, job.dy.data.element.lanes):
                    totals = job.zeros(len(tile))
                    for offset, row_tap, row_divisor in row.windows():
                        for window in loop(*windows):
                            at = source + offset + window * job.dy.strides[2]
                            tap = row_tap + (column - width.start(window)).to(I32)
                            divisor = row_divisor * width.divisor(window).to(row.kind)
                            for total, span in zip(totals, tile, strict=True):
                                total += job.share(lambda array: (array + at)[span], tap, divisor)
                    for total, span in zip(totals, tile, strict=True):
                        (job.dx.data + (target + job.dx.offset(strip.z, y, column)))[span] = total


class _Term(NamedTuple):
    """One window for each lane of a vector of positions."""

    window: Value  # the first lane's
    steps: list[int]  # from there to each lane's
    taps: Value  # along the width
    is_real: Value
    divisors: Value

    def read(self, row: Value, array: Pointer) -> Value:
        if not any(self.steps):
            return array[row + self.window].splat(len(self.steps))
        windows = array[Span(row + self.window, len(self.steps))]
        return shuffle(windows, windows, self.steps)


def _broadcast_terms(width: Axis, span: Span) -> Iterator[_Term]:
    """All lanes take the same window. This serves any hop, and reads nothing beyond a row."""
    for window in loop(*width.windows_over(as_value(span.at), span.length)):
        taps = iota(span.lanes) + (span.at - width.start(window)).to(I32)
        is_real = (taps >= 0) & (taps < as_value(width.taps).to(I32))
        yield _Term(window, [0] * span.lanes, taps, is_real, width.divisor(window))


def _loaded_terms(width: Axis, span: Span, hop: int, phase: int) -> Iterator[_Term]:
    """Each `hop` lanes take the next window. The first lane is tap `phase` of its last one."""
    steps, phases = zip(*(divmod(lane + phase, hop) for lane in range(span.lanes)), strict=True)
    last, ahead = as_value(span.at + width.padding) // hop, constant(steps, I32)
    for window in loop(last + 1 - ceil_div(width.taps, hop), last + 1):
        taps = constant(phases, I32) + ((last - window) * hop).to(I32)
        exists = (ahead >= narrow(-window)) & (ahead < narrow(width.windows - window))
        is_real = exists & (taps < as_value(width.taps).to(I32))
        yield _Term(window, list(steps), taps, is_real, width.lane_divisors(window, ahead * hop))


def _add_terms(row: _Row, planes: Sequence[Value], terms: Iterator[_Term], totals: Sequence[Var]) -> None:
    for term in terms:
        for offset, row_tap, row_divisor in row.windows():
            tap, divisor = row_tap + term.taps, row_divisor * term.divisors.to(row.kind)
            for total, plane in zip(totals, planes, strict=True):
                share = row.job.share(functools.partial(term.read, plane + offset), tap, divisor)
                total += select(term.is_real, share, 0)


_BROADCAST = 0  # the other routes are a hop of 1 or 2, plus the first lane's phase


def spread_rows(job: Spread, start: Value, stop: Value) -> None:
    """Vectors run along the width. dy is contiguous, and loads are whole wherever they stay within it."""
    width, lanes = job.axes[2], job.dy.data.element.lanes
    has_loads = (width.hop <= 2) & (width.windows > 1)
    for strip in job.cut.strips(start, stop):
        planes, targets = (volume.planes(strip.group, job.cut.channels) for volume in (job.dy, job.dx))
        ahead = look_ahead(job.dx, targets)
        for y in loop(*strip.rows):
            row = _Row(job, strip.z, y)
            (front, back), (top, bottom) = row.reaches
            least = width.taps - (planes[0] + job.dy.offset(front, top))
            most = job.dy.extent - lanes - (planes[-1] + job.dy.offset(back - 1, bottom - 1))
            outs = [job.dx.data + (target + job.dx.offset(strip.z, y)) for target in targets]
            for span in strip.vectors(lanes):
                shift, totals = minimum(width.hop - 1, 1), job.zeros(len(planes))
                padded = as_value(span.at + width.padding)
                last, phase = padded >> shift, padded & shift
                is_loaded = has_loads & (last >= least) & (last <= most)
                for route in switch(select(is_loaded, width.hop + phase, _BROADCAST), range(4)):
                    hop = min(route, 2)
                    terms = _loaded_terms(width, span, hop, route - hop) if hop else _broadcast_terms(width, span)
                    _add_terms(row, planes, terms, totals)
                for out in outs:
                    out.prefetch(span.at + ahead, write=True)
                store_rows(outs, span, totals)
