"""Planning a sum over any axes, for the reductions and for the gradients that end in one."""

import math
from collections.abc import Collection

from fastnorm._ops.common.copy_plan import copy, gather_bytes, zero
from fastnorm._ops.common.layout_plan import rows_of, walk
from fastnorm._ops.common.lines import BAND
from fastnorm._ops.common.rows import Rows
from fastnorm._ops.common.sites import Grid, spare_size
from fastnorm._ops.reduce import sums
from fastnorm._ops.reduce.sums import PIECE, SLACK, TREE, ShortSum, Sum
from fastnorm._plan.operand import Operand, Shape, contiguous_strides, merge_axes
from fastnorm._plan.plan import Plan, memory_cycles
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.memory import scratch_bytes
from fastnorm._simd.value import ceil_div, round_up

# Chunks follow from the summed length alone, so that the bits follow neither the threads nor the other axes.
_CHUNK_ELEMENTS = 1 << 15
_CHUNK_ROWS = 256
_MOST_CHUNKS = 64
_SHORT = 32  # an innermost axis under this length does not fill vectors on its own
_BANDED = range(5, 4097)  # the lengths of rows that are best summed a few side by side
_FOLDED = 256  # the width to which short rows are joined
_BLOCK = 1024  # float64 sums that stay in the first-level cache


def sum_into(plan: Plan, x: Operand, axes: Collection[int], out: Operand, divisor: float = 1.0) -> None:
    """out = x.sum(axes) / divisor. `out` is contiguous, of any float type."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    out = out.view(x.shape[axis] for axis in kept)
    if x.size == 0:
        zero(plan, out, divisor)
    elif x.size == out.size:
        copy(plan, x.transpose(kept), out, divisor)
    else:
        for axis in sorted(axes):
            out = out.expand(axis)
        x, layout = _in_memory_order(x, out)
        width, _, out_step = layout[-1]
        if _has_short_rows(layout):
            planner = _sum_short_rows
        else:
            planner = _sum_along if out_step == 0 and width >= _SHORT else _sum_down
        planner(plan, x, layout, out, divisor)


def _in_memory_order(x: Operand, out: Operand) -> tuple[Operand, list[Shape]]:
    """The axes as (size, stride in x, stride in out), the last being 0 for a summed one, which runs forwards."""
    axes = list(zip(x.shape, x.strides, out.strides, strict=True))
    skip = sum((size - 1) * stride for size, stride, out_stride in axes if stride < 0 == out_stride)
    axes = [(size, stride if out_stride else abs(stride), out_stride) for size, stride, out_stride in axes]
    axes.sort(key=lambda axis: -abs(axis[1]) or -math.inf)
    return x.view((), (), skip), merge_axes(*zip(*axes, strict=True))


def _job(x: Operand, outer_axes: list[Shape], width: int, step: int, out: Operand, divisor: float) -> Sum:
    summed, kept = ([axis for axis in outer_axes if bool(axis[2]) == is_kept] for is_kept in (False, True))
    sizes, strides, out_strides = ([axis[field] for axis in kept] for field in range(3))
    rows = Rows(x, walk([axis[0] for axis in summed], [axis[1] for axis in summed]), step)
    scale = 2.0 ** -math.ceil(math.log2(divisor)) if x.element is FLOAT64 else 1.0
    count = math.prod(axis[0] for axis in summed)
    shares = Operand.null(FLOAT64)
    outer, out_walk = walk(sizes, strides), walk(sizes, out_strides)
    return Sum(rows, outer, math.prod(sizes), count, width, 0, scale, divisor * scale, out, shares, out.size, out_walk)


def _chunk(length: int, least: int, multiple: int) -> int:
    return round_up(ceil_div(length, max(1, min(length // least, _MOST_CHUNKS))), multiple)


def _cycles(job: Sum, units: int) -> int:
    elements = job.outers * job.rows * job.width
    return memory_cycles(elements * job.x.data.element.size) + elements * (job.x.step != 1) + 50 * units


def _has_short_rows(layout: list[Shape]) -> bool:
    """Whether only the innermost axis is summed, and the others are in the order of the result."""
    *kept, (width, _, out_step) = layout
    is_in_order = tuple(axis[2] for axis in kept) == contiguous_strides([axis[0] for axis in kept])
    return out_step == 0 and width in _BANDED and is_in_order


def _sum_short_rows(plan: Plan, x: Operand, layout: list[Shape], out: Operand, divisor: float) -> None:
    sizes, strides, _ = zip(*layout, strict=True)
    x, width, units = x.view(sizes, strides), sizes[-1], ceil_div(out.size, BAND)
    job = ShortSum(Grid(width, rows=out.size), rows_of(x), divisor, out)
    scratch = gather_bytes([job.x], BAND * width) + scratch_bytes((FLOAT64, spare_size(width)))
    plan.run(sums.sum_short_rows, job, units, memory_cycles(x.nbytes) + 40 * units, scratch)


def _sum_along(plan: Plan, x: Operand, layout: list[Shape], out: Operand, divisor: float) -> None:
    *outer_axes, (width, step, _) = layout
    job = _job(x, outer_axes, width, step, out, divisor)
    job = job._replace(chunk=_chunk(job.rows * width, _CHUNK_ELEMENTS, PIECE))
    chunks = ceil_div(job.rows * width, job.chunk)
    if chunks > 1:
        job = job._replace(shares=plan.temporary((chunks, out.size), FLOAT64))
    units = job.outers * chunks
    plan.run(sums.sum_along, job, units, _cycles(job, units), gather_bytes([job.x], PIECE))
    if chunks > 1:
        _add_shares(plan, job)


def _sum_down(plan: Plan, x: Operand, layout: list[Shape], out: Operand, divisor: float) -> None:
    group, step = 1, layout[-1][1]
    if layout[-1][2] == 0:
        group = layout.pop()[0]
    columns, out_step = 1, 1
    if layout and layout[-1][2] and layout[-1][1] == group * step:
        columns, _, out_step = layout.pop()
    period, repeats, rest = columns * group, 1, []
    if layout and layout[-1][2] == 0 and layout[-1][1] == period * step and period < _FOLDED // 2:
        count = layout.pop()[0]
        repeats = max(1, min(_FOLDED // period, count // TREE))
        repeats -= repeats % 16 * (repeats > 16)
        rest = [(count % repeats, period * step, 0)] * (count % repeats > 0)
        layout.append((count // repeats, repeats * period * step, 0))

    def job_for(start: Operand, outer_axes: list[Shape], repeats: int) -> Sum:
        job = _job(start, outer_axes, period * repeats, step, out, divisor)
        block = ceil_div(job.width, ceil_div(job.width, _BLOCK))
        return job._replace(
            chunk=_chunk(job.rows, _CHUNK_ROWS, TREE),
            out_step=out_step,
            block=min(round_up(block, 16 * group), job.width),
            repeats=repeats,
            group=group,
        )

    jobs = [job_for(x, layout, repeats)]
    if rest:
        jobs.append(job_for(x.view((), (), layout[-1][0] * layout[-1][1]), layout[:-1] + rest, 1))
    chunks = [ceil_div(job.rows, job.chunk) for job in jobs]
    shares = plan.temporary((sum(chunks), out.size), FLOAT64) if sum(chunks) > 1 else None
    for index, job in enumerate(jobs):
        part = job._replace(shares=shares.view((), (), sum(chunks[:index]) * out.size)) if shares else job
        units = job.outers * chunks[index] * ceil_div(job.width, job.block)
        scratch = scratch_bytes(*[(FLOAT64, job.block + SLACK)] * 2) + gather_bytes([job.x], TREE * job.block)
        plan.run(sums.sum_down, part, units, _cycles(job, units) + job.outers * job.width // 2, scratch)
    if shares:
        _add_shares(plan, jobs[0]._replace(shares=shares))


def _add_shares(plan: Plan, job: Sum) -> None:
    chunks, size = job.shares.shape
    last = _job(job.shares, [(chunks, size, 0)], size, 1, job.out, 1.0)
    last = last._replace(chunk=chunks, divisor=job.divisor, block=min(size, _BLOCK))
    units = ceil_div(size, last.block)
    plan.run(sums.sum_down, last, units, _cycles(last, units), scratch_bytes(*[(FLOAT64, last.block + SLACK)] * 2))
