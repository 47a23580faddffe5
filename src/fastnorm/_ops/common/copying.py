"""Copying between any layouts and types. A unit is one element."""

from typing import NamedTuple

from fastnorm._ops.common.mapping import PIECE
from fastnorm._ops.common.rows import Rows, Walk, pieces
from fastnorm._simd.control import cases, loop, when
from fastnorm._simd.memory import Data, Scratch, finish_streaming, output_spans
from fastnorm._simd.value import Float, Int


class Copy(NamedTuple):
    source: Rows
    width: Int
    divisor: Float
    out: Data
    out_walk: Walk
    out_step: Int
    streaming: Int


def copy_elements(job: Copy, start: Int, stop: Int, scratch: Scratch) -> None:
    """out = source / divisor, between any layouts and types."""
    element = job.out.element
    buffer, staging = job.source.buffer(scratch, PIECE), scratch.take(element, PIECE)
    for row, first, count in pieces(start, stop, job.width, PIECE):
        out = job.out + (job.out_walk.offset(row) + first * job.out_step)
        dense = out.where(job.out_step == 1, staging)
        # Narrowing always divides, which also makes a signalling NaN safe to round.
        for divides in cases(job.source.data.element.size > element.size or job.divisor != 1):
            for repeats in cases(not divides and job.source.step == 0):
                source = job.source.row(row, 1 if repeats else count, buffer, first)
                head = source[0]
                for span in output_spans(dense, count, element.lanes, job.streaming, unroll=1 if divides else 4):
                    value = head if repeats else source[span]
                    dense[span] = value.to(job.divisor.kind) / job.divisor if divides else value
        with when(job.out_step != 1):
            for index in loop(count):
                out.store(index * job.out_step, staging.stored(index))
    finish_streaming(job.streaming)
