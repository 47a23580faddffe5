"""Products of very few terms, such as outer products. Their stores take the time, so these run along whole rows."""

from typing import NamedTuple

from fastnorm._ops.common.matrices import View
from fastnorm._ops.common.rows import pieces
from fastnorm._runtime import tuning
from fastnorm._simd.control import switch
from fastnorm._simd.memory import Pointer, finish_streaming, output_spans
from fastnorm._simd.value import Int, Value, constant, fma


class Shallow(NamedTuple):
    a: View
    b: Pointer  # with contiguous rows
    b_stride: Int
    out: Pointer  # contiguous
    columns: Int
    depth: Int
    streaming: Int


def multiply_shallow(job: Shallow, start: Value, stop: Value) -> None:
    """A unit is an element of the output, which gets the bits that a tile would give it."""
    wide = job.out.element.wide
    for depth in switch(job.depth, range(1, tuning.Gemm.SHALLOW_DEPTH + 1)):
        for row, first, count in pieces(start, stop, job.columns, job.columns):
            lefts = [job.a.at(row, k).data[0].to(wide.kind) for k in range(depth)]
            out = job.out + (row * job.columns + first)
            for span in output_spans(out, count, 2 * wide.lanes, job.streaming):
                total = constant(0, wide.kind, span.lanes)
                for k, left in enumerate(lefts):
                    total = fma(left, job.b[span.moved(k * job.b_stride + first)].to(wide.kind), total)
                out[span] = total
    finish_streaming(job.streaming)
