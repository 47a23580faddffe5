"""Checking indices and turning them into offsets, and counting. A unit is one index."""

from typing import NamedTuple

from fastnorm._ops.common.fault import CODE, Fault
from fastnorm._ops.common.rows import Walk, pieces
from fastnorm._simd.control import loop, when
from fastnorm._simd.memory import Pointer, spans
from fastnorm._simd.shuffle import iota
from fastnorm._simd.value import I64, Int, Value, select


class Locate(NamedTuple):
    indices: Pointer
    walk: Walk
    step: Int
    width: Int
    size: Int  # of the axis that they index
    stride: Int
    wrap: Int  # what is added to a negative one
    adds: Int  # whether the offsets hold those of earlier axes
    offsets: Pointer
    fault: Fault


def is_clear(fault: Fault) -> Value:
    """Only then may the offsets be followed."""
    return fault.status[CODE] == 0


def locate(job: Locate, start: Value, stop: Value) -> None:
    for row, first, count in pieces(start, stop, job.width, job.width):
        indices, offsets = job.indices + job.walk.offset(row), job.offsets + row * job.width
        for column in loop(first, first + count):
            index = indices[column * job.step]
            position = select(index < 0, index + job.wrap, index)
            with when((position < 0) | (position >= job.size), likely=False), when(is_clear(job.fault)):
                job.fault.report(index)
            offsets[column] = select(job.adds != 0, offsets[column], 0) + position * job.stride


class Count(NamedTuple):
    out: Pointer


def count_up(job: Count, start: Value, stop: Value) -> None:
    for span in spans(stop - start, job.out.element.lanes, start=start):
        job.out[span] = iota(span.lanes, I64) + span.at
