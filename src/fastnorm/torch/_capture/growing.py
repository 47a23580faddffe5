"""Appending to a key-value cache where it lies.

A tensor may grow into the spare room of its memory only if nothing else can see that memory, so no one can tell.
"""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastnorm._graph.ir import Node
from fastnorm._graph.moves import with_size
from fastnorm._graph.sizes import key_of
from fastnorm._plan.operand import Shape, contiguous_strides
from fastnorm.torch._bridge.host import arrays

reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
_storage_users = torch._C._storage_Use_Count
_OWN_REFERENCES = 4  # the cache's, the list of leaves, the array on it, and the argument that counts them
_LEAST_ROOM = 64  # positions


class Growth(NamedTuple):
    """A result that is a given tensor with more positions, less some first ones."""

    leaf: int
    whole: Node
    axis: int
    dropped: int


def growth_of(result: Node, candidates: Sequence[int]) -> Growth | None:
    whole = result.inputs[0] if result.op == "slice" else result
    if whole.op != "concat" or whole.inputs[0].op != "input" or whole.inputs[0].attrs["name"] not in candidates:
        return None
    axis, dropped = whole.attrs["axis"], 0
    if result is not whole:
        starts, dropped = result.attrs["starts"], result.attrs["starts"][axis]
        is_window = key_of(with_size(result.shape, axis)) == key_of(with_size(whole.shape, axis))
        if not is_window or any(key_of(with_size(starts, axis))) or result.attrs["steps"] != (1,) * result.ndim:
            return None
    return Growth(whole.inputs[0].attrs["name"], whole, axis, dropped) if axis else None


@functools.lru_cache(maxsize=64)
def _capacity(others: Shape, strides: Shape, axis: int) -> tuple[int, int]:
    """The positions and the elements of the block whose strides these are, or zeros."""
    shape = (*others[:axis], strides[axis - 1] // max(strides[axis], 1), *others[axis:])
    return (shape[axis], math.prod(shape)) if contiguous_strides(shape) == strides and all(shape) else (0, 0)


def has_room(leaves: list[Any], leaf: int, axis: int, shape: Shape) -> bool:
    if sys.getrefcount(leaves[leaf]) > _OWN_REFERENCES:
        return False
    tensor = leaves[leaf]
    strides, storage = tensor.stride(), tensor.untyped_storage()
    positions, elements = _capacity(shape[:axis] + shape[axis + 1 :], strides, axis)
    fits = positions and tensor.storage_offset() + shape[axis] * strides[axis] <= strides[axis - 1]
    is_alone = tensor._use_count() == 1 and _storage_users(storage._cdata) == 2
    return bool(fits and is_alone and getattr(storage, "_is_a_cache", None) == (storage._cdata, elements))


def with_room(tensor: Tensor, axis: int, shape: Shape) -> Tensor:
    """A copy. The spare room holds zeros, since saving a tensor writes all its memory."""
    room = with_size(shape, axis, shape[axis] + max(_LEAST_ROOM, shape[axis] // 2))
    block = torch.from_numpy(np.zeros(math.prod(room) * tensor.itemsize, np.uint8)).view(tensor.dtype)
    storage: Any = block.untyped_storage()
    storage._is_a_cache = storage._cdata, block.numel()  # so no array, file or other process shares it
    copy: Tensor = reinterpret(block, tensor.shape, contiguous_strides(room), 0)
    np.copyto(*arrays.of(copy, tensor))
    return copy
