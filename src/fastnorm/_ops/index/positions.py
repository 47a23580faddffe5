"""Listing the true elements of a mask, in two launches. A unit is one part of the mask."""

from typing import NamedTuple

from fastnorm._simd.control import blocks, loop, repeat_while, when
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.shuffle import fold
from fastnorm._simd.value import I8, I16, I64, Int, Value, Var, constant, minimum

_MOST_IN_BYTE = 255


class Nonzero(NamedTuple):
    mask: Pointer
    length: Int
    part: Int
    counts: Pointer  # of each part
    parts: Int
    out: Pointer
    total: Pointer

    def bounds(self, unit: Value) -> tuple[Value, Value]:
        return minimum(unit * self.part, self.length), minimum((unit + 1) * self.part, self.length)


def count_true(job: Nonzero, start: Value, stop: Value) -> None:
    lanes = job.mask.element.lanes
    for unit in loop(start, stop):
        (first, end), count = job.bounds(unit), Var(0)
        whole = first + ((end - first) & -lanes)
        for block, length in blocks(first, whole, _MOST_IN_BYTE * lanes):
            tallies = Var(constant(0, I8, lanes))
            for at in loop(block, block + length, lanes):
                tallies += (job.mask[Span(at, lanes)] != 0).to(I8)
            count += fold(tallies.to(I16)).to(I64)
        for at in loop(whole, end):
            count += (job.mask[at] != 0).to(I64)
        job.counts[unit] = count


def list_true(job: Nonzero, start: Value, stop: Value) -> None:
    for unit in loop(start, stop):
        (first, end), listed = job.bounds(unit), Var(0)
        for earlier in loop(unit):
            listed += job.counts[earlier]
        at, full = Var(first), listed + job.counts[unit]
        # Every position is written, and only a true one kept: a branch on the mask would often be mispredicted.
        with repeat_while(lambda: (listed < full) & (at < end)):
            job.out[listed] = at
            listed += (job.mask[at] != 0).to(I64)
            at += 1
        with when(unit == job.parts - 1):
            job.total[0] = full
