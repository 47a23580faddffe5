"""Tensors that share memory, in an IR whose values never change."""

from __future__ import annotations

from collections.abc import Callable

from fastnorm._graph import moves
from fastnorm._graph.ir import Node, require
from fastnorm._graph.sizes import inverse, key_of

View = Callable[[Node], Node]


def _with_part(whole: Node, part: Node, starts: tuple[int, ...], steps: tuple[int, ...], axis: int = 0) -> Node:
    if axis == whole.ndim:
        return part
    start, step, count = starts[axis], steps[axis], part.shape[axis]
    inside = _with_part(moves.narrow(whole, axis, start, count, step), part, starts, steps, axis + 1)
    if step != 1:
        places = moves.iota(whole.graph, count) * step + start
        return moves.move_axis(
            moves.scatter(moves.move_axis(whole, axis, 0), [places], moves.move_axis(inside, axis, 0)), 0, axis
        )
    after = 0 if key_of(count) == key_of(whole.shape[axis]) else whole.shape[axis] - start - count
    return moves.concat(
        [moves.narrow(whole, axis, 0, start), inside, moves.narrow(whole, axis, start + count, after)], axis
    )


def written(base: Node, view: View, values: Node) -> Node:
    """`base`, after the values are written to a view of it."""
    probe = base.graph.input(object(), base.shape, base.dtype)

    def read(node: Node) -> Node:
        return base if node is probe else node.replace([read(node.inputs[0])])

    node = view(probe)
    while node is not probe:
        require(node.op in ("reshape", "transpose", "slice"), "it writes to a broadcast tensor")
        source = node.inputs[0]
        if node.op == "slice":
            values = _with_part(read(source), values, node.attrs["starts"], node.attrs["steps"])
        else:
            values = (
                moves.view_as(values, source.shape)
                if node.op == "reshape"
                else moves.transpose(values, inverse(node.attrs["order"]))
            )
        node = source
    return values


class Value:
    """What a tensor holds now. A view follows its base. One that may be a copy, as of `reshape`, is not `certain`."""

    def __init__(
        self, node: Node | None, base: Value | None = None, view: View | None = None, certain: bool = True
    ) -> None:
        self._node, self._base, self._view, self._certain = node, base, view, certain
        self._base_node = base and base.read()
        self.is_outside = False  # its memory outlives the call

    @property
    def root(self) -> Value:
        return self._base.root if self._base else self

    def read(self) -> Node:
        if self._base and self._view and (now := self._base.read()) is not self._base_node:
            require(self._certain, "it writes to a tensor of which it may hold a view")
            self._node, self._base_node = self._view(now), now
        require(self._node, "it reads a random number, or a tensor that a write may have changed")
        assert self._node
        return self._node

    def write(self, node: Node) -> None:
        if self._base and self._view and self._certain:
            self._base.write(written(self._base.read(), self._view, node))
            self._base_node = self._base.read()
        elif self._base:
            root, self._base = self.root, None
            root._node = None
        self._node = node
