"""Computing only the rows that are read, such as a classifier's first token or a prompt's last."""

import collections
from collections.abc import Sequence
from typing import Any

from fastnorm._graph import layers, moves
from fastnorm._graph.ir import ELEMENTWISE, Node, in_order
from fastnorm._graph.sizes import is_one, is_same, key_of

_Row = tuple[int, Any]  # an axis before the last, counted from the end, and the place along it


def _row_of(node: Node) -> _Row | None:
    """If it is a slice that keeps one place of one axis."""
    if node.op != "slice" or node.attrs["steps"] != (1,) * node.ndim:
        return None
    cut = [axis for axis in range(-node.ndim, 0) if not is_same([node.shape[axis]], [node.inputs[0].shape[axis]])]
    return (
        (cut[0], node.attrs["starts"][cut[0]]) if len(cut) == 1 and cut[0] < -1 and is_one(node.shape[cut[0]]) else None
    )


def _by_row(node: Node) -> Sequence[int]:
    """The inputs whose rows are its own, if it works on each row by itself."""
    if node.op in layers.PRODUCTS:
        return 0, len(node.inputs) - 1
    if (node.op == "norm" and node.attrs["axes"] == (node.ndim - 1,)) or _is_cut_of_features(node):
        return (0,)
    return range(len(node.inputs)) if node.op in ELEMENTWISE else ()


def _is_cut_of_features(node: Node) -> bool:
    if node.op != "slice" or node.attrs["steps"] != (1,) * node.ndim:
        return False
    return bool(key_of(node.shape[:-1]) == key_of(node.inputs[0].shape[:-1]))


def _has_axis(node: Node | None, axis: int) -> bool:
    return bool(node and node.ndim >= -axis and not is_one(node.shape[axis]))


def narrow_rows(outputs: Sequence[Node], fired: collections.Counter[str]) -> list[Node]:
    order, wanted = in_order(outputs), dict[Node, _Row]()
    asked: dict[Node | None, list[_Row | None]] = collections.defaultdict(list, {each: [None] for each in outputs})
    for node in reversed(order):
        if (row := asked[node][0]) and _by_row(node) and len(set(map(key_of, asked[node]))) == 1:
            wanted[node] = row
        for place, each in enumerate(node.inputs):
            is_passed_on = node in wanted and place in _by_row(node) and _has_axis(each, wanted[node][0])
            asked[each].append(wanted[node] if is_passed_on else _row_of(node))
    if not (products := sum(node.op in layers.PRODUCTS for node in wanted)):
        return list(outputs)
    fired["product narrowed to one row"] += products
    new: dict[Node | None, Any] = {None: None}
    for node in order:
        inputs, node.graph.label = [new[each] for each in node.inputs], node.label
        if node in wanted:
            axis, start = wanted[node]
            for place in _by_row(node):
                if node.inputs[place] not in wanted and _has_axis(inputs[place], axis):
                    inputs[place] = moves.narrow(inputs[place], axis, start, 1)
            shape = moves.with_size(node.shape, node.ndim + axis, 1)
            attrs = node.attrs | {"shape": shape} if "shape" in node.attrs else node.attrs
            new[node] = node.graph.node(node.op, tuple(inputs), shape, node.dtype, **attrs)
        elif node.op == "slice" and node.inputs[0] in wanted:
            new[node] = inputs[0]
        else:
            new[node] = node.replace(inputs) if inputs else node
    return [new[each] for each in outputs]
