"""Copying runs of elements from checked offsets. A unit is one element of the result."""

from typing import NamedTuple

from fastnorm._ops.common.fault import Fault
from fastnorm._ops.common.rows import Walk, pieces
from fastnorm._ops.index.offsets import is_clear
from fastnorm._simd.control import cases, loop, when
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.value import Int, Value


class Gather(NamedTuple):
    """out[row, run, i] = x[row, run, i], moved by offsets[row, run]"""

    x: Pointer
    x_walk: Walk
    x_stride: Int
    step: Int
    offsets: Pointer
    offset_walk: Walk
    offset_stride: Int
    runs: Int  # in a row
    length: Int  # of a run
    out: Pointer  # contiguous
    fault: Fault


def _copy_run(source: Pointer, step: Int, count: Value, out: Pointer) -> None:
    """The last vector overlaps the one before, since few CPUs mask bytes."""
    lanes = out.element.lanes
    for in_vectors in cases((count >= lanes) & (step == 1)):
        if in_vectors:
            for at in loop(0, count - lanes, lanes):
                out[Span(at, lanes)] = source[Span(at, lanes)]
            out[Span(count - lanes, lanes)] = source[Span(count - lanes, lanes)]
        else:
            for at in loop(count):
                out[at] = source[at * step]


def gather_runs(job: Gather, start: Value, stop: Value) -> None:
    width = job.runs * job.length
    with when(is_clear(job.fault)):
        for row, first, count in pieces(start, stop, width, width):
            x, offsets = job.x + job.x_walk.offset(row), job.offsets + job.offset_walk.offset(row)
            out = job.out + row * width

            def source(run: Value) -> Pointer:
                return x + (run * job.x_stride + offsets[run * job.offset_stride])

            for is_single in cases(job.length == 1):
                if is_single:
                    for run in loop(first, first + count):
                        out[run] = source(run)[0]
                else:
                    for run, at, length in pieces(first, first + count, job.length, job.length):
                        _copy_run(source(run) + at * job.step, job.step, length, out + (run * job.length + at))
