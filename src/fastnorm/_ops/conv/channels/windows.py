"""Measuring the inputs of each output of a box, for the bound on the error of Winograd's method."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block, View
from fastnorm._ops.conv.boxes import Box, Extent, each_place
from fastnorm._ops.conv.channels.pixels import Pixels, Reading, filled_rows
from fastnorm._ops.conv.channels.squares import Form, each_form
from fastnorm._ops.conv.error_bound import Gauge, Inputs, Tally
from fastnorm._ops.conv.minimal_filters import F4, PLAIN
from fastnorm._simd.control import blocks, loop, when
from fastnorm._simd.element import Element
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, advance, padded, spans
from fastnorm._simd.shuffle import fold_each, from_lanes, part, shuffle, to_bits
from fastnorm._simd.value import I64, Int, Value, Var, constant, maximum, minimum, pairwise, round_up, select, sqrt

_TOGETHER = 4  # pixels whose lanes are folded at once


def row_lanes(element: Element) -> int:
    """A vector along the width holds whole squares."""
    return max(element.lanes, F4.size)


class Grid(NamedTuple):
    """A table's numbers for the places of a box. Each of its rows has a vector to spare."""

    size: Extent
    element: Element

    @property
    def row(self) -> Int:
        return round_up(self.size.width, row_lanes(self.element)) + row_lanes(self.element)

    @property
    def length(self) -> Int:
        return padded(self.size.samples * self.size.depth * self.size.height * self.row, self.element)

    def offset(self, n: Int, d: Int, h: Int) -> Int:
        return ((n * self.size.depth + d) * self.size.height + h) * self.row


def pixel_grid(x: Pixels, room: Extent) -> Grid:
    """The width's halo lies in the spare vector."""
    depth, height, _ = map(Reading.extent, x.axes, room[1:])
    return Grid(room._replace(depth=depth, height=height), x.data.element.wide)


@outlined
def _tally_row(row: Block, width: Int, channels: Int, out: Block, coming: View) -> None:
    """Meanwhile the `coming` row arrives, for which the copy would otherwise wait as long as this takes."""
    element, together = row.data.element, 2 * row.data.element.lanes
    # Each pixel asks for its own channels. If channels come first, it asks for some pixels of one channel instead.
    is_last = coming.step == 1
    apart = select(is_last, coming.row_stride, coming.step)
    for w in loop(0, width, _TOGETHER):
        first = minimum(w, width - _TOGETHER)
        address, turned = Var(row.at(first).data.address), select(is_last, 0, w % together)
        wanted = coming.at(w - turned, turned).data
        pixels = [advance(address, element, row.row_stride) for _ in range(_TOGETHER)]
        sums = [Tally(element.kind, element.lanes) for _ in pixels]
        for span in spans(channels, together):
            for turn, (pixel, tally) in enumerate(zip(pixels, sums, strict=True)):
                wanted.prefetch(turn * apart + span.at * coming.step)
                tally.add_input(pixel[span])
        out.data[Span(first, _TOGETHER)] = fold_each([tally.total for tally in sums])
        out.at(1).data[Span(first, _TOGETHER)] = fold_each([tally.squares for tally in sums])


@outlined
def fill_and_tally(x: Pixels, box: Box, channel: Int, channels: Int, slab: Pointer, tallies: Pointer) -> None:
    """Fill the slab, and a `Grid` for each field of its pixels' tallies."""
    grid, spare = pixel_grid(x, box.size), 2 * row_lanes(slab.element)
    for place, coming in filled_rows(x, box, channel, channels, slab):
        row = Block(slab + x.pitches.offset((*place, 0)), x.pitches.width)
        out = Block(tallies + grid.offset(*place), grid.length)
        for field in range(2):
            out.at(field).data[Span(grid.row - spare, spare)] = 0.0  # stale bits could be slow subnormals
        _tally_row(
            row, x.axes[2].extent(box.size.width), channels, out, View(coming, x.strides.width, x.strides.channels)
        )


def _row_of_pixels(x: Pixels, grid: Grid, place: Sequence[Int], tallies: Block, is_plain: bool) -> Tally:
    """Two vectors of pixels, each summed over the taps of the axes that are not transformed."""
    (n, d, h, w), (depth, height, _) = place, (axis.taps for axis in x.axes)
    tally = Tally(grid.element.kind, 2 * row_lanes(grid.element))
    for i in loop(depth.number):
        for j in loop(height.number) if is_plain else [0]:
            tally.add_stored(tallies, grid.offset(n, d * depth.hop + i * depth.dilation, h + j * height.dilation) + w)
    return tally


def _measure_squares(form: Form, rows: Sequence[Tally]) -> list[Inputs]:
    """For each row of outputs of a vector's squares."""
    (high, wide), lanes, kind = form, rows[0].total.lanes // 2, rows[0].total.kind
    totals, squares = [row.total.get() for row in rows], [row.most_squares for row in rows]

    def taps(pixels: Value) -> list[Value]:
        return [part(pixels, tap, lanes) for tap in range(wide.taps_used)]

    peak = pairwise(taps(pairwise(squares, maximum)), maximum)
    for bit in range(wide.size.bit_length() - 1):
        peak = maximum(peak, shuffle(peak, peak, (lane ^ (1 << bit) for lane in range(lanes))))
    reach = sqrt(peak) * from_lanes([constant(wide.gains[lane % wide.size], kind) for lane in range(lanes)])
    total, square = (
        [pairwise(taps(pairwise(field[i : i + high.taps_used]))) for i in range(high.size)]
        for field in (totals, squares)
    )
    return [Inputs(total[i], sqrt(square[i]), reach * gain) for i, gain in enumerate(high.gains)]


@outlined
def measure_windows(form: Int, x: Pixels, room: Extent, tallies: Pointer, out: Pointer) -> None:
    """`out` gets a `Grid` for each field of `Inputs`."""
    pixels, outputs, lanes = pixel_grid(x, room), Grid(room, out.element), row_lanes(out.element)
    table, windows = Block(tallies, pixels.length), Block(out, outputs.length)
    for high, wide in each_form(form):
        for n, d, strip, _ in each_place(room._replace(height=room.height // high.size, width=1)):
            h = strip * high.size
            for w in loop(0, room.width, lanes):
                places = [(n, d, h * x.axes[1].taps.hop + i, w) for i in range(high.points)]
                rows = [_row_of_pixels(x, pixels, place, table, high is PLAIN) for place in places]
                for i, window in enumerate(_measure_squares((high, wide), rows)):
                    for field, value in enumerate(window):
                        windows.at(field, outputs.offset(n, d, h + i)).data[Span(w, lanes)] = value


def places_without_margin(windows: Block, width: Int, gauge: Gauge) -> Iterator[Value]:
    """Of one row of outputs."""
    lanes = row_lanes(windows.data.element)
    for first, count in blocks(0, width, lanes):
        lacking = to_bits(~(Inputs.load(windows, Span(first, lanes)).margin(gauge) >= 0)).to(I64)
        with when(lacking != 0):
            for lane in loop(count):
                with when((lacking >> lane) & 1 != 0):
                    yield first + lane
