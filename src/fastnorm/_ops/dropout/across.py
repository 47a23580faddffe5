"""Dropout on an array that is not in C order, such as a channels-last one, whose packed mask still is.

Call the array's contiguous axis its channels, and the mask's its positions. A word of the mask then serves one channel
for 32 positions, so a vector of such words needs one bit test for each position.
"""

from typing import NamedTuple

from fastnorm._ops.common.rows import Walk
from fastnorm._ops.dropout.masks import mask_bits
from fastnorm._runtime import tuning
from fastnorm._simd.control import blocks, cases, loop
from fastnorm._simd.element import UINT32
from fastnorm._simd.memory import Pointer, Span, finish_streaming, output_spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import I32, Float, Int, Value, as_value, ceil_div, minimum, select, unravel

_WORD = 32
_CHANNELS = tuning.Dropout.CHANNELS


class Across(NamedTuple):
    """x and out are (items, positions, channels), and laid out alike."""

    x: Pointer
    out: Pointer
    items: Walk
    stride: Int  # of a position
    mask: Pointer
    mask_items: Walk  # in bits
    mask_stride: Int  # of a channel
    positions: Int
    channels: Int
    joined: Int  # positions that lie end to end and are taken as one, so that few channels fill vectors
    scale: Float
    streaming: Int

    @property
    def blocks(self) -> tuple[Int, Int]:
        return ceil_div(self.positions, _WORD), ceil_div(self.channels, _CHANNELS)

    def scratch(self) -> list[Buffer]:
        # A short vector reads its words whole.
        return [Buffer(UINT32, self.joined * _CHANNELS + self.out.element.lanes)]


def apply_mask_across(job: Across, start: Value, stop: Value, words: Pointer) -> None:
    """out = x * mask * scale. A unit is a word's positions in one block of channels."""
    lanes, scale = job.out.element.lanes, as_value(job.scale).to(job.out.element.kind)
    for unit in loop(start, stop):
        item, word, block = unravel(unit, *job.blocks)
        position, channel = word * _WORD, block * _CHANNELS
        positions, channels = minimum(job.positions - position, _WORD), minimum(job.channels - channel, _CHANNELS)
        first_bit = job.mask_items.offset(item) + channel * job.mask_stride + position
        for is_whole in cases(positions == _WORD):
            for index in loop(channels):
                span = Span(index * job.mask_stride, _WORD, None if is_whole else positions)
                words[index] = mask_bits(job.mask, first_bit, span)
        for index in loop((job.joined - 1) * channels):
            words[index + channels] = words[index] >> 1
        for bit, count in blocks(0, positions, job.joined):
            offset = job.items.offset(item) + (position + bit) * job.stride + channel
            x, out = job.x + offset, job.out + offset
            for span in output_spans(out, count * channels, lanes, job.streaming, unroll=4):
                is_kept = words[Span(span.at, lanes)] & 1 << bit.to(I32) != 0
                out[span] = x[span] * select(is_kept, scale, 0)
    finish_streaming(job.streaming)
