"""Tensors that share memory, in an IR whose values never change."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from fastnorm._graph import moves
from fastnorm._graph.ir import Node, require
from fastnorm._graph.placement import reshaped
from fastnorm._graph.sizes import inverse, key_of
from fastnorm._plan.operand import Operand, Shape
from fastnorm._simd.element import ELEMENTS

View = Callable[[Node], Node]


def order_of(tensor: Tensor) -> list[int]:
    """Its axes as they lie in memory, the outermost first."""
    strides = tensor.stride()
    if 0 in strides or not tensor.numel():
        return list(range(tensor.ndim))
    return sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], tensor.shape[axis] == 1))


def _place(node: Node, probe: Node, strides: Shape) -> Operand:
    """Where a view of the probe lies, if the probe has these strides."""
    if node is probe:
        return Operand(0, ELEMENTS[np.dtype(np.uint8)], node.shape, strides)  # so that its offset counts elements
    require(node.op in ("reshape", "transpose", "slice", "expand"), "it returns unusual views of one tensor")
    x = _place(node.inputs[0], probe, strides)
    if node.op == "slice":
        steps = map(operator.mul, x.strides, node.attrs["steps"])
        return x.view(node.shape, steps, sum(map(operator.mul, x.strides, node.attrs["starts"])))
    if node.op == "transpose":
        return x.transpose(node.attrs["order"])
    view = x.broadcast_to(node.shape) if node.op == "expand" else reshaped(x, node.shape)
    require(view, "it returns unusual views of one tensor")
    assert view
    return view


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
        self,
        node: Node | None,
        base: Value | None = None,
        view: View | None = None,
        certain: bool = True,
        is_copy: bool = False,
    ) -> None:
        self._node, self._base, self._view, self._certain, self._is_copy = node, base, view, certain, is_copy
        self._base_node = base and base.read()
        self.is_outside = False  # its memory outlives the call
        self.layout: tuple[Any, ...] = ()  # the real tensor's shape, strides and offset

    @property
    def root(self) -> Value:
        """That whose memory it may share in some call."""
        return self._base.root if self._base else self

    @property
    def owner(self) -> Value:
        """That whose memory it shares in this call."""
        return self._base.owner if self._base and not self._is_copy else self

    def place_within(self, owner: Value, strides: Shape) -> tuple[Shape, Shape, int]:
        """Its shape, strides and offset, if its owner has these strides."""
        whole = owner.read()
        probe = whole.graph.input(object(), whole.shape, whole.dtype)

        def viewed(value: Value) -> Node:
            return value._view(viewed(value._base)) if value is not owner and value._base and value._view else probe

        place = _place(viewed(self), probe, strides)
        return place.shape, place.strides, place.offset

    def read(self) -> Node:
        if self._base and self._view and (now := self._base.read()) is not self._base_node:
            require(self._certain, "it writes to a tensor of which it may hold a view")
            self._node, self._base_node = self._view(now), now
        require(self._node, "it reads random numbers, a pooling's indices, or what a write may have changed")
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
