"""From sheets of sums to the output: adding the bias, interleaving the phases, and rounding."""

from typing import NamedTuple

from fastnorm._ops.common.matrices import Block
from fastnorm._ops.conv.slab import Box, Boxes
from fastnorm._simd.control import loop, switch
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.shuffle import interleave
from fastnorm._simd.value import Int, Value, ceil_div, minimum, select


class Phases(NamedTuple):
    """One axis of the output, whose index is position * number + phase."""

    size: Int
    number: Int

    def at(self, position: Int) -> Value:
        """How many phases have an output at this position."""
        return minimum(self.size - position * self.number, self.number)

    def outputs(self, phase: Int, first: Int, count: Int) -> Value:
        """How many of these positions have an output in this phase."""
        return minimum(ceil_div(self.size - phase, self.number) - first, count)


class Volumes(NamedTuple):
    data: Pointer  # each sample contiguous
    sample_stride: Int
    depth: Phases
    height: Phases
    width: Phases
    bias: Pointer  # null if absent


class _Rows(NamedTuple):
    """Rows of sums, and where they go."""

    number: Int
    width: Int  # of outputs in each
    sums_stride: Int
    out_stride: Int
    step: Int  # between outputs
    odd: Int  # with a step of 2, how much further on the sums of the odd phase lie


@outlined
def _write(rows: _Rows, channels: Int, sums: Block, bias: Pointer, out: Block) -> None:
    lanes = sums.data.element.lanes
    for step in switch(select(rows.step <= 2, rows.step, 0), (1, 2, 0)):
        for channel in loop(channels):
            offset = bias.get(channel, -0.0)
            for row in loop(rows.number):
                source = sums.at(channel, row * rows.sums_stride).data
                target = out.at(channel, row * rows.out_stride).data
                if step == 0:
                    for column in loop(rows.width):
                        target[column * rows.step] = source[column] + offset
                    continue
                for span in spans(rows.width, step * lanes):
                    whole = Span(span.at >> (step - 1), lanes)
                    values = source[whole] if step == 1 else interleave(source[whole], source[whole.moved(rows.odd)])
                    target.prefetch(span.at + out.row_stride)
                    target[span] = values + offset


def write_sheet(
    out: Volumes, boxes: Boxes, box: Box, plane: Int, phase: tuple[Int, Int], channel: Int, channels: Int, sums: Block
) -> None:
    """Write one (height, width) phase of a plane. Two width phases go together, the odd one's sums after the even's."""
    height, width, block = out.height, out.width, boxes.block
    count = height.outputs(phase[0], box.first.height, box.size.height)
    first = box.first.width * width.number + phase[1]
    pairs = minimum(width.size - first, 2 * box.size.width)
    length = select(width.number == 2, pairs, width.outputs(phase[1], box.first.width, box.size.width))
    is_one_row = (height.number * width.number == 1) & (block.width == width.size) & (boxes.row == block.width)
    sizes = select(is_one_row, 1, count), select(is_one_row, count * length, length)
    rows = _Rows(*sizes, boxes.row, height.number * width.size, width.number, channels * sums.row_stride)
    start = (plane * height.size + box.first.height * height.number + phase[0]) * width.size + first
    volumes = Block(out.data + start, out.depth.size * height.size * width.size)
    bias = (out.bias + channel).only_if(out.bias.present)
    for sample in loop(box.size.samples):
        target = volumes.at(channel, (box.first.samples + sample) * out.sample_stride)
        _write(rows, channels, sums.at(0, sample * boxes.sample_row), bias, target)
