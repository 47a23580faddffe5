"""The layouts of a filter in panels: made anew in each call, or kept by a `PackedFilter`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.conv.channels.filters import (
    Gauging,
    Packing,
    Transforming,
    gauge_panels,
    pack_panels,
    transform_panels,
)
from fastnorm._ops.conv.channels.pixels import Strides
from fastnorm._ops.conv.channels.squares import FORMS
from fastnorm._ops.conv.error_bound import Gauge
from fastnorm._ops.conv.problem_plan import Problem, by_group
from fastnorm._ops.conv.taps_plan import Reach, Window, cropped
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import Input, Output
from fastnorm._runtime.tuning import ConvChannels
from fastnorm._simd.element import Element
from fastnorm._simd.shuffle import quad_lanes
from fastnorm._simd.value import ceil_div, round_up


class FilterLayout(NamedTuple):
    """All that a layout depends on besides the filter. The input's size is not among it."""

    element: Element  # the working type
    periods: tuple[int, ...]  # of the phases
    is_depthwise: bool
    form: int = 0  # of Winograd's method


class MissingLayoutError(Exception):
    """Asks a `PackedFilter` to make a layout of this many elements, and to call again."""

    def __init__(self, layout: FilterLayout, size: int) -> None:
        self.layout, self.size = layout, size


class KeptLayouts(NamedTuple):
    layouts: Sequence[FilterLayout]
    arrays: Sequence[Operand | None]


def _matrices(weight: Operand, groups: int, transposed: bool, layout: FilterLayout) -> Operand:
    """As (group, output channel, input channel, *taps), with the taps in the order of `Taps`."""
    weight = by_group(weight, groups, transposed)
    weight = cropped(weight, [Reach.whole(Window(size, 1, 1, 0), 1, transposed) for size in weight.shape[3:]])
    return weight.transpose([1, 0, 2, 3, 4, 5]) if layout.is_depthwise else weight


def _size(matrices: Operand, layout: FilterLayout) -> int:
    (groups, out_channels, *terms), (high, wide) = matrices.shape, FORMS[layout.form]
    per_column = math.prod(terms) // (high.taps_used * wide.taps_used) * high.points * wide.points
    gauge = len(Gauge._fields) if layout.form else 0
    return groups * round_up(out_channels, panel_width(layout.element)) * (per_column + gauge)


def gauges_of(transformed: Operand, groups: int, out_channels: int) -> Block:
    """The table that ends a transformed layout."""
    columns = groups * round_up(out_channels, panel_width(transformed.element))
    size = len(Gauge._fields) * columns
    return Block(transformed.view((size,), (1,), transformed.size - size).data, columns)


def _runs(matrices: Operand, layout: FilterLayout) -> tuple[int, int]:
    """The input channels whose k are contiguous in the weight, and the step from one k to the next."""
    if layout.periods != (1, 1, 1):
        return 0, 0
    if matrices.step(2) == 1:
        return matrices.shape[2], 1
    step = matrices.step(3)
    return (1, step) if step in (1, -1) and math.prod(matrices.shape[3:]) >= quad_lanes(layout.element.kind) else (0, 0)


def _pack(plan: Plan, matrices: Operand, layout: FilterLayout, out: Operand) -> None:
    (groups, out_channels, in_channels, *kernel), strides = matrices.shape, matrices.strides
    axes = tuple(Reach(size, 1, phases=period).taps for size, period in zip(kernel, layout.periods, strict=True))
    block = ceil_div(ConvChannels.PACKED_TERMS, math.prod(kernel))
    channels, runs = (out_channels, in_channels, block), _runs(matrices, layout)
    job = Packing(matrices.data, strides[0], Strides(*strides[1:]), axes, *channels, *runs, out.data)
    panels = groups * ceil_div(out_channels, panel_width(out.element))
    plan.run(pack_panels, job, panels * ceil_div(in_channels, job.block), out.size)


def _transform(plan: Plan, matrices: Operand, layout: FilterLayout, panels: Operand, out: Operand) -> None:
    (groups, out_channels, *terms), (high, wide) = matrices.shape, FORMS[layout.form]
    group_panels = ceil_div(out_channels, panel_width(out.element))
    each = math.prod(terms) // (high.taps_used * wide.taps_used)
    job = Transforming(panels.data, layout.form, group_panels, each, ConvChannels.TRANSFORMED_TERMS, out.data)
    plan.run(transform_panels, job, groups * group_panels * ceil_div(each, job.block), out.size)
    gauging = Gauging(panels.data, terms[0], math.prod(terms[1:]), each, gauges_of(out, groups, out_channels))
    plan.run(gauge_panels, gauging, groups * group_panels, panels.size // 2)


def laid_out(plan: Plan, problem: Problem, layout: FilterLayout, kept: KeptLayouts | None) -> list[Operand]:
    """The filter's panels, and then for Winograd's method their transform."""
    matrices = _matrices(problem.weight, problem.groups, problem.transposed, layout)
    layouts = list(dict.fromkeys([layout._replace(form=0), layout]))
    if kept:
        found = dict(zip(kept.layouts, kept.arrays, strict=False))
        for each in layouts:
            if each not in found:
                raise MissingLayoutError(each, int(_size(matrices, each)))
        return list(filter(None, map(found.get, layouts)))
    results = [plan.temporary((_size(matrices, each),), layout.element) for each in layouts]
    _pack(plan, matrices, layout, results[0])
    if layout.form:
        _transform(plan, matrices, layout, *results)
    return results


def plan_layout(
    plan: Plan, weight: Input, out: Output, *, groups: int, transposed: bool, layout: FilterLayout
) -> Operand:
    assert out is not None
    while weight.ndim < 5:
        weight = weight.expand(2)
    matrices = _matrices(weight, groups, transposed, layout)
    panels = plan.temporary((_size(matrices, layout._replace(form=0)),), layout.element) if layout.form else out
    _pack(plan, matrices, layout, panels)
    if layout.form:
        _transform(plan, matrices, layout, panels, out)
    return out
