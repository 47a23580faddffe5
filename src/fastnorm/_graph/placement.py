"""Where each node's value lies while a graph is lowered: views, the order of axes, and results written in place."""

import collections
from collections.abc import Sequence

from fastnorm._graph.ir import Node
from fastnorm._graph.memory import GraphPlan
from fastnorm._graph.moves import with_size
from fastnorm._graph.sizes import inverse
from fastnorm._ops.common.copy_plan import copy
from fastnorm._ops.common.fault import Fault
from fastnorm._ops.common.layout_plan import as_rows, in_memory_order
from fastnorm._plan.operand import Operand, Shape, merge_axes
from fastnorm._simd.element import BYTE, ELEMENTS, FLOAT32, FLOAT64, FLOATS, UINT16

_BY_SIZE = {each.size: each for each in (BYTE, UINT16, FLOAT32, FLOAT64)}


def reshaped(x: Operand, shape: Shape) -> Operand | None:
    """None if no strides give that shape."""
    if x.is_contiguous:
        return x.view(shape)
    runs, strides, taken = merge_axes(x.shape, x.strides), [], 1
    for size in reversed(shape):
        length, stride = runs[-1] if runs else (1, 1)
        strides.append(stride * taken)
        taken *= size
        if taken > length:
            return None
        if taken == length:
            runs, taken = runs[:-1], 1
    return x.view(shape, strides[::-1])


def part_of(x: Operand, axis: int, start: int, count: int) -> Operand:
    return x.view(with_size(x.shape, axis, count), x.strides, start * x.strides[axis])


def order_of(x: Operand) -> Sequence[int]:
    return range(x.ndim) if x.is_contiguous else x.memory_order()


def channels_last(ndim: int) -> Sequence[int]:
    return 0, *range(2, ndim), 1


def leading_order(shape: Shape, operands: Sequence[Operand]) -> Sequence[int]:
    """That of an operand which is not broadcast: with channels last if there is one, as convolutions want."""
    whole = [x for x in operands if x.ndim == len(shape) and x.shape == shape and not x.is_contiguous]
    whole = [x for x in whole if all(stride != 0 or size == 1 for size, stride in zip(shape, x.strides, strict=True))]
    lead = next((x for x in whole if x.ndim > 2 and x.strides[1] == 1), None)
    if lead is None and not any(x.shape == shape and x.is_contiguous for x in operands):
        lead = next(iter(whole), None)
    return lead.memory_order() if lead else range(len(shape))


class Placement:
    def __init__(
        self, plan: GraphPlan, order: Sequence[Node], results: Sequence[tuple[Node, Operand]], suspects: Sequence[Node]
    ) -> None:
        """`suspects` are the nodes that may report a fault."""
        self.plan = plan
        self.values: dict[Node, Operand] = {}
        self._codes = {node: code for code, node in enumerate(suspects, 1)}
        self._wanted: dict[Node, Operand] = {}  # a result of the program, as the node that computes it sees it
        self._joined_in: dict[Node, tuple[Node, int]] = {}  # with where it starts
        self._allocated: dict[Node, Operand] = {}
        for node, result in results:
            self._want(node, result)
        for node in order:
            counts, start = collections.Counter(node.inputs if node.op == "concat" else ()), 0
            for part in node.inputs if counts else ():
                if counts[part] == 1:
                    self._joined_in[part] = node, start
                start += part.shape[node.attrs["axis"]]

    def _want(self, node: Node, place: Operand | None) -> None:
        while place and node.op in ("reshape", "transpose"):
            turns, source = node.op == "transpose", node.inputs[0]
            node, place = (
                source,
                place.transpose(inverse(node.attrs["order"])) if turns else reshaped(place, source.shape),
            )
        if place:
            self._wanted.setdefault(node, place)

    def __getitem__(self, node: Node) -> Operand:
        return self.values[node]

    def optional(self, node: Node | None) -> Operand | None:
        return self.values[node] if node else None

    def _within_concat(self, node: Node, order: Sequence[int]) -> Operand | None:
        if node not in self._joined_in:
            return None
        whole, start = self._joined_in[node]
        axis, memory = whole.attrs["axis"], self.new(whole, order, any_order=True)
        place = part_of(memory, axis, start, node.shape[axis])
        has_rows = as_rows(*in_memory_order(place))[0].strides[-1] == 1
        return place if has_rows and memory.transpose(order).is_contiguous else None

    def new(self, node: Node, order: Sequence[int] = (), any_order: bool = False, has_gaps: bool = False) -> Operand:
        """Dense memory with its axes in this order. The kernel may take another order, or gaps between its rows."""
        if node not in self._allocated:
            order, place = order or range(node.ndim), self._wanted.get(node)
            if place and not any_order and not place.transpose(order).is_contiguous:
                place = None
            place = place or (self._within_concat(node, order) if has_gaps else None)
            self._allocated[node] = place or self.plan.temporary(node.shape, ELEMENTS[node.dtype], order)
        return self._allocated[node]

    def is_at(self, node: Node, place: Operand) -> bool:
        """Whether it was computed where it is wanted."""
        own = self.values[node]
        if own.base != place.base or own.offset != place.offset:
            return False
        return all(size == 1 or a == b for size, a, b in zip(place.shape, own.strides, place.strides, strict=True))

    def move(self, source: Operand, out: Operand) -> None:
        """Integers move as the floats of their size, which spares compiling the copy for each type."""
        if source.element is out.element and out.element.dtype not in FLOATS:
            element = _BY_SIZE[out.element.size]
            source, out = (Operand(x.base, element, x.shape, x.strides, x.offset) for x in (source, out))
        if out.size:
            out, source = in_memory_order(out, source)
            copy(self.plan, source, out)

    def contiguous(self, x: Operand) -> Operand:
        if x.is_contiguous:
            return x.view(x.shape)
        self.move(x, out := self.plan.temporary(x.shape, x.element))
        return out

    def fault(self, node: Node) -> Fault:
        return Fault(self.plan.status, self._codes[node])
