"""Quantising `x`, a block of a row at a time. A block becomes its scale, the start of its sums, and its bytes."""

from typing import NamedTuple

from fastnorm._ops.common.rows import Rows, gather
from fastnorm._ops.gemm.quantized.format import GROUP, PIECE
from fastnorm._simd.control import loop, when
from fastnorm._simd.dot import LARGEST_VALUE
from fastnorm._simd.element import BYTE, FLOAT32
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import fold, shuffle
from fastnorm._simd.value import (
    F32,
    I8,
    I32,
    Int,
    Value,
    Var,
    as_value,
    constant,
    fma,
    is_finite,
    maximum,
    minimum,
    select,
)

SCALE, START, VALUES = range(3)  # a block's words
_SMALLEST = 2.0**-118  # magnitude whose scale and its inverse are normal numbers
_ROUNDER = 1.5 * 2.0**23  # a sum with it has the nearest integer in its low bits


def block_words(block: Int) -> Int:
    return VALUES + block // GROUP


class Rounding(NamedTuple):
    x: Rows
    depth: Int
    block: Int
    blocks: Int
    zero: Int  # the weights' code for 0, whose products each sum starts by taking away
    limits_pairs: bool
    out: Pointer

    def scratch(self) -> list[Buffer]:
        return [Buffer(self.x.data.element, self.block)]


def _pair_sizes(x: Value) -> Value:
    """A quarter of the least bound for which each element, and the sum of each pair, rounds to at most 127."""
    quarter = x * 0.25  # whose sums cannot overflow
    neighbour = shuffle(quarter, quarter, (lane ^ 1 for lane in range(x.lanes)))
    # Two equal peaks become 63 each, and not 63.5, so that data of -1, 0 and 1 stays exact.
    pair = fma(minimum(abs(quarter), abs(neighbour)), 1 / 63, abs(quarter + neighbour))
    return maximum(abs(quarter).view(I32), abs(pair).view(I32))


def _round_block(job: Rounding, x: Pointer, out: Pointer) -> None:
    lanes = FLOAT32.lanes
    largest = Var(constant(0, I32, lanes))  # as integers, among which NaN is above infinity
    for at in loop(0, job.block, PIECE):
        sizes = _pair_sizes(x[Span(at, PIECE)]) if job.limits_pairs else abs(x[Span(at, PIECE)]).view(I32)
        largest.set(maximum(largest, fold(sizes, maximum, lanes)))
    peak = fold(largest, maximum).view(F32)
    unit = 0.25 if job.limits_pairs else 1.0
    bound = maximum(peak, _SMALLEST * unit)
    inverse, total = LARGEST_VALUE * unit / bound, Var(constant(0, I32, lanes))
    for at in loop(0, job.block, PIECE):
        integers = fma(x[Span(at, PIECE)], inverse, _ROUNDER).view(I32) - constant(_ROUNDER, F32).view(I32)
        (out + VALUES).view(BYTE)[Span(at, PIECE)] = integers.to(I8)
        total += fold(integers, lanes=lanes)
    scale = select(peak == 0, 0, bound * (1 / (LARGEST_VALUE * unit)))
    out.view(FLOAT32)[SCALE] = select(is_finite(peak), scale, float("nan"))
    out[START] = -fold(total) * as_value(job.zero).to(I32)


def round_rows(job: Rounding, start: Value, stop: Value, buffer: Pointer) -> None:
    """A unit is a row."""
    for index in loop(start, stop):
        row, step = job.x.data + job.x.walk.offset(index), job.x.step
        assert step is not None
        for block in loop(job.blocks):
            source, count = row + block * job.block * step, minimum(job.depth - block * job.block, job.block)
            is_whole = (count == job.block) & (step == 1)
            with when(~is_whole, likely=False):
                for at in loop(0, job.block, PIECE):
                    buffer[Span(at, PIECE)] = 0
                with when(count > 0):
                    gather(buffer, source, step, count)
            out = job.out + (index * job.blocks + block) * block_words(job.block)
            _round_block(job, source.where(is_whole, buffer), out)
