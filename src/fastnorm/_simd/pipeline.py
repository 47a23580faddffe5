"""Carrying values from one loop to the next."""

from typing import Any, Generic, TypeVar, cast

from fastnorm._simd.function import map_leaves
from fastnorm._simd.memory import Pointer
from fastnorm._simd.value import Int, Value, as_value, builder, stack_slot

_Tree = TypeVar("_Tree")


class Shelf(Generic[_Tree]):
    """A short array on the stack, of tuples of Values and Pointers that all have the same form."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._columns: list[Any] = []
        self._form: Any = None

    def __setitem__(self, index: Int, tree: _Tree) -> None:
        nodes: list[Any] = []
        map_leaves(lambda leaf: isinstance(leaf, (Value, Pointer)) and nodes.append(leaf.node), tree)
        if not self._columns:
            self._columns, self._form = [stack_slot(node.type, self._length) for node in nodes], tree
        for node, column in zip(nodes, self._columns, strict=True):
            builder().store(node, builder().gep(column, [as_value(index).node]))

    def __getitem__(self, index: Int) -> _Tree:
        nodes = (builder().load(builder().gep(column, [as_value(index).node])) for column in self._columns)

        def restore(leaf: Any) -> Any:
            if isinstance(leaf, Pointer):
                return Pointer(next(nodes), leaf.element)
            return Value(next(nodes)) if isinstance(leaf, Value) else leaf

        return cast("_Tree", map_leaves(restore, self._form))
