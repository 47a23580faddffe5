"""Merging what the parts of the keys left for each query, in order: its sums, then its peak and its total."""

from typing import NamedTuple

from fastnorm._ops.attention.careful import attend_carefully, careful_scratch, doubt
from fastnorm._ops.attention.heads import HIDDEN, Attention, store_logsumexp
from fastnorm._ops.common.matrices import Block
from fastnorm._ops.common.rows import fill
from fastnorm._ops.softmax.forward import reciprocal
from fastnorm._simd.control import loop, when
from fastnorm._simd.element import Element
from fastnorm._simd.math import exp_nonpositive
from fastnorm._simd.memory import Pointer, Span, padded, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import any_lane
from fastnorm._simd.value import Int, Value, Var, constant, fma, maximum


def partial_size(width: Int, wide: Element) -> Int:
    return padded(width + 2, wide)


class Merging(NamedTuple):
    attention: Attention
    parts: Int
    group: Int  # heads whose queries lie together
    partials: Pointer  # (group of heads, part, query of the group, partial result)

    def scratch(self) -> list[Buffer]:
        job = self.attention
        return [Buffer(job.wide, partial_size(job.width, job.wide)), *careful_scratch(job)]


def merge_parts(merging: Merging, start: Value, stop: Value, sums: Pointer, *careful: Pointer) -> None:
    """A unit is one query of one head."""
    job, wide = merging.attention, merging.attention.wide
    parts, rows, size = merging.parts, merging.group * job.queries, partial_size(job.width, wide)
    for unit in loop(start, stop):
        group, row = divmod(unit, rows)
        partials = Block(merging.partials + (group * parts * rows + row) * size, rows * size)
        peak, total = Var(constant(HIDDEN, wide.kind)), Var(constant(0, wide.kind))
        for part in loop(parts):
            peak.set(maximum(peak, partials.at(part).data[job.width]))
        fill(sums, job.width)
        for part in loop(parts):
            part_sums = partials.at(part).data
            decay = exp_nonpositive(part_sums[job.width] - peak)
            total.set(fma(part_sums[job.width + 1], decay, total))
            for at in loop(0, job.width, wide.lanes):
                sums[Span(at, wide.lanes)] = fma(part_sums[Span(at, wide.lanes)], decay, sums[Span(at, wide.lanes)])
        head, query = divmod(unit, job.queries)
        with when(job.logsumexp.present):
            store_logsumexp(job, head, query, peak, total)
        out, witness = job.out.view(head).at(query).data, Var(constant(0, wide.kind, wide.lanes))
        for span in spans(job.width, wide.lanes):
            value = out[span] = sums[span] * reciprocal(total)
            witness += value * 0
        with when(any_lane(doubt(witness, total)), likely=False):
            attend_carefully(job, head, query, *careful)
