"""Quantising the rows of `x`. A block becomes its scale, the start of its sums, its total and its bytes."""

from typing import NamedTuple

from fastnorm._ops.common.rows import Rows, gather
from fastnorm._ops.gemm.quantized.format import GROUP, PIECE
from fastnorm._simd.control import loop, when
from fastnorm._simd.dot import LARGEST_VALUE
from fastnorm._simd.element import BYTE, FLOAT32
from fastnorm._simd.memory import Pointer, Span, advance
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

SCALE, START, TOTAL, VALUES = range(4)  # a block's words
_SMALLEST = 2.0**-118  # magnitude whose scale and its inverse are normal numbers
_ROUNDER = 1.5 * 2.0**23  # a sum with it has the nearest integer in its low bits


def block_words(block: Int) -> Int:
    return VALUES + block // GROUP


class Rounding(NamedTuple):
    x: Rows
    depth: Int
    block: Int
    blocks: Int
    shared: Int  # the elements that have one scale: whole blocks
    zero: Int  # the weights' code for 0, whose products each sum starts by taking away
    in_halves: Int  # the start is that of a `ShortDot`
    limits_pairs: bool
    is_narrow: bool  # a block is half a piece
    out: Pointer

    @property
    def piece(self) -> int:
        return PIECE >> self.is_narrow

    def scratch(self) -> list[Buffer]:
        return [Buffer(self.x.data.element, self.shared)]


def _pair_sizes(x: Value) -> Value:
    """A quarter of the least bound for which each element, and the sum of each pair, rounds to at most 127."""
    quarter = x * 0.25  # whose sums cannot overflow
    neighbour = shuffle(quarter, quarter, (lane ^ 1 for lane in range(x.lanes)))
    # Two equal peaks become 63 each, and not 63.5, so that data of -1, 0 and 1 stays exact.
    pair = fma(minimum(abs(quarter), abs(neighbour)), 1 / 63, abs(quarter + neighbour))
    return maximum(abs(quarter).view(I32), abs(pair).view(I32))


def _peak(job: Rounding, x: Pointer) -> Value:
    lanes = FLOAT32.lanes
    largest = Var(constant(0, I32, lanes))  # as integers, among which NaN is above infinity
    for at in loop(0, job.shared, job.piece):
        piece = x[Span(at, job.piece)]
        sizes = _pair_sizes(piece) if job.limits_pairs else abs(piece).view(I32)
        largest.set(maximum(largest, fold(sizes, maximum, lanes)))
    return fold(largest, maximum).view(F32)


def _round_blocks(job: Rounding, x: Pointer, out: Pointer) -> None:
    """Those that share a scale."""
    peak, unit, lanes = _peak(job, x), 0.25 if job.limits_pairs else 1.0, FLOAT32.lanes
    bound = maximum(peak, _SMALLEST * unit)
    inverse, scale = LARGEST_VALUE * unit / bound, select(peak == 0, 0, bound * (1 / (LARGEST_VALUE * unit)))
    address = Var(out.address)
    for first in loop(0, job.shared, job.block):
        words, total = advance(address, out.element, block_words(job.block)), Var(constant(0, I32, lanes))
        for at in loop(0, job.block, job.piece):
            rounded = fma(x[Span(first + at, job.piece)], inverse, _ROUNDER)
            integers = rounded.view(I32) - constant(_ROUNDER, F32).view(I32)
            (words + VALUES).view(BYTE)[Span(at, job.piece)] = integers.to(I8)
            total += fold(integers, lanes=lanes)
        group = fold(total, lanes=GROUP)
        low, high = (group.lane(half) + group.lane(half + 1) for half in (0, 2))
        factor = -as_value(job.zero).to(I32)
        words.view(FLOAT32)[SCALE] = select(is_finite(peak), scale, float("nan"))
        words.view(FLOAT32)[TOTAL] = (low + high).to(F32)
        words[START] = select(job.in_halves != 0, low * factor & 0xFFFF | high * factor << 16, (low + high) * factor)


def round_rows(job: Rounding, start: Value, stop: Value, buffer: Pointer) -> None:
    """A unit is a row."""
    words = job.shared // job.block * block_words(job.block)
    address = Var((job.out + start * job.blocks * block_words(job.block)).address)
    for index in loop(start, stop):
        row, step = job.x.data + job.x.walk.offset(index), job.x.step
        assert step is not None
        for first in loop(0, job.blocks * job.block, job.shared):
            source, count = row + first * step, minimum(job.depth - first, job.shared)
            is_whole = (count == job.shared) & (step == 1)
            with when(~is_whole, likely=False):
                for at in loop(0, job.shared, job.piece):
                    buffer[Span(at, job.piece)] = 0
                with when(count > 0):
                    gather(buffer, source, step, count)
            _round_blocks(job, source.where(is_whole, buffer), advance(address, job.out.element, words))
