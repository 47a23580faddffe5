"""Which elementwise nodes get memory. Each of those is the result of one loop, which computes the others on its way."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._graph.ir import ELEMENTWISE, Node
from fastnorm._graph.sizes import is_one
from fastnorm._ops.fused.loop import Expression, Step
from fastnorm._runtime.tuning import Fused
from fastnorm._simd.element import ELEMENTS


class Chain(NamedTuple):
    expression: Expression
    inputs: list[Node]
    scalars: list[Node]  # passed at run time, so that all layers share one loop


def _is_repeated(node: Node, result: Node) -> bool:
    """Whether the loop would compute each of its elements several times. No guard decides: no shape compiles anew."""
    if all(each.number is not None for each in node.inputs):
        return False
    sizes = (1,) * (result.ndim - node.ndim) + node.shape
    return any(is_one(own) and not is_one(size) for own, size in zip(sizes, result.shape, strict=True))


def _arrays(node: Node) -> set[Node]:
    return {each for each in node.inputs if each.number is None}


def _chain(members: Sequence[Node]) -> Chain:
    leaves = dict.fromkeys(each for member in members for each in member.inputs if each not in members)
    inputs, scalars = ([leaf for leaf in leaves if (leaf.number is None) == is_array] for is_array in (True, False))
    places = {node: place for place, node in enumerate([*inputs, *scalars, *members])}
    steps = (Step(node.op, ELEMENTS[node.dtype], tuple(places[each] for each in node.inputs)) for node in members)
    return Chain(Expression(tuple(ELEMENTS[scalar.dtype] for scalar in scalars), tuple(steps)), inputs, scalars)


def chains(order: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, Chain]:
    """By their results. A node joins a loop that alone reads it."""
    read_by: dict[Node | None, set[Node | None]] = collections.defaultdict(set, {each: {None} for each in outputs})
    members: dict[Node, list[Node]] = {}
    arrays: dict[Node, set[Node]] = {}

    def can_join(node: Node, result: Node) -> bool:
        has_room = len(members[result]) < Fused.MOST_STEPS and len(arrays[result] | _arrays(node)) <= Fused.MOST_INPUTS
        return has_room and not _is_repeated(node, result)

    for node in reversed(order):
        result = None
        if node.op in ELEMENTWISE:
            reader, *others = read_by[node]
            result = reader if reader and not others and can_join(node, reader) else node
            members.setdefault(result, []).append(node)
            arrays[result] = arrays.get(result, set()) - {node} | _arrays(node)
        for each in node.inputs:
            read_by[each].add(result)
    return {result: _chain(nodes[::-1]) for result, nodes in members.items()}
