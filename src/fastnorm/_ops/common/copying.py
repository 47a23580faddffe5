"""Copying between any layouts and types. A unit is one element."""

from typing import NamedTuple

from fastnorm._ops.common.rows import PIECE, Rows, Walk, pieces
from fastnorm._simd.control import cases, loop, when
from fastnorm._simd.memory import Pointer, finish_streaming, output_spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import F64, Int, Value, as_value


class Copy(NamedTuple):
    source: Rows
    width: Int
    divisor: Int
    out: Pointer
    out_walk: Walk
    out_step: Int
    streaming: Int

    def scratch(self) -> list[Buffer]:
        return [self.source.buffer(PIECE), Buffer(self.out.element, PIECE)]


def copy_elements(job: Copy, start: Value, stop: Value, buffer: Pointer, staging: Pointer) -> None:
    """out = source / divisor, between any layouts and types."""
    element, divisor = job.out.element, as_value(job.divisor).to(F64)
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
                    dense[span] = value.to(F64) / divisor if divides else value
        with when(job.out_step != 1):
            for index in loop(count):
                out.store(index * job.out_step, staging.stored(index))
    finish_streaming(job.streaming)
