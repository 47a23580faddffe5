"""Appending to a key-value cache where it lies.

A tensor may grow into the spare room of its memory only if nothing else can see that memory, so no one can tell.
"""

import functools
import math
import operator
import sys
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastnorm._graph.ir import Node
from fastnorm._graph.moves import with_size
from fastnorm._graph.sizes import key_of
from fastnorm._plan.operand import Shape, contiguous_strides
from fastnorm._plan.size import choose, larger
from fastnorm.torch._bridge.host import arrays

reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
_tensor_users = Tensor._use_count  # type: ignore[attr-defined]
_storage_users = torch._C._storage_Use_Count
_address = operator.attrgetter("_cdata")
# Python's references to a tensor: the cache's, two lists', its array's and the counter's own. Then PyTorch's, and
# those to its storage, of which one is the object that is asked. Then whether it has room, in a block of ours.
_ALONE = 5, 1, 2, True, True
_blocks: dict[int, Shape] = {}  # the strides of the storages that were made here, which no array or file shares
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


def spare_elements(whole: Node, axis: int) -> int:
    """After those of `whole`, if the given tensor's strides are those of a block that it starts; else negative."""
    strides = whole.inputs[0].attrs["strides"]
    positions = strides[axis - 1] // larger(strides[axis], 1)
    usual = contiguous_strides(with_size(whole.shape, axis, positions))
    fits = functools.reduce(operator.and_, map(operator.eq, usual, strides), whole.size > 0)
    return choose(fits, (positions - whole.shape[axis]) * strides[axis], -1)


def cramped(tensors: Sequence[Tensor], spares: Sequence[int]) -> list[int]:
    """Which of them must move. `spares` holds the elements that each has to spare if it starts its block."""
    storages = [*map(Tensor.untyped_storage, tensors)]
    # By `map`, since each step of decoding passes through here for every layer.
    users = map(sys.getrefcount, tensors), map(_tensor_users, tensors), map(_storage_users, map(_address, storages))
    has_room = map(operator.le, map(Tensor.storage_offset, tensors), spares)
    is_ours = map(operator.eq, map(_blocks.get, map(id, storages)), map(Tensor.stride, tensors))
    return [at for at, facts in enumerate(zip(*users, has_room, is_ours, strict=True)) if facts != _ALONE]


def with_room(tensor: Tensor, axis: int, shape: Shape) -> Tensor:
    """A copy. The spare room holds zeros, since saving a tensor writes all its memory."""
    room = with_size(shape, axis, shape[axis] + max(_LEAST_ROOM, shape[axis] // 2))
    block = torch.from_numpy(np.zeros(math.prod(room) * tensor.itemsize, np.uint8)).view(tensor.dtype)
    _blocks[key := id(block.untyped_storage())] = contiguous_strides(room)
    weakref.finalize(block.untyped_storage(), _blocks.pop, key)
    copy: Tensor = reinterpret(block, tensor.shape, contiguous_strides(room), 0)
    np.copyto(*arrays.of(copy, tensor))
    return copy
