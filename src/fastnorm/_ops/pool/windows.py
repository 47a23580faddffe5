"""Where the windows lie, and how the kernels of pooling cut their work. There are always three spatial axes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.common.rows import Walk, pieces
from fastnorm._runtime import tuning
from fastnorm._simd.control import Merged, cases, loop
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.value import I32, Int, Value, as_value, ceil_div, clamp, maximum, minimum, select, unravel

TILE = tuning.Pool.TILE
MOST_TAPS = 1 << 30  # of a window, since a lane counts them in 32 bits
LONGEST_HOP = 1 << 24  # between lanes, for the same reason


def narrow(number: Int) -> Value:
    """In 32 bits. What lies far outside any window stays outside."""
    return clamp(number, -MOST_TAPS, MOST_TAPS + MOST_TAPS // 2).to(I32)


class Axis(NamedTuple):
    length: Int
    windows: Int
    taps: Int
    hop: Int
    padding: Int
    counted: Int  # the padding that an average's divisor includes

    def start(self, window: Int) -> Value:
        return as_value(window) * self.hop - self.padding

    def covered(self, window: Int, margin: Int = 0) -> tuple[Value, Value]:
        """The range of a window's positions that lie within `margin` of the input."""
        return maximum(self.start(window), -margin), minimum(self.start(window) + self.taps, self.length + margin)

    def divisor(self, window: Int) -> Value:
        first, end = self.covered(window, self.counted)
        return end - first

    def lane_taps(self, window: Int, shifts: Value, margin: Int = 0) -> tuple[Value, Value]:
        """`covered` as a range of taps, for the windows that start `shifts` positions after this one."""
        start = self.start(window)
        end = minimum(narrow(self.length + margin - start) - shifts, as_value(self.taps).to(I32))
        return maximum(narrow(-margin - start) - shifts, 0), end

    def lane_divisors(self, window: Int, shifts: Value) -> Value:
        first, end = self.lane_taps(window, shifts, self.counted)
        return end - first

    def windows_over(self, first: Value, count: Int = 1) -> list[Value]:
        """The range of windows that hold any of these positions."""
        reaches = maximum(first + self.padding + self.hop - self.taps, 0), first + self.padding + self.hop + count - 1
        quotients = Merged()
        for is_shift in cases(self.hop <= 2):
            quotients.set(*(reach >> self.hop - 1 if is_shift else reach // self.hop for reach in reaches))
        low, high = quotients.get()
        return [low, minimum(high, self.windows)]


class Volume(NamedTuple):
    """An array whose items are planes with contiguous rows, or else samples with contiguous channels."""

    data: Pointer
    items: Walk
    strides: tuple[Int, Int, Int]
    extent: Int  # the elements from its first to its last

    def offset(self, z: Int, y: Int, x: Int = 0) -> Value:
        return as_value(z) * self.strides[0] + y * self.strides[1] + x * self.strides[2]

    def planes(self, group: Value, count: Int) -> list[Value]:
        """The offsets of a tile's planes. Spare ones repeat the last."""
        return [self.items.offset(minimum(group * TILE + index, count - 1)) for index in range(TILE)]


class Cut(NamedTuple):
    """A unit is a block of one row: of a tile of planes, or of one chunk of a sample's channels."""

    channels: Int  # of a sample; or, channels-first, all the planes
    chunk: Int
    sides: tuple[Int, Int, Int]  # of what is written
    block: Int

    def strips(self, start: Value, stop: Value) -> Iterator["Strip"]:
        depth, height, width = self.sides
        for outer, y, count in pieces(start, stop, height, height):
            group, block, z = unravel(outer, ceil_div(width, self.block), depth)
            yield Strip(group, z, (y, y + count), (block * self.block, minimum((block + 1) * self.block, width)))

    def chunk_of(self, group: Value) -> tuple[Value, Value, Value]:
        """The sample, the first channel and the number of channels."""
        sample, chunk = divmod(group, ceil_div(self.channels, self.chunk))
        return sample, chunk * self.chunk, minimum(self.channels - chunk * self.chunk, self.chunk)


class Strip(NamedTuple):
    """Units that lie one below the other."""

    group: Value
    z: Value
    rows: tuple[Value, Value]
    columns: tuple[Value, Value]

    def vectors(self, lanes: int) -> Iterator[Span]:
        """Cover the columns. The last vector steps back to be whole, if it can."""
        first, end = self.columns
        count, last = minimum(end - first, lanes), maximum(end - lanes, first)
        for at in loop(first, end, lanes):
            yield Span(minimum(at, last), lanes, count)


def channel_tiles(count: Value, lanes: int) -> Iterator[list[Span]]:
    """Cover the channels by whole tiles, then by single vectors."""
    whole = count // (TILE * lanes) * (TILE * lanes)
    for at in loop(0, whole, TILE * lanes):
        yield [Span(at + index * lanes, lanes) for index in range(TILE)]
    for span in spans(count - whole, lanes, start=whole):
        yield [span]


def store_rows(rows: Sequence[Pointer], span: Span, values: Sequence[Value]) -> None:
    for is_whole in cases(span.length == span.lanes):
        for row, value in zip(rows, values, strict=True):
            row[span._replace(count=None) if is_whole else span] = value


def look_ahead(volume: Volume, planes: Sequence[Value]) -> Value:
    """How far ahead to fetch. Small planes end before the CPU's own prefetcher has found them."""
    size, next_tile = volume.data.element.size, TILE * (planes[1] - planes[0])
    is_small = (next_tile > 0) & (next_tile <= tuning.Pool.PREFETCHED_TILE_BYTES // size)
    return select(is_small, next_tile, tuning.Pool.BYTES_AHEAD // size)
