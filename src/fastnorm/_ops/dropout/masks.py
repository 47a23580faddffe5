"""Dropout on packed masks: one bit for each element, the first in the lowest."""

from typing import NamedTuple

from fastnorm._ops.common.rows import PIECE, Rows, Walk, pieces
from fastnorm._simd.control import loop
from fastnorm._simd.element import UINT32
from fastnorm._simd.memory import Pointer, Span, finish_streaming, output_spans
from fastnorm._simd.random import kept_bits
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import from_bits, iota
from fastnorm._simd.value import (
    I32,
    Float,
    Int,
    Value,
    Var,
    as_value,
    ceil_div,
    lanes_of,
    maximum,
    minimum,
    select,
)

DRAWN_TOGETHER = 1024  # elements in a unit of `draw_mask`: whole vectors of words on every CPU


class Draw(NamedTuple):
    key: Pointer  # two words
    threshold: Int  # p * 2**64
    elements: Int  # the bits past it are zero
    mask: Pointer
    words: Int  # the mask's length


def draw_mask(job: Draw, start: Value, stop: Value) -> None:
    """Keep the elements whose random fraction is at least p."""
    lanes, key, mask = lanes_of(I32), [job.key[0], job.key[1]], job.mask.view(UINT32)
    first, end = start * (DRAWN_TOGETHER // 32), minimum(stop * (DRAWN_TOGETHER // 32), job.words)
    for at in loop(first, end, lanes):
        words = iota(lanes) + at.to(I32)
        kept = kept_bits(job.threshold, key, lambda draw: (words, at >> 32, draw, as_value(0)), lanes)
        mask[Span(at, lanes, minimum(end - at, lanes))] = kept
    for word in loop(maximum(first, job.elements // 32), end):
        spare = select(word == job.elements // 32, job.elements % 32, 0).to(I32)
        mask[word] = mask[word] & (1 << spare) - 1


class Apply(NamedTuple):
    x: Rows
    width: Int
    mask: Pointer
    mask_rows: Walk  # in bits
    scale: Float
    out: Pointer
    streaming: Int

    def scratch(self) -> list[Buffer]:
        return [self.x.buffer(PIECE)]


def mask_bits(mask: Pointer, first: Value, span: Span) -> Value:
    """The mask's bits for a span, reading no byte that holds none of them."""
    at = first + span.at
    shift, start = at & 7, mask + (at >> 3)
    if span.count is None:
        whole = start.view(UINT32)[0].to(at.kind)
        return (whole | start[(shift + 31) >> 3].to(at.kind) << 32) >> shift
    bits = Var(0)
    for index in loop(ceil_div(shift + span.count, 8)):
        bits.set(bits | start[index].to(at.kind) << 8 * index)
    return bits >> shift


def apply_mask(job: Apply, start: Value, stop: Value, buffer: Pointer) -> None:
    """out = x * mask * scale. A unit is one element."""
    kind = job.out.element.kind
    for row, first, count in pieces(start, stop, job.width, select(job.x.step == 1, job.width, PIECE)):
        x, bit = job.x.row(row, count, buffer, first), job.mask_rows.offset(row) + first
        out = job.out + (row * job.width + first)
        for span in output_spans(out, count, 32, job.streaming):
            out[span] = x[span] * select(
                from_bits(mask_bits(job.mask, bit, span), 32, kind), as_value(job.scale).to(kind), 0
            )
    finish_streaming(job.streaming)


def keep_marked(x: Value, keep: Value, scale: Value) -> Value:
    """The formula for a mask of one byte for each element."""
    return x * select(keep != 0, scale, 0)
