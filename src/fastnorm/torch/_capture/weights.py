"""A model's tensors as leaves of its graphs, and the guard that follows them through any change."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastnorm._graph import moves
from fastnorm._graph.constant import Constant
from fastnorm._graph.ir import Graph, Node, RefusalError, require
from fastnorm._runtime.objects import TYPE
from fastnorm._runtime.watching import Untouched
from fastnorm.torch._bridge.host import DTYPES, arrays
from fastnorm.torch._bridge.packed import PackedTensor
from fastnorm.torch._bridge.store import ProductStore, Store

_CLASS_AND_TENSOR = TYPE, object.__basicsize__  # the words of a tensor's object that `swap_tensors` changes
_COMPARED_BYTES = 32 << 10  # a tensor up to this size is a constant, whose bytes each call compares


def view_of(tensor: Tensor) -> np.ndarray:
    try:
        return arrays.of(tensor)[0]
    except NotImplementedError:
        raise RefusalError(f"no kernel reads a {type(tensor).__name__} of {tensor.dtype} on {tensor.device}") from None


def element_strides(array: np.ndarray) -> tuple[int, ...]:
    return tuple(stride // array.itemsize for stride in array.strides)


def packed_constant(store: Store, packed: Any, shape: tuple[int, ...]) -> Constant:
    dtype = DTYPES[store.form.dtype]
    constant = Constant(lambda: store.unpack(packed).astype(dtype, copy=False), shape, dtype)
    constant.packed = packed if isinstance(store, ProductStore) else None
    return constant


class Constants:
    """A block's, so that all its graphs fold and lay out each weight once.

    If `frozen`, large plain tensors are constants too. If `live`, not even small ones are.
    """

    def __init__(self, frozen: bool = False, live: bool = False) -> None:
        self.frozen, self.live = frozen, live
        self.stores: dict[Constant, Store] = {}
        self._kept: dict[Any, tuple[Any, Constant]] = {}

    def of_store(self, store: Store) -> Constant:
        packed = store.packed()
        if id(packed) not in self._kept:
            self._kept[id(packed)] = packed, packed_constant(store, packed, store.form.shape)
        self.stores[self._kept[id(packed)][1]] = store
        return self._kept[id(packed)][1]

    def of_rows(self, whole: Constant, start: int, stop: int) -> Constant:
        store: Any = self.stores[whole]
        shape = stop - start, whole.shape[1]
        return whole.form(("rows", start, stop), lambda: packed_constant(store, store.rows(start, stop), shape))

    def of_bytes(self, array: np.ndarray, contents: bytes) -> Constant:
        key = array.dtype, array.shape, contents
        if key not in self._kept:
            self._kept[key] = None, Constant.of(np.frombuffer(contents, array.dtype).reshape(array.shape))
        return self._kept[key][1]

    def of_frozen(self, tensor: Tensor) -> Constant:
        key = id(tensor), tensor.data_ptr(), tensor._version
        if key not in self._kept:
            self._kept[key] = tensor, Constant.of(view_of(tensor.detach()))
        return self._kept[key][1]


class Weights:
    """Those that one graph reads. A large plain tensor is read where it lies at each call."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.live: dict[Any, np.ndarray] = {}
        self.compared: list[tuple[np.ndarray, bytes]] = []
        self._packed: list[Any] = []
        self._plain: list[Tensor] = []
        self._frozen: list[Tensor] = []

    def node(self, graph: Graph, tensor: Any) -> Node:
        require(not (tensor.requires_grad and torch.is_grad_enabled()), "a weight wants a gradient")
        if type(tensor) is PackedTensor:
            self._packed.append(tensor)
            node = graph.constant(self.constants.of_store(tensor.store))
            return moves.swap_last(node) if tensor.is_transposed else node
        array = view_of(tensor.detach())  # whose storage then stays, and so lends its address to no other
        self._plain.append(tensor)
        if array.nbytes <= _COMPARED_BYTES and array.flags.c_contiguous and not self.constants.live:
            self.compared.append((array, contents := array.tobytes()))
            return graph.constant(self.constants.of_bytes(array, contents))
        if self.constants.frozen:
            self._frozen.append(tensor)
            return graph.constant(self.constants.of_frozen(tensor))
        self.live[name := ("weight", len(self.live))] = array
        return graph.input(name, array.shape, array.dtype, element_strides(array))

    def seal(self) -> None:
        self._plain_guard, self._packed_guard = _guard_of_forms(self._plain), _guard_of_forms(self._packed)
        self._addresses, self._packings = self._plain_state(), self._packed_state()
        self._untouched: Untouched | None = None

    def _plain_state(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._plain), *(each._version for each in self._frozen)]

    def _packed_state(self) -> list[Any]:
        return [(each.store, each.store.packed()) for each in self._packed]

    def _packed_hold(self) -> bool:
        if self._untouched and not torch.is_grad_enabled():
            return True
        if not self._packed_guard.check(*self._packed):
            return False
        if not self._untouched:
            stores = [each.store for each in self._packed]
            untouched = Untouched([each.__dict__ for each in (*self._packed, *stores)], self._packed, _CLASS_AND_TENSOR)
            if self._packed_state() != self._packings:
                return False
            self._untouched = None if any(store.is_lent for store in stores) else untouched
        return True

    def hold(self) -> bool:
        """To be asked before the `compared` arrays are read, whose memory may have been resized."""
        return self._plain_guard.check(*self._plain) and self._plain_state() == self._addresses and self._packed_hold()


def _guard_of_forms(tensors: Sequence[Tensor]) -> Any:
    guards: Any = torch._C._dynamo.guards
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
