"""Patterns that are written like the expressions that they match, and the pass that applies rules made of them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes

from fastnorm._graph.ir import Node, RefusalError, in_order

Bound = dict[str, Any]
_Matcher = Callable[[Node, Bound], Iterator[Bound]]
_COMMUTATIVE = {"add", "mul", "min", "max", "eq", "and", "or"}


def _operator(name: str, reflected: bool = False) -> Callable[..., Pattern]:
    return lambda self, *other: op(name, *((*other, self) if reflected else (self, *other)))


class Pattern:
    def __init__(self, matches: _Matcher, ops: frozenset[str] = frozenset()) -> None:
        self.matches, self.ops = matches, ops  # each way in which a node matches; the operations that it may have

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __mul__, __rmul__ = _operator("sub"), _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__, __neg__, __lt__ = (
        _operator("div"),
        _operator("div", True),
        _operator("neg"),
        _operator("lt"),
    )

    def __or__(self, other: Pattern) -> Pattern:
        def matches(node: Node, bound: Bound) -> Iterator[Bound]:
            yield from self.matches(node, bound)
            yield from other.matches(node, bound)

        return Pattern(matches, self.ops | other.ops)

    def where(self, test: Callable[[Node], object]) -> Pattern:
        def matches(node: Node, bound: Bound) -> Iterator[Bound]:
            if (not self.ops or node.op in self.ops) and test(node):
                yield from self.matches(node, bound)

        return Pattern(matches, self.ops)

    def named(self, name: str) -> Pattern:
        """All that share a name must be the same node."""

        def matches(node: Node, bound: Bound) -> Iterator[Bound]:
            if bound.get(name, node) is node:
                for found in self.matches(node, bound):
                    yield found | {name: node}

        return Pattern(matches, self.ops)

    @property
    def alone(self) -> Pattern:
        """With no other reader, for which it would be computed again."""
        return self.where(lambda node: node.uses == 1)


ANY = Pattern(lambda node, bound: iter((bound,)))


def var(name: str) -> Pattern:
    return ANY.named(name)


def number(value: float) -> Pattern:
    """A float constant that is this one, but for the rounding to its type."""

    def is_near(node: Node) -> bool:
        if not (node.constant and node.is_float and node.is_scalar):
            return False
        if float(node.dtype.type(value)) == value:
            return bool(node.number == value)
        return bool(abs(node.number - value) <= 2 * float(ml_dtypes.finfo(node.dtype).eps) * abs(value))

    return ANY.where(is_near)


def op(names: str, *inputs: Pattern | float, **attrs: Any) -> Pattern:
    """One of some operations, whose first inputs match these."""
    ops, patterns = frozenset(names.split()), [each if isinstance(each, Pattern) else number(each) for each in inputs]

    def in_turn(nodes: Sequence[Node], first: int, bound: Bound) -> Iterator[Bound]:
        if first == len(patterns):
            yield bound
        elif first < len(nodes) and nodes[first] is not None:
            for found in patterns[first].matches(nodes[first], bound):
                yield from in_turn(nodes, first + 1, found)

    def matches(node: Node, bound: Bound) -> Iterator[Bound]:
        if node.op in ops and all(node.attrs[name] == value for name, value in attrs.items()):
            yield from in_turn(node.inputs, 0, bound)
            if node.op in _COMMUTATIVE:
                yield from in_turn(node.inputs[::-1], 0, bound)

    return Pattern(matches, ops)


class Rule(NamedTuple):
    name: str  # for the report; empty for a rule that only tidies
    pattern: Pattern
    result: Callable[..., Node | None]  # of the named nodes. None declines


class Rules:
    def __init__(self, *rules: Rule) -> None:
        self._by_op: dict[str, list[Rule]] = collections.defaultdict(list)
        for rule in rules:
            for name in rule.pattern.ops:
                self._by_op[name].append(rule)

    def _first_result(self, node: Node, fired: collections.Counter[str]) -> Node | None:
        for rule in self._by_op.get(node.op, ()):
            for bound in rule.pattern.matches(node, {}):
                try:
                    result = rule.result(**bound)
                except RefusalError:
                    continue
                # An operand that a pattern takes for a scalar or a vector may have more axes, and so widen the node.
                if result and result is not node and (result.dtype, result.shape) == (node.dtype, node.shape):
                    fired[rule.name] += 1
                    return result
        return None

    def __call__(self, outputs: Sequence[Node], fired: collections.Counter[str]) -> list[Node]:
        """Rewrite each node after its inputs, until no rule fits it."""
        order = in_order(outputs)
        uses = collections.Counter([*outputs, *(each for node in order for each in node.inputs)])
        new: dict[Node | None, Any] = {None: None}
        counted: set[Node] = set()
        for old in order:
            old.graph.label, inputs = old.label, tuple([new[each] for each in old.inputs])
            node = old if inputs == old.inputs else old.replace(inputs)
            while result := self._first_result(node, fired):
                node = result
            node.uses = uses[old] + (node.uses - inputs.count(node) if node in counted else 0)
            counted.add(node)
            new[old] = node
        return [new[output] for output in outputs]
