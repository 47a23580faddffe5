"""Planning a sum over any axes, for the reductions and for the gradients that end in one.

Parts follow from the summed length alone, so that the bits follow neither the threads nor the other axes.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from fastnorm._ops.common.copy_plan import copy, zero
from fastnorm._ops.common.layout_plan import rows_of, walk
from fastnorm._ops.common.lines import BAND
from fastnorm._ops.common.rows import PIECE, Rows
from fastnorm._ops.common.sites import Grid
from fastnorm._ops.common.split_plan import SplitSum
from fastnorm._ops.reduce.sums import (
    ShortSum,
    Sum,
    SumAlong,
    SumDown,
    TinySum,
    sum_along,
    sum_down,
    sum_short_rows,
    sum_tiny_rows,
)
from fastnorm._plan.blocks import even_block
from fastnorm._plan.operand import Operand, contiguous_strides, merge_axes
from fastnorm._plan.plan import Plan, memory_cycles, planned
from fastnorm._plan.size import choose, flag, floor_power, larger, smaller
from fastnorm._runtime.tuning import PAGE_BYTES, Sums
from fastnorm._simd.element import FLOAT64
from fastnorm._simd.memory import Pointer
from fastnorm._simd.value import ceil_div


class _Axis(NamedTuple):
    size: int
    stride: int
    out_stride: int  # 0 for a summed axis


def sum_into(plan: Plan, x: Operand, axes: Collection[int], out: Operand, divisor: int = 1) -> None:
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
        if _has_short_rows(layout):
            planner = _sum_short_rows
        else:
            planner = _sum_along if layout[-1].out_stride == 0 and layout[-1].size >= Sums.SHORT else _sum_down
        planner(plan, x, layout, out, divisor)


def _in_memory_order(x: Operand, out: Operand) -> tuple[Operand, list[_Axis]]:
    """A summed axis runs forwards."""
    axes = list(map(_Axis, x.shape, x.strides, out.strides))
    skip = sum((axis.size - 1) * smaller(axis.stride, 0) for axis in axes if not axis.out_stride)
    axes = [axis if axis.out_stride else axis._replace(stride=abs(axis.stride)) for axis in axes if axis.size != 1]
    axes.sort(key=lambda axis: (axis.stride != 0, -abs(axis.stride)))
    return x.view((), (), skip), [_Axis(*axis) for axis in merge_axes(*zip(*axes, strict=True))]


def _summed_rows(axes: list[_Axis]) -> int:
    return math.prod(axis.size for axis in axes if not axis.out_stride)


def _outers(axes: list[_Axis]) -> int:
    return math.prod(axis.size for axis in axes if axis.out_stride)


def _shrinkage(x: Operand, divisor: int) -> int:
    return floor_power(2 * divisor - 1) if x.element is FLOAT64 else 1


def _job(
    x: Operand, outer_axes: list[_Axis], row: _Axis, out: Operand, divisor: int, part: int, partials: Pointer
) -> Sum:
    summed, kept = ([axis for axis in outer_axes if bool(axis.out_stride) == is_kept] for is_kept in (False, True))
    return Sum(
        x=Rows(x.data, walk([axis.size for axis in summed], [axis.stride for axis in summed]), row.stride),
        outer=walk([axis.size for axis in kept], [axis.stride for axis in kept]),
        rows=_summed_rows(outer_axes),
        width=row.size,
        part=part,
        shrinkage=_shrinkage(x, divisor),
        divisor=divisor,
        out=out.data,
        partials=partials,
        part_stride=out.size,
        out_walk=walk([axis.size for axis in kept], [axis.out_stride for axis in kept]),
    )


def _cycles(x: Operand, outer_axes: list[_Axis], row: _Axis, units: int) -> int:
    elements = math.prod(axis.size for axis in outer_axes) * row.size
    return memory_cycles(elements * x.element.size) + elements * (row.stride != 1) + Sums.CYCLES_PER_UNIT * units


def _is_tiny(layout: list[_Axis]) -> bool:
    return len(layout) <= 2 and layout[-1].stride == 1 and layout[-1].size <= Sums.TINY


def _has_short_rows(layout: list[_Axis]) -> bool:
    """Whether only the innermost axis is summed, and the others are in the order of the result."""
    *kept, row = layout
    is_short = row.out_stride == 0 and (_is_tiny(layout) or Sums.SHORTEST_IN_BAND <= row.size <= Sums.LONGEST_IN_BAND)
    return is_short and tuple(axis.out_stride for axis in kept) == contiguous_strides([axis.size for axis in kept])


def _sum_short_rows(plan: Plan, x: Operand, layout: list[_Axis], out: Operand, divisor: int) -> None:
    x, units = x.view((axis.size for axis in layout), (axis.stride for axis in layout)), ceil_div(out.size, BAND)
    if _is_tiny(layout):
        tiny = TinySum(x.data, out.size, x.strides[0], x.shape[-1], divisor, out.data)
        plan.run(sum_tiny_rows, tiny, units, memory_cycles(x.nbytes) + Sums.CYCLES_PER_BAND // 4 * units)
        return
    job = ShortSum(Grid(x.shape[-1], rows=out.size), rows_of(x), divisor, out.data)
    plan.run(sum_short_rows, job, units, memory_cycles(x.nbytes) + Sums.CYCLES_PER_BAND * units)


def _sum_along(plan: Plan, x: Operand, layout: list[_Axis], out: Operand, divisor: int) -> None:
    (*outer_axes, row), length = layout, _summed_rows(layout)
    split = SplitSum(plan, length, length // Sums.PART_ELEMENTS, PIECE)
    job = _job(x, outer_axes, row, out, divisor, split.part, split.partials_if_split(out, FLOAT64))
    units = out.size * split.parts
    plan.run(sum_along, SumAlong(job), units, _cycles(x, outer_axes, row, units))
    split.merge(divisor, _shrinkage(x, divisor))


def _joins(period: int, count: int) -> bool:
    """Rows that fill vectors by themselves must be many, to repay folding the joined sums."""
    return (period < Sums.SHORT // 2) | (period < Sums.FOLDED // 2) & (count >= Sums.MANY_ROWS)


def _repeats(period: int, count: int) -> int:
    """How many of `count` short rows, which lie end to end, are read as one."""
    repeats = larger(1, smaller(Sums.FOLDED // period, count // Sums.TREE))
    return repeats - repeats % 16 * (repeats > 16)


def _has_few_rows(job: Sum, row: _Axis, size: int) -> bool:
    if (job.x.walk.inner_axes, row.stride, row.out_stride, job.shrinkage) != (0, 1, 1, 1):
        return False
    is_crowded = planned(job.x.walk.stride) * size % (PAGE_BYTES // 2) == 0  # in a few sets of the cache
    return planned(job.rows) <= choose(is_crowded, Sums.TREE, Sums.FEW_ROWS)


def _sum_down(plan: Plan, x: Operand, layout: list[_Axis], out: Operand, divisor: int) -> None:
    step = layout[-1].stride
    group = 1 if layout[-1].out_stride else layout.pop().size
    columns = layout.pop() if layout and layout[-1].out_stride and layout[-1].stride == group * step else _Axis(1, 0, 1)
    period, repeats, rest = columns.size * group, 1, 0
    if layout and not layout[-1].out_stride and layout[-1].stride == period * step and _joins(period, layout[-1].size):
        count = layout.pop().size
        repeats = _repeats(period, count)
        layout.append(_Axis(count // repeats, repeats * period * step, 0))
        rest = count % repeats

    def run(start: Operand, outer_axes: list[_Axis], repeats: int, part: int, partials: Pointer) -> None:
        row = _Axis(period * repeats, step, columns.out_stride)
        block = smaller(even_block(row.size, Sums.BLOCK, 16 * group), row.size)
        whole = _job(start, outer_axes, row, out, divisor, part, partials)
        is_few = (repeats, group, rest) == (1, 1, 0) and _has_few_rows(whole, row, x.element.size)
        job = SumDown(whole, row.out_stride, block, repeats, group, flag(is_few))
        units = _outers(outer_axes) * ceil_div(_summed_rows(outer_axes), part) * ceil_div(row.size, block)
        plan.run(sum_down, job, units, _cycles(x, outer_axes, row, units) + _outers(outer_axes) * row.size // 2)

    split = SplitSum(plan, _summed_rows(layout), _summed_rows(layout) // Sums.PART_ROWS, Sums.TREE)
    if rest:  # short rows that fill no joined one make further parts
        rest_axes = [*layout[:-1], _Axis(rest, period * step, 0)]
        partials = split.partials(out, FLOAT64, further=ceil_div(_summed_rows(rest_axes), split.part))
        run(x, layout, repeats, split.part, partials.data)
        further = partials.view((), (), split.parts * out.size)
        run(x.view((), (), layout[-1].size * layout[-1].stride), rest_axes, 1, split.part, further.data)
    else:
        run(x, layout, repeats, split.part, split.partials_if_split(out, FLOAT64))
    split.merge(divisor, _shrinkage(x, divisor))
