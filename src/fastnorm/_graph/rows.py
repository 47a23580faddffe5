"""Which nodes work on each token of a batch by itself, between the attentions in which the tokens meet."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from fastnorm._graph import layers
from fastnorm._graph.ir import ELEMENTWISE, Node, in_order
from fastnorm._graph.sizes import is_one, is_same, key_of

_ALONG_AXES = {"norm", "softmax", "reduce"}
_COSTLY = {*layers.PRODUCTS, "attention", "conv", "expanded_conv", "matmul"}


class Tokens(NamedTuple):
    """A node's axes of the batch and of the positions. They may be one axis."""

    batch: int
    length: int


_OF_HEADS = Tokens(0, 2)


def _is_masked_self_attention(node: Node) -> bool:
    if node.op != "attention" or node.inputs[3] is None or any(each.ndim != 4 for each in node.inputs[:3]):
        return False
    if not all(is_same([each.shape[axis]], [node.shape[axis]]) for each in node.inputs[:3] for axis in _OF_HEADS):
        return False
    sources = {each.op for each in in_order([node.inputs[3]])}
    return "input" in sources and sources.isdisjoint(_COSTLY)


class Rows:
    """The nodes around the first attention that has a mask from the inputs, and the attentions among them."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.tokens: dict[Node, Tokens] = {}
        self.attentions: list[Node] = []
        self.packed: Set[Node] = set()
        first = next(filter(_is_masked_self_attention, nodes), None)
        if first is None:
            return
        self.batch, self.length = first.shape[0], first.shape[2]
        # Another stream of tokens, such as a decoder's, may have the same shape. It never joins this one.
        self._streams: dict[Node, Node] = {}
        for node in nodes:
            if tokens := self._tokens_of(node) or self._seed(node):
                self.tokens[node] = tokens
                for each in node.inputs:
                    # The products of one input, such as queries and keys, are one stream even if nothing came before.
                    if each in self.tokens or (each is node.inputs[0] and node.op in layers.PRODUCTS):
                        self._streams[self._stream(each)] = self._stream(node)
        own = self._stream(first)
        self.tokens = {node: tokens for node, tokens in self.tokens.items() if self._stream(node) is own}
        self.attentions = [node for node in self.tokens if node.op == "attention"]
        # The others run on all positions, since they may be what masks the hidden ones.
        self.packed = self.tokens.keys() & in_order(node for node in self.tokens if node.op in (*_COSTLY, "norm"))

    def _stream(self, node: Node) -> Node:
        path = []
        while (parent := self._streams.get(node, node)) is not node:
            path.append(node)
            node = parent
        self._streams |= dict.fromkeys(path, node)
        return node

    def _placed(self, shape: Sequence[int], before: Sequence[int], sizes: Sequence[int]) -> int | None:
        """The axis that is as large as the `sizes`, after axes that are as large as those `before`."""
        fits = (at for at in range(len(shape)) if is_same(shape[at : at + 1], sizes) and is_same(shape[:at], before))
        return next(fits, None)

    def _seed(self, node: Node) -> Tokens | None:
        is_new = node.op in ("norm", *layers.PRODUCTS) and not any(each in self.tokens for each in node.inputs)
        if not is_new or node.attrs.get("axes", (node.ndim - 1,)) != (node.ndim - 1,):
            return None
        orders = {Tokens(0, 1): [self.batch, self.length], Tokens(1, 0): [self.length, self.batch]}
        if node.ndim == 2:
            return Tokens(0, 0) if is_same(node.shape[:1], orders[Tokens(0, 1)]) else None
        return next((own for own, sizes in orders.items() if key_of(node.shape[:-1]) == key_of(tuple(sizes))), None)

    def _reshaped(self, node: Node, old: Tokens) -> Tokens | None:
        source, both = node.inputs[0].shape, [self.batch, self.length]
        is_adjacent = old.batch <= old.length and all(map(is_one, source[old.batch + 1 : old.length]))
        between = [*source[: old.batch], self.batch] if is_adjacent else source[: old.length]
        batch, length = (
            self._placed(node.shape, source[: old.batch], both[:1]),
            self._placed(node.shape, between, both[1:]),
        )
        if batch is not None and length is not None and batch != length:
            return Tokens(batch, length)
        merged = self._placed(node.shape, source[: old.batch], both) if is_adjacent else None
        return None if merged is None else Tokens(merged, merged)

    def _tokens_of(self, node: Node) -> Tokens | None:
        given = {each: self.tokens[each] for each in node.inputs if each in self.tokens}
        if not given:
            return None
        (x, own), op = next(iter(given.items())), node.op
        if op == "attention":
            is_one_stream = len({self._stream(each) for each in node.inputs[:3]}) == 1
            fits = all(given.get(each) == _OF_HEADS for each in node.inputs[:3]) and is_one_stream
            return own if fits and _is_masked_self_attention(node) else None
        if op == "reshape":
            return self._reshaped(node, own)
        if op == "transpose":
            return Tokens(*map(node.attrs["order"].index, own))
        aligned = {Tokens(*(axis + node.ndim - each.ndim for axis in axes)) for each, axes in given.items()}
        tokens = aligned.pop()
        if aligned or not all(
            is_same([node.shape[new]], [x.shape[old]]) for new, old in zip(tokens, own, strict=True) if new >= 0
        ):
            return None
        if op in layers.PRODUCTS:
            is_rowwise = node.ndim - 1 not in tokens and given.keys().isdisjoint(node.inputs[1:-1])
        elif op in _ALONG_AXES:
            is_rowwise = set(tokens).isdisjoint(node.attrs["axes"]) and given.keys() == {node.inputs[0]}
        elif op == "slice":
            is_rowwise = all(node.attrs["steps"][axis] == 1 for axis in tokens)
        else:
            is_rowwise = op in ELEMENTWISE or op == "expand" or (op == "concat" and node.attrs["axis"] not in tokens)
        return tokens if is_rowwise else None
