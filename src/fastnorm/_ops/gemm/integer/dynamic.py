"""ONNX's DynamicQuantizeLinear: one scale and one zero point for a whole array, and the bytes that they give."""

from typing import NamedTuple

from fastnorm._simd.control import loop
from fastnorm._simd.element import FLOAT32
from fastnorm._simd.memory import Pointer, spans
from fastnorm._simd.shuffle import fold
from fastnorm._simd.value import F32, I8, I32, Int, Value, Var, constant, maximum, minimum, pairwise, select

SCALE, ZERO = range(2)  # the parameters
_TOP = 255.0
_ROUNDER = 1.5 * 2.0**23  # a sum with it has the nearest integer in its low bits
_SIGN = -(1 << 31)
_UNROLL = 4


def _nearest(x: Value, low: Value, high: Value) -> Value:
    """The nearest integer within the bounds, or the even one of two. NaN gives `low`."""
    return (minimum(maximum(low, x), high) + _ROUNDER).view(I32) - constant(_ROUNDER, F32).view(I32)


def steps_from_zero(x: Value, scale: Value, zero: Value) -> Value:
    """The byte of `x` less the zero point. It takes a true division: a product with the inverse rounds otherwise."""
    return _nearest(x / scale, -zero, _TOP - zero)


class Extremes(NamedTuple):
    x: Pointer
    size: Int
    part: Int
    out: Pointer  # int32 (part, 2): the bits of how far it reaches above zero, and below


def find_extremes(job: Extremes, start: Value, stop: Value) -> None:
    """A unit is a part. Floats are compared as integers, among which NaN is above infinity."""
    lanes = FLOAT32.lanes
    for index in loop(start, stop):
        first = index * job.part
        above, below = ([Var(constant(0, I32, lanes)) for _ in range(_UNROLL)] for _ in range(2))
        for span in spans(minimum(job.size - first, job.part), lanes, _UNROLL, first):
            bits = job.x[span].view(I32)
            above[span.turn].set(maximum(above[span.turn], bits))
            below[span.turn].set(maximum(below[span.turn], bits ^ _SIGN))
        for side, reaches in enumerate((above, below)):
            job.out[2 * index + side] = fold(pairwise(reaches, maximum), maximum)


class Range(NamedTuple):
    extremes: Pointer
    parts: Int
    out: Pointer


def choose_parameters(job: Range, start: Value, stop: Value) -> None:
    """There is one unit."""
    reaches = [Var(constant(0, I32)) for _ in range(2)]
    for index in loop(job.parts):
        for side, reach in enumerate(reaches):
            reach.set(maximum(reach, job.extremes[2 * index + side]))
    above, below = (reach.view(F32) for reach in reaches)
    scale = select(above + below == 0, 1, (above + below) / _TOP)
    job.out[SCALE] = scale
    job.out[ZERO] = _nearest(below / scale, constant(0, F32), constant(_TOP, F32)).to(F32)


class Bytes(NamedTuple):
    x: Pointer
    parameters: Pointer
    out: Pointer


def round_to_bytes(job: Bytes, start: Value, stop: Value) -> None:
    """A unit is an element."""
    scale, zero = job.parameters[SCALE], job.parameters[ZERO]
    for span in spans(stop - start, 2 * FLOAT32.lanes, start=start):
        job.out[span] = (steps_from_zero(job.x[span], scale, zero) + zero.to(I32)).to(I8)
