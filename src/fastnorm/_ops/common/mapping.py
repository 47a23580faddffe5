"""Kernels whose every output depends on the inputs at the same place. A unit is one element."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from fastnorm._ops.common.lines import Cells, Place
from fastnorm._ops.common.rows import PIECE, Rows, pieces
from fastnorm._simd.control import when
from fastnorm._simd.memory import Pointer, finish_streaming, output_spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Float, Int, Kind, Value, as_value, is_float

# Of a vector from each input, then the factors, with floats in the working type. It gives a vector for each output.
Formula: TypeAlias = Callable[..., Value | tuple[Value, ...]]


class Map(NamedTuple):
    formula: Formula
    inputs: tuple[Rows, ...]
    width: Int
    factors: tuple[Float, ...]
    out: Pointer  # contiguous
    streaming: Int
    further: tuple[Pointer, ...] = ()  # outputs after the first, each contiguous or null

    def scratch(self) -> list[Buffer]:
        return [source.buffer(PIECE) for source in self.inputs]


def _working(value: Value, kind: Kind) -> Value:
    return value.to(kind) if is_float(value.kind) else value


def map_rows(job: Map, start: Value, stop: Value, *buffers: Pointer) -> None:
    kind = job.out.element.kind
    factors = [as_value(factor).to(kind) for factor in job.factors]
    for row, first, count in pieces(start, stop, job.width, PIECE):
        inputs = [source.row(row, count, buffer, first) for source, buffer in zip(job.inputs, buffers, strict=True)]
        at = row * job.width + first
        out = job.out + at
        # Four registers at a time hide the latency of a long polynomial.
        for span in output_spans(out, count, 4 * out.element.lanes, job.streaming):
            values = job.formula(*(_working(source[span], kind) for source in inputs), *factors)
            out[span], *others = values if isinstance(values, tuple) else (values,)
            for further, value in zip(job.further, others, strict=True):
                with when(further.present):
                    Cells([further + at]).write_beside(Cells([out]), Place(span), value)
    finish_streaming(job.streaming)
