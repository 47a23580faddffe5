"""Kernels whose every output depends on the inputs at the same place. A unit is one element."""

from collections.abc import Callable
from typing import NamedTuple

from fastnorm._kernels.rows import Rows, Walk, pieces
from fastnorm._simd import math
from fastnorm._simd.control import cases, loop, when
from fastnorm._simd.memory import Data, Scratch, finish_streaming, output_spans
from fastnorm._simd.value import Float, Int, Value, select

PIECE = 2048  # the most elements of a strided row that are gathered at once

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": math.relu,
    "gelu": math.gelu,
    "gelu_tanh": math.gelu_tanh,
    "silu": math.silu,
}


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


def map_elements(job: Map, start: Int, stop: Int, scratch: Scratch) -> None:
    buffers = [source.buffer(scratch, PIECE) for source in job.inputs]
    for row, first, count in pieces(start, stop, job.width, PIECE):
        inputs = [source.row(row, count, buffer, first) for source, buffer in zip(job.inputs, buffers, strict=True)]
        out = job.out + (row * job.width + first)
        # Four registers at a time hide the latency of a long polynomial.
        for span in output_spans(out, count, 4 * out.element.lanes, job.streaming):
            out[span] = _formula(job, *(source[span] for source in inputs))
    finish_streaming(job.streaming)


class Copy(NamedTuple):
    source: Rows
    width: Int
    divisor: Float
    out: Data
    out_walk: Walk
    out_step: Int
    streaming: Int


def copy(job: Copy, start: Int, stop: Int, scratch: Scratch) -> None:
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
