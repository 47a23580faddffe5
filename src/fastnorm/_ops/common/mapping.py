"""Kernels whose every output depends on the inputs at the same place. A unit is one element."""

from collections.abc import Callable
from typing import NamedTuple

from fastnorm._ops.common.rows import PIECE, Rows, pieces
from fastnorm._simd.memory import Pointer, finish_streaming, output_spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Float, Int, Kind, Value, as_value, is_float


class Map(NamedTuple):
    formula: Callable[..., Value]  # of a vector from each input, then the factors; floats are in the working type
    inputs: tuple[Rows, ...]
    width: Int
    factors: tuple[Float, ...]
    out: Pointer  # contiguous
    streaming: Int

    def scratch(self) -> list[Buffer]:
        return [source.buffer(PIECE) for source in self.inputs]


def _working(value: Value, kind: Kind) -> Value:
    return value.to(kind) if is_float(value.kind) else value


def map_rows(job: Map, start: Value, stop: Value, *buffers: Pointer) -> None:
    kind = job.out.element.kind
    factors = [as_value(factor).to(kind) for factor in job.factors]
    for row, first, count in pieces(start, stop, job.width, PIECE):
        inputs = [source.row(row, count, buffer, first) for source, buffer in zip(job.inputs, buffers, strict=True)]
        out = job.out + (row * job.width + first)
        # Four registers at a time hide the latency of a long polynomial.
        for span in output_spans(out, count, 4 * out.element.lanes, job.streaming):
            out[span] = job.formula(*(_working(source[span], kind) for source in inputs), *factors)
    finish_streaming(job.streaming)
