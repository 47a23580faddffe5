"""Products that share an input, such as those of queries, keys and values, as one."""

import collections
from collections.abc import Hashable, Sequence

from fastnorm._graph import moves
from fastnorm._graph.ir import Node, in_order
from fastnorm._graph.rules.folds import is_unfinished
from fastnorm._graph.rules.patterns import Rule, Rules, op
from fastnorm._ops.common.matrices import panel_width
from fastnorm._simd.element import FLOAT32

# For each kind, the inputs that its members share. The others have an axis of features first.
_SHARED = {"linear": (0,), "integer_linear": (0, 2, 4), "block_linear": (0,)}
_MOST = 32  # members: each looks at all the others


def _kind(node: Node) -> Hashable | None:
    """Equal for products that can merge."""
    if node.op not in _SHARED or not is_unfinished(node):
        return None
    own = [each for index, each in enumerate(node.inputs) if index not in _SHARED[node.op]]
    if not all(each is None or each.constant for each in own):
        return None
    weight = node.inputs[1].constant
    if weight is None or weight.shape[0] % panel_width(FLOAT32) or len(weight.sources) > 1:
        return None
    if any(source.packed for source in weight.sources):
        return None
    packing = weight.packed and (weight.packed.dtype, weight.packed.quantize), weight.quantize, weight.dtype
    return node.op, *(node.inputs[index] for index in _SHARED[node.op]), *node.attrs.values(), packing


def _stacked(members: Sequence[Node], index: int) -> Node | None:
    parts = [member.inputs[index] for member in members]
    like = next(filter(None, parts), None)
    if like is None or index in _SHARED[members[0].op]:
        return like
    filled = []
    for member, part in zip(members, parts, strict=True):
        part = part or like.graph.scalar(0, like.dtype)
        filled.append(moves.spread(part.cast(like.dtype), (member.shape[-1], *like.shape[1:])))
    return moves.concat(filled, 0)


def merge_products(outputs: Sequence[Node], fired: collections.Counter[str]) -> list[Node]:
    groups = collections.defaultdict(list)
    for node in in_order(outputs):
        if kind := _kind(node):
            groups[kind].append(node)
    # A member's shared inputs may have been rewritten by the time that it is met, but never its weight.
    merged = (group[at : at + _MOST] for group in groups.values() for at in range(0, len(group) - 1, _MOST))
    by_weight = {member.inputs[1]: members for members in merged for member in members}

    def part_of_merged(y: Node) -> Node | None:
        members = by_weight.get(y.inputs[1], [])
        own = [index for index in range(len(y.inputs)) if index not in _SHARED[y.op]]
        matches = (at for at, member in enumerate(members) if all(member.inputs[i] is y.inputs[i] for i in own))
        if not is_unfinished(y) or (place := next(matches, None)) is None:
            return None
        widths = [member.shape[-1] for member in members]
        inputs = tuple(_stacked(members, index) if index in own else each for index, each in enumerate(y.inputs))
        whole = y.graph.node(y.op, inputs, (*y.shape[:-1], sum(widths)), y.dtype, **y.attrs)
        return moves.narrow(whole, -1, sum(widths[:place]), widths[place])

    if not by_weight:
        return list(outputs)
    return Rules(Rule("product merged", op(" ".join(_SHARED)).named("y"), part_of_merged))(outputs, fired)
