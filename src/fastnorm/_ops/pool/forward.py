"""Reducing windows. A tile of vectors shares the loops over the taps, and hides the latency of each other's."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.pool.reductions import Reduction
from fastnorm._ops.pool.windows import Axis, Cut, Strip, Volume, channel_tiles, look_ahead, store_rows
from fastnorm._simd.control import Merged, cases, loop, switch, when
from fastnorm._simd.element import Element
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.shuffle import from_lanes, iota, quad_lanes, shuffle
from fastnorm._simd.value import I32, Int, Value, as_value, clamp, constant, maximum, minimum, select


class Pool(NamedTuple):
    reduction: type[Reduction]
    x: Volume
    out: Volume
    axes: tuple[Axis, Axis, Axis]
    cut: Cut


class _Row:
    """What the windows of one row of the output share: their reach in depth and height."""

    def __init__(self, job: Pool, z: Value, y: Value) -> None:
        depth, height, _ = job.axes
        self.job, self.kind = job, job.x.data.element.kind
        self.starts, self.reaches = (depth.start(z), height.start(y)), (depth.covered(z), height.covered(y))
        self.divisor = (depth.divisor(z) * height.divisor(y)).to(self.kind)

    def _tap(self, z: Value, y: Value) -> Value:
        _, height, width = self.job.axes
        return (((z - self.starts[0]) * height.taps + y - self.starts[1]) * width.taps).to(I32)

    def begin(self, count: int, first_tap: Value) -> list[Reduction]:
        """A tile of reductions, given the first tap along the width that is no padding."""
        first_tap = self._tap(self.reaches[0][0], self.reaches[1][0]) + first_tap.to(I32)
        return [self.job.reduction(self.kind, first_tap) for _ in range(count)]

    def inputs(self) -> Iterator[tuple[Value, Value]]:
        """The offset of each row of the input, and the number of its first tap."""
        for z in loop(*self.reaches[0]):
            for y in loop(*self.reaches[1]):
                yield self.job.x.offset(z, y), self._tap(z, y)

    @property
    def bounds(self) -> tuple[Value, Value]:
        """The offsets of the first and the last of those."""
        (front, back), (top, bottom) = self.reaches
        return self.job.x.offset(front, top), self.job.x.offset(back - 1, bottom - 1)


def pool_channels(job: Pool, start: Value, stop: Value) -> None:
    """Vectors run along the channels."""
    width = job.axes[2]
    for strip in job.cut.strips(start, stop):
        sample, channel, channels = job.cut.chunk_of(strip.group)
        x, out = (volume.data + (volume.items.offset(sample) + channel) for volume in (job.x, job.out))
        for y in loop(*strip.rows):
            row = _Row(job, strip.z, y)
            for window in loop(*strip.columns):
                (first, end), origin = width.covered(window), width.start(window)
                divisor = row.divisor * width.divisor(window).to(row.kind)
                for tile in channel_tiles(channels, x.element.lanes):
                    reductions = row.begin(len(tile), first - origin)
                    for offset, tap in row.inputs():
                        for column in loop(first, end):
                            source = x + (offset + column * job.x.strides[2])
                            for reduction, span in zip(reductions, tile, strict=True):
                                reduction.add(source[span], tap + (column - origin).to(I32))
                    for reduction, span in zip(reductions, tile, strict=True):
                        (out + job.out.offset(strip.z, y, window))[span] = reduction.result(divisor)


def _tile_rows(job: Pool, strip: Strip, planes: Sequence[Value]) -> Iterator[tuple[_Row, list[Pointer], list[Pointer]]]:
    """Each row, with the planes of the input and that row in the planes of the output."""
    targets = job.out.planes(strip.group, job.cut.channels)
    for y in loop(*strip.rows):
        outs = [job.out.data + (target + job.out.offset(strip.z, y)) for target in targets]
        yield _Row(job, strip.z, y), [job.x.data + plane for plane in planes], outs


def pool_wide_windows(job: Pool, start: Value, stop: Value) -> None:
    """Vectors run along one window's own taps, and are folded at the end."""
    width, lanes = job.axes[2], job.x.data.element.lanes
    for strip in job.cut.strips(start, stop):
        for row, planes, outs in _tile_rows(job, strip, job.x.planes(strip.group, job.cut.channels)):
            for window in loop(*strip.columns):
                (first, end), origin = width.covered(window), width.start(window)
                reductions = row.begin(len(planes), first - origin)
                for offset, tap in row.inputs():
                    for span in spans(end - first, lanes, start=first):
                        taps = iota(lanes) + (tap + (span.at - origin).to(I32))
                        for reduction, plane in zip(reductions, planes, strict=True):
                            reduction.add(span.keep((plane + offset)[span], reduction.neutral), taps)
                for reduction, out in zip(reductions, outs, strict=True):
                    out[window] = reduction.folded(row.divisor * width.divisor(window).to(row.kind))


_GATHERED = 0  # in place of a hop of 1 or 2: any hop, and no byte is read beyond a row


def _even_lanes(element: Element) -> list[int]:
    """Of two vectors, in the order that takes one shuffle within each 128 bits."""
    lanes, quad = element.lanes, quad_lanes(element.kind)
    return [at + half + lane for at in range(0, lanes, quad) for half in (0, lanes) for lane in range(0, quad, 2)]


def _tap_vectors(rows: Sequence[Pointer], width: Axis, origin: Value, hop: int) -> Iterator[tuple[Value, list[Value]]]:
    """Each tap along the width, with its vector from each row. Lanes in the padding hold anything."""
    lanes, element = rows[0].element.lanes, rows[0].element
    for tap in loop(0, width.taps, max(hop, 1)):
        if hop == _GATHERED:
            columns = [clamp(origin + tap + lane * width.hop, 0, width.length - 1) for lane in range(lanes)]
            yield tap, [element.decode(from_lanes([row.stored(column) for column in columns])) for row in rows]
        elif hop == 1:
            yield tap, [row[Span(origin + tap, lanes)] for row in rows]
        else:
            pairs = [[row[Span(origin + tap + half, lanes)] for half in (0, lanes)] for row in rows]
            yield tap, [shuffle(low, high, _even_lanes(element)) for low, high in pairs]
            with when(tap + 1 < width.taps):
                yield tap + 1, [shuffle(low, high, [lane + 1 for lane in _even_lanes(element)]) for low, high in pairs]


def _pool_vector(
    row: _Row, planes: Sequence[Pointer], window: Int, hop: int, is_inside: bool, ahead: Value
) -> list[Value]:
    """A vector of consecutive windows from each plane. If none of them meets the padding, it `is_inside`."""
    width, lanes = row.job.axes[2], planes[0].element.lanes
    order = [lane // 2 for lane in _even_lanes(planes[0].element)] if hop == 2 else list(range(lanes))
    shifts, origin = constant(order, I32) * as_value(hop or width.hop).to(I32), width.start(window)
    first, end = width.lane_taps(window, shifts)
    reductions = row.begin(len(planes), as_value(0) if is_inside else first)
    for offset, row_tap in row.inputs():
        for plane in planes:
            plane.prefetch(offset + origin + ahead)
        for tap, values in _tap_vectors([plane + offset for plane in planes], width, origin, hop):
            is_real = (first <= tap.to(I32)) & (end > tap.to(I32))
            for reduction, value in zip(reductions, values, strict=True):
                reduction.add(value if is_inside else select(is_real, value, reduction.neutral), row_tap + tap.to(I32))
    divisor = row.divisor * (as_value(width.taps) if is_inside else width.lane_divisors(window, shifts)).to(row.kind)
    results = [reduction.result(divisor) for reduction in reductions]
    return [shuffle(result, result, map(order.index, range(lanes))) for result in results]


def pool_rows(job: Pool, start: Value, stop: Value) -> None:
    """Vectors run along the width. Loads are whole even in a short row, wherever they stay within the array."""
    width, lanes = job.axes[2], job.x.data.element.lanes
    for strip in job.cut.strips(start, stop):
        offsets = job.x.planes(strip.group, job.cut.channels)
        lowest, highest = (functools.reduce(pick, offsets) for pick in (minimum, maximum))
        ahead = look_ahead(job.x, offsets)
        for row, planes, outs in _tile_rows(job, strip, offsets):
            top, bottom = row.bounds
            least, most = -(lowest + top), job.x.extent - (highest + bottom + width.taps + width.hop * lanes)
            for span in strip.vectors(lanes):
                origin, results = width.start(span.at), Merged()
                is_inside = (origin >= 0) & (width.start(span.at + span.length - 1) + width.taps <= width.length)
                is_loaded = (width.hop <= 2) & (origin >= least) & (origin <= most)
                for hop in switch(select(is_loaded, width.hop, _GATHERED), (_GATHERED, 1, 2)):
                    for inside in cases(hop != _GATHERED and is_inside):
                        results.set(*_pool_vector(row, planes, span.at, hop, inside, ahead))
                store_rows(outs, span, results.get())
