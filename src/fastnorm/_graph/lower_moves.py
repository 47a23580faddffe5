"""Lowering the leaves, the views, and the nodes that move or pick elements."""

from collections.abc import Callable, Sequence

import numpy as np

from fastnorm._graph.ir import Node
from fastnorm._graph.placement import Placement, leading_order, order_of, part_of, reshaped
from fastnorm._ops.gemm.lookup_plan import rows
from fastnorm._ops.gemm.packed_weight import parts_of
from fastnorm._ops.index import plan as index
from fastnorm._plan.operand import Operand
from fastnorm._simd.element import INDEX, INT32


def _constant(at: Placement, node: Node) -> Operand:
    return at.plan.constant(node.attrs["value"].resident, node.shape, node.dtype)


def _sizes(at: Placement, node: Node) -> Operand:
    words = at.plan.table(node.attrs["values"]).view(node.shape)
    if node.dtype == np.int64:
        return words
    return Operand(words.base, INT32, node.shape, tuple(2 * stride for stride in words.strides), words.offset)


def _reshape(at: Placement, node: Node) -> Operand:
    x = at[node.inputs[0]]
    if view := reshaped(x, node.shape):
        return view
    at.move(x, (out := at.new(node)).view(x.shape))
    return out


def _slice(at: Placement, node: Node) -> Operand:
    x = at[node.inputs[0]]
    strides = [stride * step for stride, step in zip(x.strides, node.attrs["steps"], strict=True)]
    return x.view(node.shape, strides, sum(a * b for a, b in zip(x.strides, node.attrs["starts"], strict=True)))


def _concat(at: Placement, node: Node) -> Operand:
    parts, axis, start = [at[part] for part in node.inputs], node.attrs["axis"], 0
    orders = [leading_order(part.shape, [part]) for part in parts]
    out = at.new(node, next((order for order in orders if node.ndim > 2 and order[-1] == 1), ()), any_order=True)
    for part in node.inputs:
        place = part_of(out, axis, start, part.shape[axis])
        if place.size and not at.is_at(part, place):
            at.move(at[part], place)
        start += part.shape[axis]
    return out


def _pad(at: Placement, node: Node) -> Operand:
    x, filler = map(at.__getitem__, node.inputs)
    inside = out = at.new(node, leading_order(x.shape, [x]), any_order=True)
    for axis, (before, after) in enumerate(node.attrs["margins"]):
        at.move(filler, part_of(inside, axis, 0, before))
        at.move(filler, part_of(inside, axis, before + x.shape[axis], after))
        inside = part_of(inside, axis, before, x.shape[axis])
    at.move(x, inside)
    return out


def _indices(at: Placement, indices: Sequence[Node], shape: Sequence[int]) -> list[Operand]:
    return [at[each].broadcast_to(tuple(shape)) for each in indices]


def _packed_rows(at: Placement, node: Node) -> Operand:
    table, indices = node.inputs
    (arrays, layout), out = parts_of(table.constant.packed), at.new(node)
    rows(at.plan, [*map(at.plan.fixed, arrays)], layout, at[indices], out, at.fault(node), node.attrs["wraps"])
    return out


def _gather(at: Placement, node: Node) -> Operand:
    x, indices, table = at[node.inputs[0]], node.inputs[1:], node.inputs[0].constant
    if table and table.packed and (x.ndim, len(indices)) == (2, 1):
        return _packed_rows(at, node)
    picked, order = node.ndim - x.ndim + len(indices), list[int]()
    for axis in order_of(x):  # the picked axes lie where the first of those that they replace does
        order += range(picked) if axis == 0 else [axis - len(indices) + picked] * (axis >= len(indices))
    out = at.new(node, order, any_order=True)
    index.gather(at.plan, x, _indices(at, indices, node.shape[:picked]), out, at.fault(node), node.attrs["wraps"])
    return out


def _scatter(at: Placement, node: Node) -> Operand:
    x, updates, *indices = node.inputs
    shape = node.attrs["picked"]
    at.move(at[x], out := at.new(node, leading_order(x.shape, [at[x]]), any_order=True))
    values = at[updates].broadcast_to((*shape, *x.shape[len(indices) :]))
    index.scatter(
        at.plan, out, _indices(at, indices, shape), values, node.attrs["combine"], at.fault(node), node.attrs["wraps"]
    )
    return out


def _iota(at: Placement, node: Node) -> Operand:
    index.iota(at.plan, out := at.new(node))
    return out


def _nonzero(at: Placement, node: Node) -> Operand:
    index.nonzero(at.plan, at.contiguous(at[node.inputs[0]]), out := at.new(node), at.plan.temporary((), INDEX))
    return out


VIEWS: dict[str, Callable[[Placement, Node], Operand]] = {
    "constant": _constant,
    "sizes": _sizes,
    "reshape": _reshape,
    "transpose": lambda at, node: at[node.inputs[0]].transpose(node.attrs["order"]),
    "slice": _slice,
    "expand": lambda at, node: at[node.inputs[0]].broadcast_to(node.shape),
}
MOVES: dict[str, Callable[[Placement, Node], Operand]] = {
    "concat": _concat,
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "iota": _iota,
    "nonzero": _nonzero,
}
