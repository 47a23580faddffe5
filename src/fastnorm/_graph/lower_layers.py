"""Lowering the nodes that compute across elements, each by its family's planner."""

import math
from collections.abc import Callable, Sequence

from fastnorm._graph import weights
from fastnorm._graph.ir import Node
from fastnorm._graph.lower_convolutions import CONVOLUTIONS
from fastnorm._graph.placement import Placement, channels_last, order_of, part_of
from fastnorm._ops.attention.plan import Problem, attend
from fastnorm._ops.common.copy_plan import zero
from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.gemm.grouped_plan import plan_grouped_linear
from fastnorm._ops.gemm.integer import plan as integer
from fastnorm._ops.gemm.linear_plan import plan_linear, plan_quantized_linear
from fastnorm._ops.gemm.matmul_plan import plan_matmul
from fastnorm._ops.gemm.packed_weight import parts_of
from fastnorm._ops.norm.channel_plan import plan_channel_norm
from fastnorm._ops.norm.plan import plan_norm
from fastnorm._ops.pool.plan import plan_pool
from fastnorm._ops.recurrent.cells import CELLS
from fastnorm._ops.recurrent.plan import pack_recurrent, recur
from fastnorm._ops.reduce import fold_plan
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._ops.softmax.plan import plan_softmax
from fastnorm._plan.operand import Operand
from fastnorm._simd.value import ceil_div


def _linear(at: Placement, node: Node) -> Operand:
    x, weight, bias, residual = node.inputs
    rest, activation = (at.optional(bias), at.optional(residual), at.new(node)), node.attrs["activation"]
    if not weight.constant or not weight.constant.size:
        return plan_linear(at.plan, at[x], at[weight], *rest, packed_features=None, activation=activation)
    packed = weights.packed_weight(weight.constant)
    panels = at.plan.fixed(packed._panels)
    if packed._layout:
        return plan_quantized_linear(at.plan, at[x], panels, *rest, layout=packed._layout, activation=activation)
    return plan_linear(at.plan, at[x], panels, *rest, packed_features=packed.shape[0], activation=activation)


def _grouped_linear(at: Placement, node: Node) -> Operand:
    x, stack, ends = node.inputs
    (panels,), layout = parts_of(stack.constant.packed)
    arrays = at[x], at.plan.fixed(panels), at.contiguous(at[ends]), at.new(node)
    return plan_grouped_linear(at.plan, *arrays, layout=layout)


def _integer_linear(at: Placement, node: Node) -> Operand:
    x, weight, x_zero, zero, x_scale, scale, bias, residual = node.inputs
    packed, out = weights.packed_integers(weight.constant, zero.constant), at.new(node)
    arrays = list(map(at.plan.fixed, packed.arrays))
    rest = at.optional(scale), at.optional(x_scale), at.optional(bias), node.attrs["activation"], at.optional(residual)
    integer.integer_linear(at.plan, at[x], at[x_zero], arrays, packed.layout, out, *rest)
    return out


def _block_linear(at: Placement, node: Node) -> Operand:
    x, codes, scales, zeros, bias, residual = node.inputs
    packed = weights.packed_blocks(codes.constant, scales.constant, zeros.constant, node.attrs["blocks"])
    rest = at.optional(bias), node.attrs["activation"], at.optional(residual)
    integer.block_linear(at.plan, at[x], [*map(at.plan.fixed, packed.arrays)], packed.layout, at.new(node), *rest)
    return at.new(node)


def _byte_range(at: Placement, node: Node) -> Operand:
    integer.dynamic_range(at.plan, at[node.inputs[0]], out := at.new(node))
    return out


def _bytes(at: Placement, node: Node) -> Operand:
    integer.quantize_bytes(at.plan, at[node.inputs[0]], at[node.inputs[1]], out := at.new(node))
    return out


def _matmul(at: Placement, node: Node) -> Operand:
    a, b = node.inputs
    return plan_matmul(at.plan, at[a], at[b], at.new(node), transpose_a=False, transpose_b=False)


def _pool(at: Placement, node: Node) -> Operand:
    x = at[node.inputs[0]]
    out = at.new(node, channels_last(x.ndim) if x.shape[1] > 1 and x.strides[1] == 1 else ())
    return plan_pool(at.plan, x, out, **node.attrs, order="C")


def _in_its_order(at: Placement, node: Node) -> tuple[Operand, Operand, Sequence[int], tuple[int, ...]]:
    """The input and the result, in the input's order of axes; that order; and the node's axes in it."""
    x = at[node.inputs[0]]
    order = order_of(x)
    axes = tuple(place for place, axis in enumerate(order) if axis in node.attrs["axes"])
    return x.transpose(order), at.new(node, order).transpose(order), order, axes


def _norm(at: Placement, node: Node) -> Operand:
    x, out, order, axes = _in_its_order(at, node)
    own_order = [node.attrs["axes"].index(order[place]) for place in axes]
    weight, bias = (each and at[each].transpose(own_order) for each in node.inputs[1:])
    options = {"centred": node.attrs["centred"], "eps": node.attrs["eps"], "alpha": 1.0, "return_stats": False}
    plan_norm(at.plan, x, None, weight, bias, out, axis=axes, **options)
    return at.new(node)


def _softmax(at: Placement, node: Node) -> Operand:
    x, out, _, axes = _in_its_order(at, node)
    plan_softmax(at.plan, x, out, axis=axes, blind=math.nan)
    return at.new(node)


def _reduce(at: Placement, node: Node) -> Operand:
    (x, out, _, axes), how = _in_its_order(at, node), node.attrs["how"]
    if node.is_float and how in ("add", "mean"):
        sum_into(at.plan, x, axes, out, math.prod(x.shape[axis] for axis in axes) if how == "mean" else 1)
    else:
        fold_plan.fold(at.plan, x, axes, out, how)
    return at.new(node)


def _group_norm(at: Placement, node: Node) -> Operand:
    x, weight, bias = map(at.optional, node.inputs)
    assert x
    out = at.new(node, channels_last(x.ndim) if x.shape[1] > 1 and x.strides[1] == 1 else ())
    plan_channel_norm(at.plan, x, weight, bias, None, None, out, **node.attrs, order="C", return_stats=False)
    return out


def _attention(at: Placement, node: Node) -> Operand:
    """The heads of a query lie side by side, as the next product wants them."""
    q, k, v = (at[each] for each in node.inputs[:3])
    out = at.new(node, (*range(node.ndim - 3), node.ndim - 2, node.ndim - 3, node.ndim - 1))
    problem = Problem(q, k, v, at.optional(node.inputs[3]), None, node.attrs["causal"], node.attrs["scale"], 0.0)
    if problem.keys:
        attend(at.plan, problem, out, None, math.nan if node.attrs["gives_nan"] else 0.0)
    else:
        zero(at.plan, out)
    return out


def _ragged_attention(at: Placement, node: Node) -> Operand:
    """The sequences lie end to end, and the last input says where each starts."""
    q, k, v, mask, starts = map(at.__getitem__, node.inputs)
    out = at.new(node, (0, 2, 1, 3))
    sizes = starts.shape[0] - 1, node.attrs["longest"]
    q, k, v, y = (x.view((sizes[0], x.shape[1], sizes[1], x.shape[3]), (0, *x.strides[1:])) for x in (q, k, v, out))
    problem = Problem(q, k, v, mask, None, node.attrs["causal"], node.attrs["scale"], 0.0)
    attend(at.plan, problem, y, None, math.nan if node.attrs["gives_nan"] else 0.0, at.contiguous(starts))
    return out


def _recurrent_panels(at: Placement, weight: Node, cell: str) -> Operand:
    if constant := weight.constant:
        return at.plan.fixed(constant.form(("recurrent", cell), lambda: pack_recurrent(constant.array(), cell)))
    given, hidden, gates = at.contiguous(at[weight]), weight.shape[1], CELLS[cell].gates
    width = panel_width(given.element)
    count = ceil_div(hidden, width)
    zero(at.plan, padded := at.plan.temporary((gates, count * width, hidden), given.element))
    at.move(given.view((gates, hidden, hidden)), part_of(padded, 1, 0, hidden))
    return at.contiguous(padded.view((gates, count, width, hidden)).transpose([0, 1, 3, 2]))


def _recurrence(at: Placement, node: Node) -> Operand:
    projected, weight, bias, initial, lengths = node.inputs
    panels, out = _recurrent_panels(at, weight, node.attrs["cell"]), at.new(node)
    recur(at.plan, at[projected], panels, at.optional(bias), at[initial], at.optional(lengths), out, **node.attrs)
    return out


def _arg(at: Placement, node: Node) -> Operand:
    out = at.new(node)
    fold_plan.arg_extreme(at.plan, at[node.inputs[0]], out.view(node.shape[:-1]), **node.attrs)
    return out


def _top(at: Placement, node: Node) -> Operand:
    fold_plan.top_indices(at.plan, at[node.inputs[0]], out := at.new(node), **node.attrs)
    return out


def _running(at: Placement, node: Node) -> Operand:
    x = at[node.inputs[0]]
    fold_plan.running(at.plan, x, out := at.new(node, order_of(x), any_order=True), node.attrs["how"])
    return out


LAYERS: dict[str, Callable[[Placement, Node], Operand]] = {
    "linear": _linear,
    "grouped_linear": _grouped_linear,
    "integer_linear": _integer_linear,
    "block_linear": _block_linear,
    "byte_range": _byte_range,
    "bytes": _bytes,
    "matmul": _matmul,
    **CONVOLUTIONS,
    "pool": _pool,
    "norm": _norm,
    "group_norm": _group_norm,
    "softmax": _softmax,
    "attention": _attention,
    "ragged_attention": _ragged_attention,
    "recurrence": _recurrence,
    "reduce": _reduce,
    "arg": _arg,
    "top": _top,
    "running": _running,
}
