"""A slab of pixels: what one box reads of the input, in the working type, channels last, with its padding as zeros."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.common.matrices import Panels, View, pack, panel_width
from fastnorm._ops.common.rows import fill
from fastnorm._ops.conv.boxes import Box, Extent, each_place
from fastnorm._ops.conv.taps import Taps, Terms
from fastnorm._ops.gemm import tile
from fastnorm._simd.control import cases, loop, when
from fastnorm._simd.element import INDEX
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, Value, Var, clamp, maximum, select


class Strides(NamedTuple):
    """Of an array (N, C, D, H, W), or of a slab."""

    samples: Int
    channels: Int
    depth: Int
    height: Int
    width: Int

    def offset(self, at: Sequence[Int], channel: Int = 0) -> Int:
        n, d, h, w = at
        return n * self.samples + channel * self.channels + d * self.depth + h * self.height + w * self.width


class Reading(NamedTuple):
    """One axis of the input."""

    size: Int
    taps: Taps
    span: Int  # from the first tap's shift to the last's

    def start(self, position: Int) -> Int:
        return position * self.taps.hop + self.taps.first_shift

    def extent(self, positions: Int) -> Int:
        return (positions - 1) * self.taps.hop + self.span + 1


class Pixels(NamedTuple):
    data: Pointer  # the input
    strides: Strides
    axes: tuple[Reading, ...]
    pitches: Strides  # of the slab
    panel_stride: Int  # in the slab, from one panel of channels to the next
    size: Int  # of the slab; 0 if the input is read where it lies
    lines: Int = 0  # if not 0, a row of the slab keeps the input's order: this many lines, each copied in one piece

    def buffer(self) -> Buffer:
        wide = self.data.element.wide
        return Buffer(wide, self.size + panel_width(wide))

    def source(self, box: Box, channel: Int) -> Pointer:
        starts = map(Reading.start, self.axes, box.first[1:])
        return self.data + self.strides.offset((box.first.samples, *starts), channel)


def _copy(pixels: Pixels, source: Pointer, width: Int, channels: Int, out: Pointer) -> None:
    pitch, lanes = pixels.pitches.width, out.element.lanes
    for is_line in cases(pixels.lines != 0):
        if is_line:
            for span in spans(width * pitch, lanes):
                source.prefetch(span.at + pixels.strides.height)
                out[Span(span.at, lanes)] = source[span]
        else:
            inside = View(source, pixels.strides.width, pixels.strides.channels)
            pack(width, channels, inside, Panels(out, pitch, pixels.panel_stride))


def filled_rows(
    pixels: Pixels, box: Box, channel: Int, channels: Int, slab: Pointer
) -> Iterator[tuple[tuple[Value, Value, Value], Pointer]]:
    """Fill the slab, in the order of memory, since each piece may overrun into the next.

    After each row come its place, and where the next lies in the input.
    """
    source, pitch = pixels.source(box, channel), pixels.pitches.width
    starts, extents = (
        list(map(method, pixels.axes, of[1:]))
        for method, of in ((Reading.start, box.first), (Reading.extent, box.size))
    )
    (low_d, high_d), (low_h, high_h), (low_w, high_w) = (
        (clamp(-start, 0, extent), clamp(axis.size - start, 0, extent))
        for axis, start, extent in zip(pixels.axes, starts, extents, strict=True)
    )
    for n in loop(box.size.samples):
        for d in loop(extents[0]):
            for h in loop(extents[1]):
                row = slab + pixels.pitches.offset((n, d, h, 0))
                high = select((d >= low_d) & (d < high_d) & (h >= low_h) & (h < high_h), high_w, low_w)
                first = source + pixels.strides.offset((n, d, h, low_w))
                for line in loop(maximum(pixels.lines, 1)):
                    out = row + line * pixels.pitches.channels
                    fill(out, low_w * pitch)
                    with when(low_w < high):
                        _copy(
                            pixels, first + line * pixels.strides.channels, high - low_w, channels, out + low_w * pitch
                        )
                    fill(out + high * pitch, (extents[2] - high) * pitch)
                ends = h + 1 == extents[1]
                yield (n, d, h), source + pixels.strides.offset((n, select(ends, d + 1, d), select(ends, 0, h + 1), 0))


@outlined
def _fill_slab(pixels: Pixels, box: Box, channel: Int, channels: Int, slab: Pointer) -> None:
    for _ in filled_rows(pixels, box, channel, channels, slab):
        pass


def pixels_of(pixels: Pixels, box: Box, channel: Int, channels: Int, slab: Pointer) -> Pointer:
    """The box's first pixel, from this channel on: in `slab`, or where it lies."""
    with when(pixels.size != 0):
        _fill_slab(pixels, box, channel, channels, slab)
    return slab.where(pixels.size != 0, pixels.source(box, channel).view(slab.element))


def row_table(rows: Int) -> Buffer:
    return Buffer(INDEX, rows + tile.ROWS)


@outlined
def list_places(size: Extent, hops: Strides, table: Pointer) -> None:
    at = Var(0)
    for place in each_place(size):
        table[at] = hops.offset(place)
        at += 1
    for spare in range(tile.ROWS):  # a lanewise product has whole tiles only
        table[at + spare] = table[at - 1]


def list_rows(size: Extent, pitches: Strides, axes: Sequence[Taps], table: Pointer) -> Int:
    """Note where each position of a box starts, and return their number."""
    hops = (pitch * taps.hop for pitch, taps in zip(pitches[2:], axes, strict=True))
    list_places(size, Strides(pitches.samples, 0, *hops), table)
    return size.volume


def each_tap(axes: Sequence[Taps], channels: Int) -> Iterator[tuple[tuple[Value, ...], Value, Value]]:
    """Each tap, its k for the first channel, and its stride in k. k runs through (phase, channel, tap of the phase)."""
    for d in loop(axes[0].number):
        for h in loop(axes[1].number):
            for w in loop(axes[2].number):
                ranks, leaders = zip(
                    *(divmod(tap, taps.period) for tap, taps in zip((d, h, w), axes, strict=True)), strict=True
                )
                terms = Terms.of(axes, leaders)
                k = channels * terms.earlier + (ranks[0] * terms.height + ranks[1]) * terms.width + ranks[2]
                yield (d, h, w), k, terms.depth * terms.plane


class Offsets(NamedTuple):
    axes: tuple[Taps, ...]
    channels: Int
    pitches: Strides
    out: Pointer


def list_offsets(job: Offsets, start: Value, stop: Value) -> None:
    """Where each k lies from a position's start. A unit is a channel."""
    for tap, k, k_stride in each_tap(job.axes, job.channels):
        shifts = (taps.shift(index) - taps.first_shift for taps, index in zip(job.axes, tap, strict=True))
        offset = job.pitches.offset((0, *shifts))
        for channel in loop(start, stop):
            job.out[k + channel * k_stride] = offset + channel * job.pitches.channels
    with when(start == 0):  # for when they serve as rows
        end = job.out + job.channels * job.axes[0].number * job.axes[1].number * job.axes[2].number
        end[Span(0, tile.ROWS)] = 0
