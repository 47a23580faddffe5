"""The planners of pooling. Vectors run along whichever of the channels and the width is contiguous."""

import math
from collections.abc import Sequence
from typing import Any

from fastnorm._ops.common.copy_plan import contiguous, dense
from fastnorm._ops.common.layout_plan import walk_of
from fastnorm._ops.pool.backward import Spread, spread_channels, spread_rows
from fastnorm._ops.pool.forward import Pool, pool_channels, pool_rows, pool_wide_windows
from fastnorm._ops.pool.geometry import Options, geometry
from fastnorm._ops.pool.reductions import Average, Maximum, Reduction, Winner
from fastnorm._ops.pool.windows import LONGEST_HOP, TILE, Axis, Cut, Volume
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._plan.blocks import even_block
from fastnorm._plan.operand import Operand, Shape, result_axes
from fastnorm._plan.plan import Plan, memory_cycles, planned
from fastnorm._plan.roles import Input, Output, Sizes
from fastnorm._plan.size import larger, smaller
from fastnorm._runtime import tuning
from fastnorm._simd.element import UINT32
from fastnorm._simd.function import Kernel
from fastnorm._simd.value import ceil_div

_UNPOOLED = Axis(length=1, windows=1, taps=1, hop=1, padding=0, counted=0)


def _is_global(axes: Sequence[Axis]) -> bool:
    """Whether one window covers the input exactly."""
    return not any(axis.padding for axis in axes) and not sum(abs(planned(axis.length - axis.taps)) for axis in axes)


class _Pooling:
    """The launches of one call. Its operands have five axes, the last of which is contiguous."""

    def __init__(self, plan: Plan, axes: Sequence[Axis], lead: Operand, *others: Operand) -> None:
        """The arrays have the input's shape, and `lead` decides where the vectors run."""
        self.plan, self.element = plan, lead.element
        self.is_channels_last = bool((lead.shape[1] > 1) & (lead.strides[1] == 1))
        self.is_flat = _is_global(axes) and all(each.step(2) is not None for each in (lead, *others))
        if self.is_flat:  # as one long row
            taps = math.prod(planned(axis.taps) for axis in axes)
            axes = [_UNPOOLED._replace(length=taps, taps=taps)]
        depth, height, width = [_UNPOOLED] * (3 - len(axes)) + list(axes)
        self.axes = depth, height, width

    def arranged(self, operand: Operand) -> Operand:
        if self.is_flat:
            operand = operand.view(
                (*operand.shape[:2], math.prod(operand.shape[2:])), (*operand.strides[:2], operand.step(2) or 0)
            )
        while operand.ndim < 5:
            operand = operand.expand(2)
        return operand.transpose((0, 2, 3, 4, 1)) if self.is_channels_last else operand

    def source(self, operand: Operand) -> Operand:
        """A kernel tells from the first and last of some rows whether all lie well within the array: none runs back."""
        operand = self.arranged(operand)
        is_usable = operand.step(-1) == 1 and smaller(*operand.strides) >= 0
        return operand if is_usable else contiguous(self.plan, operand)

    def target(self, operand: Operand) -> Operand:
        operand = self.arranged(operand)
        return operand if operand.step(-1) == 1 else dense(self.plan, operand)

    def pool(self, reduction: type[Reduction], x: Operand, out: Operand) -> None:
        width = self.axes[2]
        is_wide = (width.windows == 1) | (width.hop > 2) & (width.taps >= tuning.Pool.WIDE) | (width.hop > LONGEST_HOP)
        kernel = pool_channels if self.is_channels_last else pool_wide_windows if is_wide else pool_rows
        job = Pool(reduction, self._volume(x), self._volume(out), self.axes, self._cut(out))
        self._run(kernel, job, out, x.nbytes + out.nbytes, out.size)

    def spread(self, dy: Operand, winners: Operand | None, dx: Operand) -> None:
        dy = contiguous(self.plan, self.arranged(dy), dx.element)
        job = Spread(self._volume(dy), winners.data if winners else None, self._volume(dx), self.axes, self._cut(dx))
        self._run(spread_channels if self.is_channels_last else spread_rows, job, dx, dx.nbytes + dy.nbytes, dy.size)

    def _sides(self, numbers: Shape) -> tuple[int, int, int]:
        depth, height, width = numbers[1:4] if self.is_channels_last else numbers[2:]
        return depth, height, width

    def _volume(self, operand: Operand) -> Volume:
        items = walk_of(operand, 0, 1 if self.is_channels_last else 2)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(operand.shape, operand.strides, strict=True))
        return Volume(operand.data, items, self._sides(operand.strides), extent)

    def _cut(self, out: Operand) -> Cut:
        sides, lanes = self._sides(out.shape), self.element.lanes
        if not self.is_channels_last:
            return Cut(math.prod(out.shape[:2]), TILE, sides, even_block(sides[2], tuning.Pool.BLOCK // TILE, lanes))
        chunk = even_block(out.shape[-1], tuning.Pool.CHANNELS, TILE * lanes)
        return Cut(out.shape[-1], chunk, sides, even_block(sides[2], larger(tuning.Pool.BLOCK // chunk, 1)))

    def _run(self, kernel: Kernel, job: Pool | Spread, out: Operand, nbytes: int, windows: int) -> None:
        channels, chunk, (depth, height, width), block = job.cut
        groups = ceil_div(channels, chunk) * (out.shape[0] if self.is_channels_last else 1)
        vectors = windows * math.prod(planned(axis.taps) for axis in self.axes) // self.element.lanes
        cycles = memory_cycles(nbytes) + tuning.Pool.CYCLES_PER_TAP * vectors
        self.plan.run(kernel, job, groups * depth * height * ceil_div(width, block), cycles)


def plan_pool(plan: Plan, x: Input, out: Output, *, average: bool, options: Options, order: Any) -> Operand:
    axes, shape = geometry("x has shape", x.shape, options)
    y = plan.result("out", out, shape, x.element, result_axes(order, x))
    if x.size == 0:
        return y
    if average and _is_global(axes):
        sum_into(plan, x, range(2, x.ndim), dense(plan, y), math.prod(x.shape[2:]))
    else:
        pooling = _Pooling(plan, axes, x)
        pooling.pool(Average if average else Maximum, pooling.source(x), pooling.target(y))
    return y


def _windows_of(dy: Operand, name: str, shape: Shape, options: Options) -> list[Axis]:
    axes, pooled = geometry(name, shape, options)
    if dy.shape != pooled:
        raise ValueError(f"dy has shape {dy.shape}, expected {pooled}")
    return axes


def plan_max_pool_backward(plan: Plan, dy: Input, x: Input, out: Output, *, options: Options, order: Any) -> Operand:
    axes = _windows_of(dy, "x has shape", x.shape, options)
    dx = plan.result("out", out, x.shape, x.element, result_axes(order, x))
    if x.size:
        pooling = _Pooling(plan, axes, x, dx)
        winners = plan.temporary(pooling.arranged(dy).shape, UINT32)
        pooling.pool(Winner, pooling.source(x), winners)
        plan.in_place.add((dx.base, x.base))  # x has been read by now
        pooling.spread(dy, winners, pooling.target(dx))
    return dx


def plan_avg_pool_backward(
    plan: Plan, dy: Input, shape: Sizes, out: Output, *, options: Options, order: Any
) -> Operand:
    axes = _windows_of(dy, "shape is", shape, options)
    dx = plan.result("out", out, shape, dy.element, result_axes(order, dy))
    if dx.size:
        pooling = _Pooling(plan, axes, dx)
        pooling.spread(dy, None, pooling.target(dx))
    return dx
