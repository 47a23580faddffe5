"""The IR: immutable nodes with one result each, whose sizes may be symbolic.

Building a node that exists already returns that one, and one of constants or of shapes is folded at once. Beside the
elementwise `OPERATIONS` and "cast", the operations are the leaves "input", "constant" and "sizes", and those of
`moves.py` and `layers.py`, which also check and infer their shapes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fastnorm._graph import folding
from fastnorm._graph.constant import SMALL, Constant, derived
from fastnorm._graph.sizes import broadcast, is_one, is_static, key_of, settled
from fastnorm._ops.fused.operations import COMPARISONS, OPERATIONS
from fastnorm._plan.operand import Shape
from fastnorm._plan.size import Size
from fastnorm._simd.element import ELEMENTS, FLOATS

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
ELEMENTWISE = {*OPERATIONS, "cast"}
MOST_ELEMENTS = 1 << 34  # of any value
_MOST_GROWN = 1 << 16  # elements of a folded constant that is larger than its operands
_LARGEST_SIZE = 1 << 60  # a recipe cannot compute with more


class RefusalError(Exception):
    """What is asked is valid, but has no native form. The front end runs it by other means, and reports why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise RefusalError(reason)


def _operator(name: str, reflected: bool = False) -> Callable[..., Node]:
    return lambda self, *other: self.graph.apply(name, *((*other, self) if reflected else (self, *other)))


class Node:
    __slots__ = ("attrs", "dtype", "graph", "inputs", "label", "op", "shape", "uses")
    __array_ufunc__ = None  # a NumPy scalar leaves its arithmetic with a node to the node

    def __init__(
        self, graph: Graph, op: str, inputs: Any, shape: Shape, dtype: np.dtype, attrs: dict[str, Any]
    ) -> None:
        self.graph, self.op, self.shape, self.dtype, self.attrs = graph, op, shape, dtype, attrs
        self.inputs: tuple[Any, ...] = inputs  # each a node, or None for an optional one that is absent
        self.label = graph.label
        self.uses = 1  # its readers, while rules run. Only the speed of their result may depend on this

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __lt__, __gt__, __le__, __ge__ = _operator("lt"), _operator("lt", True), _operator("le"), _operator("le", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __neg__, __invert__, __abs__ = _operator("neg"), _operator("not"), _operator("abs")

    def apply(self, name: str, *others: Operand) -> Node:
        return self.graph.apply(name, self, *others)

    def cast(self, dtype: Any) -> Node:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        is_way_back = self.op == "cast" and self.inputs[0].dtype == dtype and dtype in FLOATS
        if is_way_back and self.is_float and np.can_cast(dtype, self.dtype):
            return self.inputs[0]
        return self.graph.elementwise("cast", (self,), dtype)

    def replace(self, inputs: Sequence[Node | None] | None = None, **attrs: Any) -> Node:
        """A node of the same shape and type."""
        given, self.graph.label = self.inputs if inputs is None else tuple(inputs), self.label
        return self.graph.node(self.op, given, self.shape, self.dtype, **self.attrs | attrs)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def is_scalar(self) -> bool:
        return all(map(is_one, self.shape))

    @property
    def constant(self) -> Constant | None:
        return self.attrs["value"] if self.op == "constant" else None

    @property
    def number(self) -> Any:
        """Its value if that is one number before the program runs: a float, an int or a `Size`."""
        if not self.is_scalar:
            return None
        if self.constant:
            return (float if self.is_float else int)(self.constant.array().flat[0])
        return self.attrs["values"][0] if self.op == "sizes" else None

    def numbers(self) -> np.ndarray | None:
        """Its values as objects, if they are a few integers that are known before the program runs."""
        if self.op == "sizes":
            return np.array(self.attrs["values"], object).reshape(self.shape)
        if self.constant and self.constant.size <= SMALL and not self.is_float:
            return self.constant.array().astype(object)
        return None

    def __repr__(self) -> str:
        return f"{self.op}({self.dtype}{list(self.shape)})"


Operand: TypeAlias = Node | float


class Graph:
    def __init__(self) -> None:
        self.label = ""  # the front end's name for what is being built
        self._nodes: dict[Any, Node] = {}

    def forget(self) -> None:
        """Free the nodes that no result needs. A node that is built after this may repeat an earlier one."""
        self._nodes = {}

    def _intern(self, key: Any, op: str, inputs: Any, shape: Shape, dtype: np.dtype, attrs: dict[str, Any]) -> Node:
        node = self._nodes.get(key)
        if node is None:
            if dtype not in ELEMENTS:
                raise RefusalError(f"no kernel takes the type {dtype}")
            node = self._nodes[key] = Node(self, op, inputs, shape, dtype, attrs)
        return node

    def node(self, op: str, inputs: tuple[Any, ...], shape: Iterable[int], dtype: np.dtype, /, **attrs: Any) -> Node:
        shape = tuple([size if type(size) is int else settled(size) for size in shape])
        key = op, inputs, key_of(shape), dtype, key_of(tuple(attrs.values()))
        if found := self._nodes.get(key):
            return found
        if is_static(*shape):
            check_size(shape)
            if op in folding.ON_CONSTANTS and (folded := self._folded(op, inputs, shape, dtype, attrs, key[-1])):
                self._nodes[key] = folded
                return folded
        return self._intern(key, op, inputs, shape, dtype, attrs)

    def input(self, name: Any, shape: Iterable[int], dtype: np.dtype, strides: Shape | None = None) -> Node:
        """Contiguous, unless it has `strides`."""
        return self.node("input", (), shape, dtype, name=name, strides=strides)

    def constant(self, value: Any, dtype: Any = None) -> Node:
        value = value if isinstance(value, Constant) else Constant.of(np.asarray(value, dtype))
        return self._intern(value.key, "constant", (), value.shape, value.dtype, {"value": value})

    def sizes(self, values: Any, dtype: np.dtype = INT64) -> Node:
        """An array of ints and `Size` objects."""
        array = np.array(values, object)
        flat = tuple(map(settled, array.flat))
        if is_static(*flat):
            return self.constant(np.array(flat, np.int64).astype(dtype).reshape(array.shape))
        return self.node("sizes", (), array.shape, dtype, values=flat)

    def scalar(self, number: Any, dtype: np.dtype) -> Node:
        if isinstance(number, Size):
            return self.sizes(number).cast(dtype)
        with np.errstate(over="ignore"):
            return self.constant(np.asarray(number).astype(dtype))

    def _folded(self, op: str, inputs: Any, shape: Shape, dtype: np.dtype, attrs: Any, name: Any) -> Node | None:
        if not all(each.op in ("constant", "sizes") for each in inputs) or not _is_plain(tuple(attrs.values())):
            return None
        if op == "gather" and not all(
            _is_within(*pair, attrs["wraps"]) for pair in zip(inputs[1:], inputs[0].shape, strict=False)
        ):
            return None
        if op == "reduce" and 0 in inputs[0].shape:
            return None
        if any(each.op == "sizes" for each in inputs):
            return self._folded_sizes(op, inputs, shape, dtype, attrs)
        sources = [each.constant for each in inputs]
        grown = SMALL if op == "expand" else _MOST_GROWN
        if op != "concat" and math.prod(shape) > max(grown, *(source.size for source in sources)):
            return None
        if op not in ("transpose", "concat") and any(source.packed for source in sources):
            return None  # it would be unpacked for good
        undo = folding.undoing(op, [source.shape for source in sources], attrs)
        compute = functools.partial(folding.ON_CONSTANTS[op], **attrs)
        return self.constant(derived((op, name), sources, compute, shape, dtype, undo))

    def _folded_sizes(self, op: str, inputs: Any, shape: Shape, dtype: np.dtype, attrs: Any) -> Node | None:
        arrays = [each.numbers() for each in inputs]
        is_integer = dtype in (INT32, INT64) or op in COMPARISONS
        if op not in folding.ON_SIZES or not is_integer or math.prod(shape) > SMALL or attrs.get("how") == "mean":
            return None
        if any(array is None for array in arrays):
            return None
        if op not in folding.MOVES and any(type(n) is int and abs(n) > _LARGEST_SIZE for a in arrays for n in a.flat):
            return None
        if op in ("gather", "where"):  # these operands are constants
            chosen = slice(1, None) if op == "gather" else slice(1)
            arrays[chosen] = [each.constant.array() for each in inputs[chosen]]
        result = np.empty(shape, object)
        result[...] = folding.ON_SIZES[op](*arrays, **attrs)
        return self.sizes(result, dtype)

    def elementwise(self, op: str, inputs: tuple[Node, ...], dtype: np.dtype) -> Node:
        """It computes what a broadcast operand holds once, and broadcasts the result."""
        shape = broadcast(*(each.shape for each in inputs))
        if not any(each.op == "expand" for each in inputs):
            return self.node(op, inputs, shape, dtype)
        core = self.elementwise(op, tuple(each.inputs[0] if each.op == "expand" else each for each in inputs), dtype)
        return core if key_of(core.shape) == key_of(shape) else self.node("expand", (core,), shape, dtype, shape=shape)

    def apply(self, op: str, *operands: Operand) -> Node:
        """An elementwise operation on operands of one type. A Python number keeps the digits of the working type."""
        typed = [each for each in operands[op == "where" :] if isinstance(each, Node)]
        dtype = typed[0].dtype
        if any(each.dtype != dtype for each in typed) or (
            op == "where" and getattr(operands[0], "dtype", None) != BOOL
        ):
            raise TypeError(f"{op} has operands of the types {[str(getattr(each, 'dtype', '')) for each in operands]}")
        if not OPERATIONS[op].on(ELEMENTS[dtype]):
            raise RefusalError(f"no kernel computes {op} in {dtype}")
        working = ELEMENTS[dtype].wide.dtype
        inputs = tuple([each if isinstance(each, Node) else self.scalar(each, working) for each in operands])
        if same := _unchanged(op, inputs, dtype):
            return same
        return self.elementwise(op, inputs, BOOL if op in COMPARISONS else dtype)


def check_size(shape: Shape) -> None:
    if math.prod(shape) > MOST_ELEMENTS:
        raise ValueError(f"a value has shape {shape}, expected at most {MOST_ELEMENTS} elements")


def _is_plain(attribute: Any) -> bool:
    return all(map(_is_plain, attribute)) if type(attribute) is tuple else not isinstance(attribute, Size)


def _is_within(index: Node, size: int, wraps: bool) -> bool:
    """Otherwise the kernel reports it, if the program gets that far."""
    if not index.constant:
        return False
    values = index.constant.array()
    return bool(((values >= -size * wraps) & (values < size)).all())


def _unchanged(op: str, inputs: tuple[Node, ...], dtype: np.dtype) -> Node | None:
    """The operand that the result equals bit for bit, if there is one."""
    if op == "where" and inputs[0].constant and inputs[0].is_scalar:
        kept, others = inputs[2 - inputs[0].number], inputs
    elif op in ("mul", "div", "pow") or (op in ("add", "sub") and dtype not in FLOATS):
        neutral = int(op not in ("add", "sub"))
        sides = (inputs, inputs[::-1]) if op in ("mul", "add") else (inputs,)
        kept, others = next((a for a, b in sides if b.constant and b.number == neutral), None), inputs
    else:
        return None
    is_whole = kept and all(each is kept or (each.is_scalar and each.ndim <= kept.ndim) for each in others)
    return kept if is_whole and kept.dtype == dtype else None


def in_order(outputs: Iterable[Node]) -> list[Node]:
    """The nodes that the outputs need, each after its inputs."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(each, False) for each in reversed(node.inputs) if each is not None and each not in seen]
    return order
