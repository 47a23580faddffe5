"""From the sums of a box, a row for each output, to the output array."""

from typing import NamedTuple

from fastnorm._ops.common.epilogue import Epilogue, finish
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


class Outputs(NamedTuple):
    """Evenly spaced outputs, whose sums lie in C order with the sizes `room`."""

    first: Extent
    size: Extent
    room: Extent
    spacing: tuple[Int, Int]  # in depth and height


def turned_buffer(results: Results, rows: Int, channels: Int) -> Buffer:
    wide = results.out.element.wide
    return Buffer(wide, channels * padded(rows, wide), results.is_last == 0)


def write_outputs(
    results: Results, outputs: Outputs, channel: Int, channels: Int, sums: Block, buffer: Pointer
) -> None:
    first, size, room, spacing = outputs
    is_last, rows = results.is_last != 0, room.volume
    turned = Block(buffer, padded(rows, buffer.element))
    with when(~as_value(is_last)):
        pack(channels, rows, View(*sums, 1).transposed, Panels.plain(turned))
    joined = select(results.joins_rows != 0, size.height, 1)
    length = joined * size.width

    def between_rows(strides: Strides) -> Value:
        return select(is_last, strides.width, strides.channels)

    epilogue = Epilogue(
        buffer, results.activation, results.residual, Walk(between_rows(results.residual_strides)), adds_first=True
    )
    for n in loop(size.samples):
        for d in loop(size.depth):
            for h in loop(0, size.height, joined):
                at = first.samples + n, first.depth + d * spacing[0], first.height + h * spacing[1], first.width
                row = ((n * room.depth + d) * room.height + h) * room.width
                source = Block(
                    sums.at(row).data.where(is_last, buffer + row), select(is_last, sums.row_stride, turned.row_stride)
                )
                out = Block(results.out + results.strides.offset(at, channel), between_rows(results.strides))
                shape = select(is_last, length, channels), select(is_last, channels, length)
                finish(source, *shape, out, epilogue, 0, results.residual_strides.offset(at, channel))
