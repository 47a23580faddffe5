"""Views, and functions that only rearrange elements."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fastnorm._graph import composites, moves
from fastnorm._graph.ir import Node, require
from fastnorm._graph.sizes import broadcast, normal_axis
from fastnorm.torch._capture.operators.call import Call, Table, integer, listed


def _view(at: Call, x: Node, *sizes: Any, size: Any = None, shape: Any = None) -> Node:
    require(not any(isinstance(each, torch.dtype) for each in sizes), "it reads bytes as another type")
    return moves.reshape(x, listed(sizes, shape or size))


def _swapped(at: Call, x: Node, dim0: int, dim1: int) -> Node:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return moves.transpose(x, order)


def _squeeze(at: Call, x: Node, dim: Any = None) -> Node:
    axes = range(x.ndim) if dim is None or not x.ndim else listed([dim])
    return moves.squeeze(x, [axis for axis in axes if x.shape[axis] == 1])


def _expand(at: Call, x: Node, *sizes: Any, size: Any = None) -> Node:
    given = listed(sizes, size)
    shape = tuple(x.shape[axis - len(given)] if each == -1 else each for axis, each in enumerate(given))
    if broadcast(shape, x.shape) != shape:
        raise ValueError("it cannot be expanded")
    return moves.expand(x, shape)


def _flatten(at: Call, x: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    first, last = (normal_axis(each, max(x.ndim, 1)) for each in (start_dim, end_dim))
    return moves.view_as(x, (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def _unflatten(at: Call, x: Node, dim: int, sizes: Sequence[int]) -> Node:
    return moves.reshape(x, moves.with_size(x.shape, normal_axis(dim, x.ndim), *sizes))


def _narrow(at: Call, x: Node, dim: int, start: Any, length: Any) -> Node:
    start, length = integer(start), integer(length)
    start = start + x.shape[dim] if start < 0 else start
    if start < 0 or length < 0 or start + length > x.shape[dim]:
        raise IndexError("it is out of range")
    return moves.narrow(x, dim, start, length)


def _split(at: Call, x: Node, split_size: Any, dim: int = 0) -> list[Node]:
    sizes = split_size
    if not isinstance(sizes, (list, tuple)):
        count = max(operator.index((x.shape[dim] + sizes - 1) // sizes), 1)
        last = x.shape[dim] - sizes * (count - 1)
        sizes = [sizes] * (count - 1) + [sizes if last == sizes else last]
    return moves.split(x, dim, listed([sizes]))


def _tensor_split(at: Call, x: Node, parts: Any, dim: int = 0) -> list[Node]:
    if isinstance(parts, (list, tuple)):
        return [moves.cut(x, dim, *bounds) for bounds in itertools.pairwise([0, *listed([parts]), None])]
    size, spare = divmod(x.shape[dim], count := operator.index(integer(parts)))
    return moves.split(x, dim, [size + 1 if index < spare else size for index in range(count)])


def _move_axes(at: Call, x: Node, source: Any, destination: Any) -> Node:
    sources, places = ([normal_axis(axis, x.ndim) for axis in listed([each])] for each in (source, destination))
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return moves.transpose(x, order)


def _broadcast(at: Call, *given: Any) -> list[Node]:
    tensors = given[0] if isinstance(given[0], (list, tuple)) else given
    return [moves.expand(each, broadcast(*(other.shape for other in tensors))) for each in tensors]


def _cat(at: Call, tensors: Sequence[Node], dim: int = 0, *, axis: int | None = None) -> Node:
    ndim = max(each.ndim for each in tensors)
    parts = [at.node(each) for each in tensors if each.ndim == ndim or each.size != 0]  # it skips an empty vector
    return moves.concat(parts, dim if axis is None else axis)


def _repeat(at: Call, x: Node, *given: Any, repeats: Any = None) -> Node:
    counts = listed(given, repeats)
    return moves.tile(moves.with_rank(x, max(len(counts), x.ndim)), [1] * (x.ndim - len(counts)) + counts)


def _repeat_interleave(at: Call, x: Node, repeats: Any, dim: int | None = None, *, output_size: Any = None) -> Node:
    x, axis = (moves.view_as(x, [x.size]), 0) if dim is None else (x, normal_axis(dim, x.ndim))
    spread = moves.expand(moves.unsqueeze(x, axis + 1), moves.with_size(x.shape, axis, x.shape[axis], integer(repeats)))
    return moves.view_as(spread, moves.with_size(x.shape, axis, x.shape[axis] * integer(repeats)))


def _roll(at: Call, x: Node, shifts: Any, dims: Any = ()) -> Node:
    if not listed([dims]):
        return moves.view_as(_roll(at, moves.view_as(x, [x.size]), shifts, 0), x.shape)
    for shift, axis in zip(listed([shifts]), listed([dims]), strict=True):
        size = x.shape[axis]
        head, tail = moves.split(x, axis, [size - shift % size, shift % size]) if size else (x, x)
        x = moves.view_as(moves.concat([tail, head], axis), x.shape)
    return x


def _pad(at: Call, x: Node, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Node:
    sizes = listed([pad])
    margins = [(0, 0)] * (x.ndim - len(sizes) // 2) + list(zip(sizes[::2], sizes[1::2], strict=True))[::-1]
    if mode == "constant":
        return moves.pad(x, margins, value or 0)
    return composites.pad_from_itself(x, margins, {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode])


def _meshgrid(at: Call, *given: Any, indexing: str | None = None) -> list[Node]:
    vectors = given[0] if isinstance(given[0], (list, tuple)) else given
    axes = [1, 0, *range(2, len(vectors))] if indexing == "xy" and len(vectors) > 1 else range(len(vectors))
    return _broadcast(at, [moves.along(each, axis, len(vectors)) for each, axis in zip(vectors, axes, strict=True)])


def _pixel_shuffle(at: Call, x: Node, upscale_factor: int) -> Node:
    (*lead, channels, height, width), r = x.shape, upscale_factor
    blocks = moves.transpose(
        moves.reshape(x, (math.prod(lead), channels // r**2, r, r, height, width)), (0, 1, 4, 2, 5, 3)
    )
    return moves.view_as(blocks, (*lead, channels // r**2, height * r, width * r))


def _pixel_unshuffle(at: Call, x: Node, downscale_factor: int) -> Node:
    (*lead, channels, height, width), r = x.shape, downscale_factor
    blocks = moves.transpose(
        moves.reshape(x, (math.prod(lead), channels, height // r, r, width // r, r)), (0, 1, 3, 5, 2, 4)
    )
    return moves.view_as(blocks, (*lead, channels * r**2, height // r, width // r))


def _diff(
    at: Call, x: Node, n: int = 1, dim: int = -1, prepend: Node | None = None, append: Node | None = None
) -> Node:
    x = moves.concat([at.node(each) for each in (prepend, x, append) if each], dim)
    for _ in range(n):
        x = moves.cut(x, dim, 1, None).apply("xor" if x.dtype == bool else "sub", moves.cut(x, dim, None, -1))
    return x


VIEWS: Table = {
    "view": _view,
    "view_as": lambda at, x, other: moves.reshape(x, other.shape),
    "unflatten": _unflatten,
    "transpose swapaxes swapdims": _swapped,
    "t T": lambda at, x: moves.transpose(x, range(x.ndim)[::-1]),
    "mT": lambda at, x: moves.swap_last(x),
    "permute": lambda at, x, *order, dims=None: moves.transpose(x, listed(order, dims)),
    "movedim moveaxis": _move_axes,
    "squeeze": _squeeze,
    "unsqueeze": lambda at, x, dim: moves.unsqueeze(x, dim),
    "expand broadcast_to": _expand,
    "expand_as": lambda at, x, other: _expand(at, x, other.shape),
    "narrow": _narrow,
    "select": lambda at, x, dim, index: moves.select(x, dim, integer(index)),
    "split split_with_sizes": _split,
    "tensor_split": _tensor_split,
    "chunk": lambda at, x, chunks, dim=0: _split(at, x, (x.shape[dim] + chunks - 1) // chunks, dim),
    "unbind": lambda at, x, dim=0: [moves.select(x, dim, index) for index in range(x.shape[dim])],
    "atleast_1d": lambda at, x: moves.with_rank(x, max(x.ndim, 1)),
    "atleast_2d": lambda at, x: moves.with_rank(x, max(x.ndim, 2)),
    "detach data": lambda at, x: x,
}
COPIES_OR_VIEWS: Table = {
    "reshape": _view,
    "reshape_as": VIEWS["view_as"],
    "flatten ravel": _flatten,
    "contiguous": lambda at, x, memory_format=None: x,
}
OPERATORS: Table = (
    VIEWS
    | COPIES_OR_VIEWS
    | {
        "cat concat concatenate": _cat,
        "stack": lambda at, tensors, dim=0, *, axis=None: moves.stack(
            list(map(at.node, tensors)), dim if axis is None else axis
        ),
        "repeat tile": _repeat,
        "repeat_interleave": _repeat_interleave,
        "flip": lambda at, x, *given, dims=None: functools.reduce(moves.flip, listed(given, dims), x),
        "roll": _roll,
        "pad": _pad,
        "meshgrid": _meshgrid,
        "broadcast_tensors": _broadcast,
        "pixel_shuffle": _pixel_shuffle,
        "pixel_unshuffle": _pixel_unshuffle,
        "diff": _diff,
    }
)
