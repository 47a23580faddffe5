"""From the sums of a box, a row for each output, to the output array."""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._ops.common.epilogue import Closing, Epilogue, finish
from fastnorm._ops.common.matrices import Block, Panels, View, pack
from fastnorm._ops.common.rows import Walk
from fastnorm._ops.conv.boxes import Extent
from fastnorm._ops.conv.channels.pixels import Strides
from fastnorm._simd.control import loop, when
from fastnorm._simd.memory import Pointer, padded
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, Value, as_value, select


class Results(NamedTuple):
    """Both arrays are contiguous along the channels if `is_last`, and otherwise along the width."""

    out: Pointer
    strides: Strides
    residual: Pointer  # null if absent
    residual_strides: Strides
    sizes: tuple[Int, ...]  # of the three axes
    activation: Int
    is_last: Int
    joins_rows: Int  # the rows of a box's plane lie end to end, in the sums and in both arrays
    from_registers: Int  # the tiles close their sums and store them in `out` themselves


class Outputs(NamedTuple):
    """Evenly spaced outputs, whose sums lie in C order with the sizes `room`."""

    first: Extent
    size: Extent
    room: Extent
    spacing: tuple[Int, Int]  # in depth and height

    def runs(self, joined: Int) -> Iterator[tuple[tuple[Value, Value, Value], tuple[Int, ...]]]:
        """Of this many rows: where each starts in the box, and in the arrays."""
        first, size, _, spacing = self
        for n in loop(size.samples):
            for d in loop(size.depth):
                for h in loop(0, size.height, joined):
                    yield (
                        (n, d, h),
                        (first.samples + n, first.depth + d * spacing[0], first.height + h * spacing[1], first.width),
                    )


def ending_at(results: Results, at: tuple[Int, ...], channel: Int, phases: Int, sums: Block) -> tuple[Block, Closing]:
    """Where the sums of a run go from the registers, and how: to the output, or else as they are to `sums`."""
    out, residual = (
        Block(
            (data + strides.offset(at, channel)).only_if(data.present).view(sums.data.element), phases * strides.width
        )
        for data, strides in ((results.out, results.strides), (results.residual, results.residual_strides))
    )
    is_final = as_value(results.from_registers != 0)
    return out.where(is_final, sums), Closing.of(results.activation, residual).only_if(is_final)


def turned_buffer(results: Results, rows: Int, channels: Int) -> Buffer:
    wide = results.out.element.wide
    return Buffer(wide, channels * padded(rows, wide), results.is_last == 0)


def write_outputs(
    results: Results, outputs: Outputs, channel: Int, channels: Int, sums: Block, buffer: Pointer
) -> None:
    size, room = outputs.size, outputs.room
    is_last, rows = results.is_last != 0, room.volume
    turned = Block(buffer, padded(rows, buffer.element))
    with when(~as_value(is_last)):
        pack(channels, rows, View(*sums, 1).transposed, Panels.plain(turned))
    joined = select(results.joins_rows != 0, size.height, 1)
    length = joined * size.width

    def between_rows(strides: Strides) -> Value:
        return select(is_last, strides.width, strides.channels)

    residual_stride = between_rows(results.residual_strides)
    epilogue = Epilogue(buffer, results.activation, results.residual, Walk(residual_stride), adds_first=True)
    for place, at in outputs.runs(joined):
        row = room.row_start(*place)
        source = sums.at(row).where(is_last, turned.at(0, row))
        out = Block(results.out + results.strides.offset(at, channel), between_rows(results.strides))
        number, each = select(is_last, length, channels), select(is_last, channels, length)
        is_one_row = (source.row_stride == each) & (out.row_stride == each) & (residual_stride == each)
        shape = select(is_one_row, 1, number), select(is_one_row, number * each, each)
        finish(source, *shape, out, epilogue, 0, results.residual_strides.offset(at, channel))
