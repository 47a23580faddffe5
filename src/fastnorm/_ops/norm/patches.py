"""The two passes of a group or batch norm over its data, with channels first or last: one sums, the other maps.

Both read a *table* with a column for each channel. If channels come first, a column is broadcast along a row of
positions. If they come last, vectors run along the channels of the data and of the table alike.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from fastnorm._ops.common.lines import Cells, Place, sweep_range, zeros
from fastnorm._ops.common.matrices import Block
from fastnorm._ops.common.rows import fill
from fastnorm._runtime import tuning
from fastnorm._simd.control import blocks, cases, loop, repeat_while
from fastnorm._simd.element import FLOAT64, Element
from fastnorm._simd.memory import Pointer, Span, padded, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import fold, widened
from fastnorm._simd.value import F64, Int, Value, Var, ceil_div, fma, lanes_of, maximum, minimum, pairwise, select

MOST_COEFFICIENTS = 6  # of a channel's map; the first two are the scale and the centre of its frame

Map: TypeAlias = Callable[[Sequence[Value], Sequence[Value]], Value]  # of the inputs and the coefficients


class Volume(NamedTuple):
    """An array by its strides. A row's positions, or its channels if they come last, are contiguous."""

    data: Pointer
    sample: Int
    channel: Int
    row: Int


class ChannelGrid(NamedTuple):
    """A channel of a sample has `rows` of `length` positions. For a batch norm, the whole batch is one sample."""

    channels: Int
    each: Int  # channels of a group
    rows: Int
    length: Int  # 1 if channels come last
    is_last: Int
    part_rows: Int
    part_length: Int
    summed_together: Int  # like the next, a power of two of short rows, which are taken as one to fill vectors
    mapped_together: Int

    @property
    def parts(self) -> Int:
        return ceil_div(self.rows, self.part_rows) * ceil_div(self.length, self.part_length)

    def scratch(self, width: Int, element: Element, sums: int) -> list[Buffer]:
        """For patches of up to `width` channels."""
        most_together = self.summed_together | self.mapped_together  # no less than either
        repeated = padded(width * most_together, element.wide)
        totals = padded(width * self.summed_together, FLOAT64)
        is_last = self.is_last != 0
        return [
            Buffer(element.wide, MOST_COEFFICIENTS * repeated + element.lanes, is_last),
            Buffer(FLOAT64, sums * totals, is_last),
        ]


class Patch(NamedTuple):
    """One part of `width` channels of a sample."""

    grid: ChannelGrid
    sample: Int
    channel: Int
    width: Int
    row: Int
    rows: Int
    position: Int
    length: Int

    @classmethod
    def of(cls, grid: ChannelGrid, sample: Int, channel: Int, width: Int, part: Value) -> "Patch":
        down, along = divmod(part, ceil_div(grid.length, grid.part_length))
        row, position = down * grid.part_rows, along * grid.part_length
        rows, length = minimum(grid.rows - row, grid.part_rows), minimum(grid.length - position, grid.part_length)
        return cls(grid, sample, channel, width, row, rows, position, length)

    def find(self, volume: Volume, row: Int, channel: Int = 0) -> Pointer:
        start = self.sample * volume.sample + (self.channel + channel) * volume.channel + self.position
        return volume.data + (start + (self.row + row) * volume.row)

    def ahead(self, volume: Volume, row: Value) -> Value:
        """With channels first, how far on to prefetch: to the next channel if that comes soon, else to the next row."""
        next_row = select(row + 1 < self.rows, volume.row, volume.channel - row * volume.row)
        distance = select(self.rows * self.length <= tuning.ChannelNorm.UNIT_ELEMENTS, volume.channel, next_row)
        return select(self.length <= tuning.ChannelNorm.PREFETCHED_LENGTH, distance, 0)


def in_frame(x: Value, coefficients: Sequence[Value]) -> Value:
    """u = x * scale - centre."""
    return fma(x, coefficients[0], -coefficients[1])


def _accumulate(chains: Sequence[Var], rows: Sequence[Pointer], span: Span, frame: Sequence[Value]) -> None:
    u = span.keep(in_frame(rows[0][span], frame))
    for factor, plain, product in zip([u, *(dy[span] for dy in rows[1:])], chains[::2], chains[1::2], strict=True):
        plain += factor.to(u.kind)
        product.set(fma(factor.to(u.kind), u, product))


def _prefetch(row: Pointer, span: Span, ahead: Int) -> None:
    Cells([row]).prefetch(Place(span), ahead)


def _sum_channels_first(patch: Patch, inputs: Sequence[Volume], table: Block, sums: Block) -> None:
    kind, many = table.data.element.kind, 2 * len(inputs)
    lanes, unroll = lanes_of(kind), tuning.Lines.UNROLL // len(inputs)
    chained_rows = maximum(tuning.Lines.CHAIN // ceil_div(patch.length, lanes), 1)
    for channel in loop(patch.width):
        frame, totals = [table.at(index).data[channel] for index in range(2)], zeros(many, F64, lanes_of(F64))
        for first_row, height in blocks(0, patch.rows, chained_rows):
            for start, length in blocks(0, patch.length, tuning.Lines.CHAIN * unroll * lanes):
                chains = [zeros(many, kind, lanes) for _ in range(unroll)]
                for row in loop(first_row, first_row + height):
                    rows = [patch.find(volume, row, channel) for volume in inputs]
                    for span in spans(length, lanes, unroll, start):
                        for data, volume in zip(rows, inputs, strict=True):
                            _prefetch(data, span, patch.ahead(volume, row))
                        _accumulate(chains[span.turn], rows, span, frame)
                for total, turns in zip(totals, zip(*chains, strict=True), strict=True):
                    total += widened(pairwise(turns), F64)
        for index, total in enumerate(totals):
            sums.at(index).data[channel] = fold(total)


def _copy(source: Pointer, out: Pointer, count: Int) -> None:
    for span in spans(count, out.element.lanes):
        out[span] = source[span]


def _repeated(table: Block, height: int, width: Int, times: Int, room: Pointer) -> Block:
    """The table for `times` rows of the data that are taken as one."""
    repeated = Block(room, padded(width * times, room.element))
    for index in loop(select(times > 1, height, 0)):
        row, done = repeated.at(index).data, Var(width)
        _copy(table.at(index).data, row, width)
        with repeat_while(lambda: done < width * times):
            _copy(row, row + done, done.get())
            done += done
    return Block(room.where(times > 1, table.data), select(times > 1, repeated.row_stride, table.row_stride))


def _sum_channels_last(
    patch: Patch, inputs: Sequence[Volume], table: Block, sums: Block, scratch: Sequence[Pointer]
) -> None:
    kind, many, times = table.data.element.kind, 2 * len(inputs), patch.grid.summed_together
    lanes = tuning.Lines.UNROLL // len(inputs) * lanes_of(kind)
    table = _repeated(table, 2, patch.width, times, scratch[0])
    totals = Block(scratch[1], padded(patch.width * times, FLOAT64))
    fill(totals.data, many * totals.row_stride)
    done = Var(0)
    with repeat_while(lambda: done < patch.rows):
        together = minimum(patch.rows - done, times)
        height = minimum((patch.rows - done) // together, tuning.Lines.CHAIN)
        for span in spans(together * patch.width, lanes):
            frame, chains = [table.at(index).data[span] for index in range(2)], zeros(many, kind, lanes)
            for row in loop(done, done + height * together, together):
                rows = [patch.find(volume, row) for volume in inputs]
                for data, volume in zip(rows, inputs, strict=True):
                    _prefetch(data, span, tuning.Lines.CHAIN * times * volume.row)
                _accumulate(chains, rows, span, frame)
            for index, chain in enumerate(chains):
                totals.at(index).data[span] += chain.to(F64)
        done += height * together
    for which in loop(many):
        total, half = totals.at(which).data, Var(patch.width * times)
        with repeat_while(lambda: half > patch.width):
            half.set(half >> 1)
            for span in spans(half.get(), lanes_of(F64)):
                total[span] += total[span.moved(half)]
        _copy(total, sums.at(which).data, patch.width)


def sum_patch(patch: Patch, inputs: Sequence[Volume], table: Block, sums: Block, scratch: Sequence[Pointer]) -> None:
    """Each channel's float64 sums of u and u * u; and if dy follows x among the inputs, of dy and dy * u."""
    for is_last in cases(patch.grid.is_last != 0):
        if is_last:
            _sum_channels_last(patch, inputs, table, sums, scratch)
        else:
            _sum_channels_first(patch, inputs, table, sums)


class Mapping(NamedTuple):
    """out = formula(inputs, coefficients)."""

    formula: Map
    coefficients: int
    inputs: Sequence[Volume]
    out: Volume
    streaming: Int

    def _write(self, patch: Patch, row: Value, channel: Int, count: Int, known: Sequence[Value] | Block) -> None:
        out, kind = patch.find(self.out, row, channel), self.out.data.element.kind
        rows = [patch.find(volume, row, channel) for volume in self.inputs]
        wanted = out.where(self.streaming == 0, rows[0].view(out.element))
        for ((span, *_),) in sweep_range(Cells([out]), 0, count, kind, self.streaming):
            if isinstance(known, Block):
                coefficients = [known.at(index).data[span] for index in range(self.coefficients)]
            else:
                coefficients = list(known)
                for data, volume in zip([*rows, wanted], [*self.inputs, self.out], strict=True):
                    _prefetch(data, span, patch.ahead(volume, row))
            out[span] = self.formula([data[span].to(kind) for data in rows], coefficients)

    def run(self, patch: Patch, table: Block, scratch: Sequence[Pointer]) -> None:
        for is_last in cases(patch.grid.is_last != 0):
            if is_last:
                # Stores get aligned, so a table that is as far off as the result is loaded aligned too.
                out = patch.find(self.out, 0)
                room = scratch[0] + out.address // out.element.size % out.element.lanes
                repeated = _repeated(table, self.coefficients, patch.width, patch.grid.mapped_together, room)
                for row, together in blocks(0, patch.rows, patch.grid.mapped_together):
                    self._write(patch, row, 0, together * patch.width, repeated)
                continue
            for channel in loop(patch.width):
                known = [table.at(index).data[channel] for index in range(self.coefficients)]
                for row in loop(patch.rows):
                    self._write(patch, row, channel, patch.length, known)
