"""Rotary position embedding: (a, b) becomes (a cos - b sin, b cos + a sin). A unit is a row."""

from typing import NamedTuple

from fastnorm._ops.common.rows import Rows, Walk
from fastnorm._simd.control import cases, loop
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import every_other, interleave
from fastnorm._simd.value import Float, Int, Value, as_value, fma


class Rope(NamedTuple):
    x: Rows
    cos: Rows
    sin: Rows
    pairs: Int
    interleaved: Int
    direction: Float  # -1 turns the other way, as the gradient does
    out: Pointer
    out_walk: Walk

    def scratch(self) -> list[Buffer]:
        return [self.x.buffer(2 * self.pairs), self.cos.buffer(self.pairs), self.sin.buffer(self.pairs)]


def rotate(job: Rope, start: Value, stop: Value, *buffers: Pointer) -> None:
    kind, lanes = job.out.element.kind, job.out.element.lanes
    direction = as_value(job.direction).to(kind)
    sources = (job.x, 2 * job.pairs), (job.cos, job.pairs), (job.sin, job.pairs)
    for interleaved in cases(job.interleaved != 0):
        for row in loop(start, stop):
            x, cosines, sines = (
                source.row(row, n, buffer) for (source, n), buffer in zip(sources, buffers, strict=True)
            )
            out = job.out + job.out_walk.offset(row)
            for span in spans(job.pairs, lanes):
                both = Span(2 * span.at, 2 * lanes, None if span.count is None else 2 * span.count)
                if interleaved:
                    a, b = every_other(x[both], 0), every_other(x[both], 1)
                else:
                    a, b = x[span], x[span.moved(job.pairs)]
                cos, sin = cosines[span].to(kind), sines[span].to(kind) * direction
                a, b = fma(a, cos, -(b * sin)), fma(b, cos, a * sin)
                if interleaved:
                    out[both] = interleave(a, b)
                else:
                    out[span], out[span.moved(job.pairs)] = a, b
