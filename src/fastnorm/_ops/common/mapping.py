"""Kernels whose every output depends on the inputs at the same place. A unit is one element."""

from typing import NamedTuple

from fastnorm._ops.common.epilogue import ACTIVATIONS
from fastnorm._ops.common.rows import Rows, pieces
from fastnorm._simd import math
from fastnorm._simd.memory import Data, Scratch, finish_streaming, output_spans
from fastnorm._simd.value import Float, Int, Value, select

PIECE = 2048  # the most elements of a strided row that are gathered at once


class Map(NamedTuple):
    formula: str
    inputs: tuple[Rows, ...]
    width: Int
    factor: Float
    out: Data  # contiguous
    streaming: Int


def _formula(job: Map, x: Value, *others: Value) -> Value:
    match job.formula:
        case "swiglu":
            return math.silu(x) * others[0].to(x.kind)
        case "keep":
            return x * select(others[0] != 0, job.factor.to(x.kind), 0)
    return ACTIVATIONS[job.formula](x)


def map_rows(job: Map, start: Int, stop: Int, scratch: Scratch) -> None:
    buffers = [source.buffer(scratch, PIECE) for source in job.inputs]
    for row, first, count in pieces(start, stop, job.width, PIECE):
        inputs = [source.row(row, count, buffer, first) for source, buffer in zip(job.inputs, buffers, strict=True)]
        out = job.out + (row * job.width + first)
        # Four registers at a time hide the latency of a long polynomial.
        for span in output_spans(out, count, 4 * out.element.lanes, job.streaming):
            out[span] = _formula(job, *(source[span] for source in inputs))
    finish_streaming(job.streaming)
