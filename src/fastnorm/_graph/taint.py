"""Which elements of a graph's values may be wrong, given that some are. The answers are nodes, computed at run time."""

import functools
from collections.abc import Iterable, Sequence

from fastnorm._graph import layers, moves
from fastnorm._graph.composites import where
from fastnorm._graph.ir import BOOL, ELEMENTWISE, Node

_HIDING = -9984.0  # the usual -10000, in bfloat16: beside a visible key, the weight of such a key is exactly 0


def core(x: Node) -> Node:
    """With all its axes, but not broadcast."""
    return moves.with_rank(x.inputs[0], x.ndim) if x.op == "expand" else x


def any_along(x: Node, axes: Iterable[int]) -> Node:
    return layers.reduce(core(x), "max", axes)


def is_seen(mask: Node) -> Node:
    """Where an attention's mask lets a query see a key."""
    return mask if mask.dtype == BOOL else ~(mask <= _HIDING)


def _either(taints: Iterable[Node | None]) -> Node:
    return functools.reduce(lambda a, b: a | b, [each for each in taints if each])


def _unless_zero(taint: Node | None, factor: Node, factor_taint: Node | None) -> Node | None:
    is_zero = factor.apply("eq", 0)
    return taint and taint & ~(is_zero & ~factor_taint if factor_taint else is_zero)


def taint_of(node: Node, taints: Sequence[Node | None]) -> Node:
    """From those of its inputs, of which at least one has any."""
    op, (first, *others), inputs = node.op, taints, node.inputs
    if op == "mul":
        found = _either([_unless_zero(first, inputs[1], others[0]), _unless_zero(others[0], inputs[0], first)])
    elif op == "where":
        chosen = (each or node.graph.constant(False) for each in others)
        found = _either([first, where(inputs[0], *chosen)])
    elif op in ELEMENTWISE:
        found = _either(taints)
    elif op in ("reshape", "transpose", "slice", "expand", "gather") and not any(others):
        found = node.graph.node(op, (first, *inputs[1:]), node.shape, BOOL, **node.attrs)
    elif op == "concat":
        parts = (own or moves.full(node.graph, x.shape, False, BOOL) for x, own in zip(inputs, taints, strict=True))
        found = moves.concat(list(parts), node.attrs["axis"])
    elif op in ("norm", "softmax", "reduce") and first and not any(others):
        found = any_along(first, node.attrs["axes"])
    elif op in layers.PRODUCTS and not any(others[:-1]):
        found = _either([first and any_along(first, [-1]), others[-1]])
    elif op == "attention" and inputs[3] and not others[2] and all(each.ndim == 4 for each in inputs[:3]):
        keys = [moves.swap_last(any_along(each, [1, 3])) & is_seen(inputs[3]) for each in others[:2] if each]
        is_blind = ~any_along(moves.with_rank(is_seen(inputs[3]), 4), [3])
        found = _either([first and any_along(first, [3]), is_blind, *(any_along(each, [3]) for each in keys)])
    else:
        found = _either(moves.view_as(any_along(each, range(each.ndim)), ()) for each in taints if each)
    return moves.expand(found, node.shape)
