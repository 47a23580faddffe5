"""Lowering convolutions, whose constant filters are laid out once."""

from collections.abc import Callable
from typing import TypeVar

from fastnorm._graph import weights
from fastnorm._graph.ir import Node
from fastnorm._graph.placement import Placement, channels_last
from fastnorm._ops.conv.channels.expansion_plan import ExpandedMethod, expansion_of
from fastnorm._ops.conv.channels.filter_plan import FilterLayout, KeptLayouts, MissingLayoutError
from fastnorm._ops.conv.geometry import Options
from fastnorm._ops.conv.method_plan import convolve
from fastnorm._ops.conv.plan import problem_of
from fastnorm._plan.operand import Operand, contiguous_strides

_Planned = TypeVar("_Planned")


def _with_layouts(at: Placement, weight: Node, options: Options, plan: Callable[[KeptLayouts], _Planned]) -> _Planned:
    """Plan again with each layout that the planner asks for."""
    assert weight.constant
    kept, wanted = weights.Filter(weight.constant, options.groups, options.transposed), list[FilterLayout]()
    while True:
        try:
            planned = plan(KeptLayouts(wanted, [at.plan.fixed(kept.layouts[layout]) for layout in wanted]))
        except MissingLayoutError as missing:
            wanted.append(missing.layout)
            if missing.layout not in kept.layouts:
                kept.add(missing.layout, missing.size)
        else:
            kept.surrender()
            return planned


def _result(at: Placement, node: Node) -> Operand:
    return at.new(node, channels_last(node.ndim), any_order=True, has_gaps=True)


def _conv(at: Placement, node: Node) -> Operand:
    (x, weight, bias, residual), out, options = node.inputs, _result(at, node), node.attrs["options"]
    problem = problem_of(at[x], at[weight], at.optional(bias), at.optional(residual), out, **node.attrs)
    if weight.constant:
        _with_layouts(at, weight, options, lambda kept: convolve(at.plan, problem, options.may_transform, kept))
    else:
        convolve(at.plan, problem, options.may_transform)
    return out


def _expanded_conv(at: Placement, node: Node) -> Operand:
    (x, weight, bias, residual, first_weight, first_bias), out = node.inputs, _result(at, node)
    attrs, shape = node.attrs, (x.shape[0], node.shape[1], *x.shape[2:])
    between = Operand.null(out.element).view(shape, contiguous_strides(shape, channels_last(x.ndim)))
    first = problem_of(at[x], at[first_weight], at.optional(first_bias), None, between, *attrs["first"])
    expansion = _with_layouts(at, first_weight, attrs["first"][0], lambda kept: expansion_of(at.plan, first, kept))
    rest = at.optional(bias), at.optional(residual), out, attrs["options"], attrs["activation"]
    method = ExpandedMethod(problem_of(between, at[weight], *rest), expansion, x.shape[1])
    _with_layouts(at, weight, attrs["options"], lambda kept: method.run(at.plan, kept))
    return out


CONVOLUTIONS = {"conv": _conv, "expanded_conv": _expanded_conv}
