"""Skipping the padding of a batch.

A first program finds the positions that some query sees. The second gathers those once, runs the products, norms and
activations on them alone, and gives attention each sequence's own span. It stops at once if a result would depend on a
position that it skips, and the plain program then runs instead.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnorm._graph import layers, moves
from fastnorm._graph.composites import where
from fastnorm._graph.executable import Description, Executable, FaultError, as_bytes
from fastnorm._graph.ir import BOOL, ELEMENTWISE, INT64, Node, in_order
from fastnorm._graph.memory import Arena
from fastnorm._graph.rows import Rows, Tokens
from fastnorm._graph.rules.passes import optimise
from fastnorm._graph.sizes import is_one
from fastnorm._graph.taint import any_along, core, is_seen, taint_of
from fastnorm._plan.size import Trace
from fastnorm._runtime.jit import planning_lock
from fastnorm._runtime.threads import Team

_VISIBLE = "visible positions"  # the name of the input that the first program makes
_LEAST_SHARE = 0.05  # of the positions; to skip fewer saves less than gathering costs
_LABEL = "padding"  # of the nodes that belong to no layer
_SKIPS = "skipped wherever a batch has any"


def _visible(rows: Rows) -> tuple[Node, Node]:
    """The positions that some query sees, and whether one of them sees none: it would then weigh all alike."""
    seen = [moves.with_rank(is_seen(mask), 4) for mask in dict.fromkeys(each.inputs[3] for each in rows.attentions)]
    keys = functools.reduce(lambda a, b: a | b, [any_along(each, [1, 2]) for each in seen])
    blind = functools.reduce(lambda a, b: a | b, [~any_along(each, [3]) & moves.swap_last(keys) for each in seen])
    return moves.expand(moves.squeeze(keys, [1, 2]), (rows.batch, rows.length)), any_along(blind, range(4))


def _spread(positions: Node, tokens: Tokens, ndim: int) -> Node:
    """Something of the shape (batch, length), ready to broadcast against a node with these tokens."""
    if tokens.batch == tokens.length:
        return moves.along(positions, tokens.batch, ndim)
    positions = moves.swap_last(positions) if tokens.batch > tokens.length else positions
    return moves.unsqueeze(positions, *(axis for axis in range(ndim) if axis not in tokens))


class _Packing:
    """The graph on the visible rows. A node that works by token becomes a batch of one sequence of them all."""

    def __init__(self, rows: Rows, visible: Node, count: int, zeroes: bool) -> None:
        self._rows, self._visible, self._count, self._zeroes = rows, visible, count, zeroes
        visible.graph.label = _LABEL
        graph, flags = visible.graph, visible.cast(INT64)
        self._places = moves.narrow(moves.true_positions(visible), 0, 0, count)
        self._samples, self._positions = self._places / rows.length, self._places.apply("rem", rows.length)
        self._starts = moves.pad(layers.running(layers.reduce(flags, "add", [1], False), "add", 0), [(1, 0)])
        firsts = moves.unsqueeze(moves.narrow(self._starts, 0, 0, rows.batch), 1)
        # A hidden position borrows a row of its own sequence: a neighbour's NaN would survive a product with 0.
        self._ranks = (firsts + (layers.running(flags, "add", 1) - 1).apply("max", 0)).apply("min", count - 1)
        self._orders = moves.gather(
            self._positions, [(firsts + moves.iota(graph, rows.length)).apply("min", count - 1)]
        )
        self._packed: dict[Node, Node] = {}
        self._dense: dict[Node | None, Any] = {None: None}
        self._taints: dict[Node | None, Node] = {}
        self._doubts: list[Node] = []  # the elements that would be wrong, and that matter

    def _pack(self, x: Node | None, tokens: Tokens, ndim: int) -> Node | None:
        """An operand of a node with these tokens and axes."""
        if x is None or x in self._packed:
            return x and self._packed[x]
        x = self._dense[x]
        source = moves.with_rank(core(x), ndim)
        if all(is_one(source.shape[axis]) for axis in tokens):
            return core(x) if x.op == "expand" else x
        axes, others = sorted(set(tokens)), [axis for axis in range(ndim) if axis not in tokens]
        indices = (
            dict(zip(tokens, (self._samples, self._positions), strict=True))
            if len(axes) > 1
            else {axes[0]: self._places}
        )
        picks = [index.apply("min", source.shape[axis] - 1) for axis, index in indices.items()]
        y = moves.gather(moves.transpose(source, [*indices, *others]), picks)
        y = moves.move_axis(y, 0, tokens.length - (tokens.batch < tokens.length))
        return y if len(axes) == 1 else moves.unsqueeze(y, tokens.batch)

    def _unpack(self, node: Node) -> Node:
        """With any values at the hidden positions."""
        y, tokens = self._packed[node], self._rows.tokens[node]
        if tokens.batch == tokens.length:
            return moves.take(y, moves.view_as(self._ranks, [self._ranks.size]), tokens.batch)
        axes = [*tokens, *(axis for axis in range(y.ndim) if axis not in tokens)]
        y = moves.gather(moves.squeeze(moves.transpose(y, axes), [0]), [self._ranks])
        return moves.transpose(y, [axes.index(axis) for axis in range(y.ndim)])

    def _mask(self, mask: Node) -> Node:
        """For each sequence's visible positions, which come first."""
        mask, orders = moves.with_rank(core(self._dense[mask]), 4), self._orders
        places = (
            moves.positions(moves.unsqueeze(orders, 1, 2), 0),
            moves.positions(mask, 1),
            moves.unsqueeze(orders, 1, 3),
            moves.unsqueeze(orders, 1, 2),
        )
        zero = mask.graph.constant(0, INT64)
        return moves.gather(
            mask, [zero if is_one(size) else place for size, place in zip(mask.shape, places, strict=True)]
        )

    def _on_rows(self, node: Node, tokens: Tokens) -> Node:
        sizes = {tokens.batch: 1} | {tokens.length: self._count}
        shape = tuple(sizes.get(axis, size) for axis, size in enumerate(node.shape))
        attrs, op, inputs = node.attrs | {"shape": shape} if "shape" in node.attrs else node.attrs, node.op, node.inputs
        if op == "attention":
            given = *map(self._packed.__getitem__, inputs[:3]), self._mask(inputs[3]), self._starts
            return node.graph.node("ragged_attention", given, shape, node.dtype, **attrs, longest=self._rows.length)
        by_token = (
            range(len(inputs))
            if op in ELEMENTWISE or op == "concat"
            else (0, len(inputs) - 1)[: 1 + (op in layers.PRODUCTS)]
        )
        parts: list[Any] = [
            self._pack(each, tokens, node.ndim) if at in by_token else self._dense[each]
            for at, each in enumerate(inputs)
        ]
        if op in ELEMENTWISE:
            return moves.expand(node.graph.elementwise(op, tuple(parts), node.dtype), shape)
        if op == "concat" or op in ("norm", *layers.PRODUCTS):
            for at in range(len(parts)) if op == "concat" else [0]:
                parts[at] = moves.expand(
                    parts[at], [sizes.get(axis, size) for axis, size in enumerate(inputs[at].shape)]
                )
        return node.graph.node(op, tuple(parts), shape, node.dtype, **attrs)

    def add(self, node: Node) -> None:
        node.graph.label, tokens = node.label, self._rows.tokens[node] if node in self._rows.packed else None
        taints = [self._taints.get(each) for each in node.inputs]
        if tokens:
            self._packed[node] = self._on_rows(node, tokens)
        if tokens and (any(taints) or node.op == "attention"):
            self._dense[node] = self._unpack(node)
            self._taints[node] = moves.expand(~_spread(self._visible, tokens, node.ndim), node.shape)
            outside = (own for each, own in zip(node.inputs, taints, strict=True) if own and each not in self._packed)
            self._doubts += [own & ~core(self._taints[node]) if node.op in ELEMENTWISE else own for own in outside]
        elif node.op == "byte_range" and self._zeroes and node.inputs[0] in self._packed:
            self._dense[node] = node.replace([self._packed[node.inputs[0]]])
        else:
            self._dense[node] = node.replace([self._dense[each] for each in node.inputs]) if node.inputs else node
            if any(taints):
                self._taints[node] = taint_of(self._dense[node], taints)

    def outputs(self, outputs: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """With the checks that stop the program if one of them would be wrong."""
        for node in in_order(outputs):
            self.add(node)
        self._visible.graph.label = _LABEL
        for each in outputs:
            if (taint := self._taints.get(each)) and each not in self._packed:
                tokens = self._rows.tokens.get(each)
                self._doubts.append(taint & _spread(self._visible, tokens, each.ndim) if tokens else taint)
        results = [
            _zeroed(self._dense[each], self._rows.tokens.get(each), self._visible, self._zeroes) for each in outputs
        ]
        return results, [layers.check_none(core(each)) for each in dict.fromkeys(self._doubts)]


def _zeroed(y: Node, tokens: Tokens | None, visible: Node, zeroes: bool) -> Node:
    return where(_spread(visible, tokens, y.ndim), y, 0) if tokens and zeroes else y


class Skipping(Executable):
    """It is the plain program itself. `program` only checks the guards, since the choice depends on the data."""

    def __init__(
        self,
        trace: Trace,
        outputs: Sequence[Node],
        arena: Arena,
        places: Sequence[Node | None],
        fired: collections.Counter[str],
        rows: Rows,
        zeroes: bool,
    ) -> None:
        outputs[0].graph.label = _LABEL
        visible, is_blind = _visible(rows)
        plain = [_zeroed(each, rows.tokens.get(each), visible, zeroes) for each in outputs]
        self._probe = Executable(trace, [visible, is_blind], arena, (), collections.Counter())
        super().__init__(trace, plain, arena, places, fired)
        self._original, self._rows, self._zeroes, self._packed = outputs, rows, zeroes, list[Executable]()
        self.padding = _SKIPS

    def program(self, description: Description, team: Team) -> Any:
        return self.fits(description) and (as_bytes(description), team)

    def _pack(self, description: bytes, count: int) -> None:
        if self._packed:  # another thread came first
            return
        self.resume(description)
        rows, trace = self._rows, self._trace
        visible = self._original[0].graph.input(_VISIBLE, (rows.batch, rows.length), BOOL)
        results, checks = _Packing(rows, visible, trace.read(len(description) // 8, count), self._zeroes).outputs(
            self._original
        )
        self._checks = len(checks)
        self._packed.append(
            Executable(
                trace, [*checks, *results], self._arena, [*[None] * len(checks), *self._places], collections.Counter()
            )
        )

    def run(self, code: Any, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        (description, team), named = (
            code,
            {node.attrs["name"]: each for node, each in zip(self.inputs, arrays, strict=True)},
        )

        def call(executable: Executable, words: bytes) -> Any:
            own = executable.program(words, team)
            return own and executable.run(own, [named[node.attrs["name"]] for node in executable.inputs])

        visible, is_blind = call(self._probe, description)
        named[_VISIBLE], count = visible, int(np.count_nonzero(visible))
        if is_blind.item() or not count:
            reason = "its mask leaves a query no key"
        elif count > visible.size * (1 - _LEAST_SHARE):
            reason = "it has too little"
        else:
            if not self._packed:
                with planning_lock:
                    self._pack(description, count)
            try:
                if (results := call(self._packed[0], description + as_bytes((count,)))) != b"":
                    self.padding = "skipped"
                    return results[self._checks :]
                reason = "its sizes do not fit"
            except FaultError:
                reason = "a result depends on it"
        self.padding = _SKIPS if count == visible.size else f"computed in the latest batch, since {reason}"
        return super().run(super().program(description, team), arrays)


def compiled(
    trace: Trace, outputs: Sequence[Node], arena: Arena, places: Sequence[Node | None] = (), skip_padding: bool = False
) -> Executable:
    """With `skip_padding`, an output may hold hidden positions, and has zeros there."""
    outputs, fired = optimise(outputs)
    nodes = in_order(outputs)
    rows = Rows(nodes)
    late = set(rows.attentions)
    for node in nodes:
        late |= {node} if not late.isdisjoint(node.inputs) else set()
    is_returned = any(each in rows.tokens and each in late for each in outputs)
    if rows.attentions and (skip_padding or not is_returned):
        return Skipping(trace, outputs, arena, places, fired, rows, skip_padding)
    executable = Executable(trace, outputs, arena, places, fired)
    if rows.attentions:
        executable.padding = "computed, since a result holds every position: skip_padding=True gives those up"
    elif skip_padding:
        executable.padding = "none to skip, since no self-attention has a mask from the inputs"
    return executable
