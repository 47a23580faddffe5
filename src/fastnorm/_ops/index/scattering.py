"""Updating slices at checked offsets. A unit is one strip of the slices that one owner has.

A slice's owner follows from its offset, so all updates of an element meet in one unit, in their order.
"""

from typing import NamedTuple

from fastnorm._ops.common.fault import Fault
from fastnorm._ops.common.rows import PIECE, Walk, pieces
from fastnorm._ops.index.offsets import is_clear
from fastnorm._ops.reduce.combining import combiner
from fastnorm._runtime import tuning
from fastnorm._simd.control import blocks, cases, loop, when
from fastnorm._simd.element import INDEX
from fastnorm._simd.memory import Pointer, Span, vectors_then_scalars
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import I64, Int, Value, Var, minimum

_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples spread evenly


class Slices(NamedTuple):
    """The rows of each slice of an array."""

    data: Pointer
    walk: Walk
    step: Int


class Scatter(NamedTuple):
    combine: str
    out: Slices
    offsets: Pointer
    updates: Slices
    update_walk: Walk  # from one slice to the next
    slices: Int
    size: Int  # of a slice
    width: Int  # of its rows
    strip: Int
    owners: Int
    fault: Fault

    def scratch(self) -> list[Buffer]:
        return [Buffer(INDEX, PIECE)]


def _select_owned(job: Scatter, owner: Value, first: Value, count: Value, owned: Pointer) -> Value:
    """List the owner's slices with no branch, and return their number."""
    listed = Var(0)
    for index in loop(first, first + count):
        share = job.offsets[index] // tuning.Indexing.OWNED * _GOLDEN & 0xFFFFFFFF
        owned[listed] = index
        listed += (share * job.owners >> 32 == owner).to(I64)
    return listed.get()


def _update(job: Scatter, out: Pointer, updates: Pointer, at: Int | Span) -> None:
    to, source = (at, at) if isinstance(at, Span) else (at * job.out.step, at * job.updates.step)
    out[to] = updates[source] if job.combine == "set" else combiner(job.combine, out.element)(out[to], updates[source])


def _update_strip(job: Scatter, out: Pointer, updates: Pointer, strip: Value) -> None:
    is_dense = (job.out.step == 1) & (job.updates.step == 1)
    for row, first, count in pieces(strip * job.strip, minimum((strip + 1) * job.strip, job.size), job.width, job.size):
        rows = out + job.out.walk.offset(row), updates + job.updates.walk.offset(row)
        for at in vectors_then_scalars(first, count, out.element.lanes, is_dense):
            _update(job, *rows, at)


def scatter_slices(job: Scatter, start: Value, stop: Value, owned: Pointer) -> None:
    with when(is_clear(job.fault)):
        for strip, owner in (divmod(unit, job.owners) for unit in loop(start, stop)):
            for first, count in blocks(0, job.slices, PIECE):
                listed = _select_owned(job, owner, first, count, owned)
                for is_single in cases(job.size == 1):
                    for index in (owned[entry] for entry in loop(listed)):
                        slices = job.out.data + job.offsets[index], job.updates.data + job.update_walk.offset(index)
                        _update(job, *slices, 0) if is_single else _update_strip(job, *slices, strip)
