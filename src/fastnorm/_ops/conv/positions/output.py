"""From sheets of sums to the output: the epilogue, interleaving the phases, and rounding."""

from typing import NamedTuple

from fastnorm._ops.common.epilogue import each_activation
from fastnorm._ops.common.matrices import Block
from fastnorm._ops.conv.boxes import Box, Boxes
from fastnorm._simd.control import cases, loop, switch, when
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.shuffle import interleave
from fastnorm._simd.value import Int, Value, as_value, ceil_div, minimum, select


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
    bias: Pointer  # null if absent, like the next
    residual: Pointer  # laid out like the data
    activation: Int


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


@outlined
def _fuse(rows: _Rows, channels: Int, sums: Block, bias: Pointer, residual: Block, activation: Int) -> None:
    """Add the bias and the residual to the sums, and activate them."""
    kind, lanes, in_pairs = sums.data.element.kind, sums.data.element.lanes, as_value(rows.step) == 2
    for channel in loop(select(residual.data.present, channels, 0)):
        for row in loop(rows.number):
            target, source = (
                sums.at(channel, row * rows.sums_stride).data,
                residual.at(channel, row * rows.out_stride).data,
            )
            for is_contiguous in cases(rows.step == 1):
                if is_contiguous:
                    for span in spans(rows.width, lanes):
                        target[span] += source[span].to(kind)
                    continue
                for column in loop(rows.width):
                    at = select(in_pairs, (column >> 1) + (column & 1) * rows.odd, column)
                    target[at] += source[select(in_pairs, column, column * rows.step)].to(kind)
    length = select(in_pairs, (rows.width + 1) >> 1, rows.width)
    for activate in each_activation(activation):
        for channel in loop(channels):
            offset = bias.get(channel, -0.0)
            for odd in loop(select(in_pairs, 2, 1)):
                for row in loop(rows.number):
                    values = sums.at(channel, odd * rows.odd + row * rows.sums_stride).data
                    for span in spans(length, lanes):
                        values[span] = activate(values[span] + offset)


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
    bias, is_fused = (out.bias + channel).only_if(out.bias.present), out.residual.present | (out.activation != 0)
    for sample in loop(box.size.samples):
        at, own = (channel, (box.first.samples + sample) * out.sample_stride), sums.at(0, sample * boxes.sample_row)
        with when(is_fused & (rows.number > 0) & (rows.width > 0)):
            residual = volumes._replace(data=out.residual + start).at(*at)
            _fuse(
                rows,
                channels,
                own,
                bias,
                residual._replace(data=residual.data.only_if(out.residual.present)),
                out.activation,
            )
        _write(rows, channels, own, bias.only_if(~is_fused), volumes.at(*at))
