"""Nodes that move elements without computing on them. The first four are views, which cost nothing as a rule."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastnorm._graph.constant import SMALL, derived
from fastnorm._graph.ir import BOOL, INT64, Graph, Node, Operand, check_size
from fastnorm._graph.sizes import (
    broadcast,
    inverse,
    is_one,
    is_static,
    key_of,
    normal_axes,
    normal_axis,
    quotient,
    settled,
)
from fastnorm._plan.operand import Shape

ENDLESS = 1 << 60  # an index beyond any axis. A recipe cannot compute with much more


def _sizes(shape: Iterable[int]) -> Shape:
    sizes = tuple(map(settled, shape))
    if any(size < 0 for size in sizes):
        raise ValueError(f"the shape {sizes} has a negative size")
    return sizes


def view_as(x: Node, shape: Iterable[int]) -> Node:
    """`reshape`, for a shape that is known to fit."""
    shape = tuple(map(settled, shape))
    x = x.inputs[0] if x.op == "reshape" else x
    if key_of(shape) == key_of(x.shape):
        return x
    if x.op == "expand" and x.inputs[0].is_scalar:
        return expand(view_as(x.inputs[0], ()), shape)
    return x.graph.node("reshape", (x,), shape, x.dtype, shape=shape)


def reshape(x: Node, shape: Iterable[int]) -> Node:
    """One size may be -1."""
    sizes = list(map(settled, shape))
    open_axes = [axis for axis, size in enumerate(sizes) if size == -1]
    if len(open_axes) == 1:
        others = sizes[: open_axes[0]] + sizes[open_axes[0] + 1 :]
        if math.prod(others) > 0:
            sizes[open_axes[0]] = quotient(x.shape, others)
    if any(size < 0 for size in sizes) or math.prod(sizes) != x.size:
        raise ValueError(f"an array of shape {x.shape} cannot take the shape {tuple(sizes)}")
    return view_as(x, sizes)


def transpose(x: Node, order: Iterable[int]) -> Node:
    order = tuple(normal_axis(axis, x.ndim) for axis in order)
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"{order} is no order of {x.ndim} axes")
    if x.op == "transpose":
        x, order = x.inputs[0], tuple(x.attrs["order"][axis] for axis in order)
    if order == tuple(range(x.ndim)):
        return x
    if x.constant and x.ndim == 2 and len(x.constant.sources) == 1 and x.constant.sources[0].packed:
        return x.graph.constant(x.constant.sources[0])  # a packed weight, turned back
    return x.graph.node("transpose", (x,), [x.shape[axis] for axis in order], x.dtype, order=order)


def strided(x: Node, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Node:
    """A part that is known to lie within `x`."""
    starts, steps, shape = (tuple(map(settled, each)) for each in (starts, steps, shape))
    if key_of((starts, steps, shape)) == ((0,) * x.ndim, (1,) * x.ndim, key_of(x.shape)):
        return x
    if x.op == "slice":
        first, hops = x.attrs["starts"], x.attrs["steps"]
        starts = tuple(before + start * hop for before, start, hop in zip(first, starts, hops, strict=True))
        x, steps = x.inputs[0], tuple(step * hop for step, hop in zip(steps, hops, strict=True))
    return x.graph.node("slice", (x,), shape, x.dtype, starts=starts, steps=steps, shape=shape)


def expand(x: Node, shape: Iterable[int]) -> Node:
    """Broadcast both ways."""
    shape = broadcast(_sizes(shape), x.shape)
    x = x.inputs[0] if x.op == "expand" else x
    if key_of(shape) == key_of(x.shape):
        return x
    check_size(shape)
    return x.graph.node("expand", (x,), shape, x.dtype, shape=shape)


def spread(x: Node, shape: Shape) -> Node:
    """`expand` to a fixed shape, after which a constant is still one."""
    if x.constant and is_static(*shape) and x.shape != shape:
        return x.graph.constant(derived("spread", [x.constant], lambda a: np.broadcast_to(a, shape), shape, x.dtype))
    return expand(x, shape)


def with_size(shape: Sequence[int], axis: int, *sizes: int) -> Shape:
    """With these sizes in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def narrow(x: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    axis = normal_axis(axis, x.ndim)
    starts, steps = with_size((0,) * x.ndim, axis, start), with_size((1,) * x.ndim, axis, step)
    return strided(x, starts, steps, with_size(x.shape, axis, count))


def _bound(index: int | None, size: int, default: int, low: int, high: int) -> int:
    """By guards, which nearly always go one way, so that the result is one of the given objects."""
    if index is None:
        return default
    if is_static(index) and abs(index) >= ENDLESS:
        return high if index > 0 else low
    index = index + size if index < 0 else index
    return low if index < low else min(index, high)


def cut(x: Node, axis: int, start: int | None, stop: int | None, step: int = 1) -> Node:
    """Python's slice of one axis."""
    size, step = x.shape[normal_axis(axis, x.ndim)], max(-ENDLESS, min(int(step), ENDLESS))
    if step == 0:
        raise ValueError("a slice has a step of 0")
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first = _bound(start, size, low if step > 0 else high, low, high)
    end = _bound(stop, size, high if step > 0 else low, low, high)
    length = end - first if step > 0 else first - end
    if step > 0 and end is size and is_static(start) and start and start < 0 and first is not low:
        length = -start  # so that the last position is one for every call
    if length <= 0:
        return narrow(x, axis, 0, 0)
    count = length if abs(step) == 1 else (length - 1) // abs(step) + 1
    return narrow(x, axis, first, count, 1 if is_one(count) else step)


def split(x: Node, axis: int, counts: Sequence[int]) -> list[Node]:
    size, parts, start = x.shape[normal_axis(axis, x.ndim)], [], 0
    if any(count < 0 for count in counts) or sum(counts) != size:
        raise ValueError(f"an axis of {size} cannot be split into {list(counts)}")
    for count in counts:
        parts.append(narrow(x, axis, start, count))
        start += count
    return parts


def flip(x: Node, axis: int) -> Node:
    return cut(x, axis, None, None, -1)


def select(x: Node, axis: int, index: int) -> Node:
    """Without that axis."""
    axis = normal_axis(axis, x.ndim)
    if not -x.shape[axis] <= index or index >= x.shape[axis]:
        raise IndexError(f"index {index} is out of range for an axis of {x.shape[axis]}")
    return view_as(narrow(x, axis, index + x.shape[axis] if index < 0 else index, 1), with_size(x.shape, axis))


def unsqueeze(x: Node, *axes: int) -> Node:
    """The axes count in the result."""
    sizes, new = iter(x.shape), normal_axes(axes, x.ndim + len(axes))
    return view_as(x, [1 if axis in new else next(sizes) for axis in range(x.ndim + len(axes))])


def squeeze(x: Node, axes: Iterable[int]) -> Node:
    axes = normal_axes(axes, x.ndim)
    if any(x.shape[axis] != 1 for axis in axes):
        raise ValueError(f"the axes {axes} of the shape {x.shape} cannot be dropped, expected sizes of 1")
    return view_as(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def with_rank(x: Node, ndim: int) -> Node:
    return view_as(x, (1,) * (ndim - x.ndim) + x.shape)


def along(vector: Node, axis: int, ndim: int) -> Node:
    """Ready to broadcast along one of `ndim` axes."""
    return view_as(vector, with_size((1,) * ndim, axis, vector.size))


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(x.ndim) if axis != normal_axis(source, x.ndim)]
    order.insert(normal_axis(destination, x.ndim), source)
    return transpose(x, order)


def swap_last(x: Node) -> Node:
    return move_axis(x, -1, -2)


def full(graph: Graph, shape: Iterable[int], value: Any, dtype: np.dtype) -> Node:
    return expand(graph.scalar(value, dtype), shape)


def iota(graph: Graph, count: int) -> Node:
    count = settled(count)
    check_size((count,))
    if is_static(count) and count <= SMALL * SMALL:
        return graph.constant(np.arange(count, dtype=np.int64))
    return graph.node("iota", (), (count,), INT64)


def positions(x: Node, axis: int) -> Node:
    """The index of each element of `x` along one axis, ready to broadcast."""
    return along(iota(x.graph, x.shape[axis]), normal_axis(axis, x.ndim), x.ndim)


def concat(parts: Sequence[Node], axis: int) -> Node:
    first, axis = parts[0], normal_axis(axis, parts[0].ndim)
    for part in parts[1:]:
        if part.ndim != first.ndim or with_size(part.shape, axis) != with_size(first.shape, axis):
            raise ValueError(f"the shapes {first.shape} and {part.shape} cannot be joined along axis {axis}")
        if part.dtype != first.dtype:
            raise TypeError(f"the types {first.dtype} and {part.dtype} cannot be joined")
    kept = tuple(part for part in parts if key_of(part.shape[axis]) != 0) or (first,)
    shape = with_size(first.shape, axis, sum(part.shape[axis] for part in kept))
    return kept[0] if len(kept) == 1 else first.graph.node("concat", kept, shape, first.dtype, axis=axis)


def stack(parts: Sequence[Node], axis: int) -> Node:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def tile(x: Node, repeats: Sequence[int]) -> Node:
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = view_as(x, [size for _, own in pairs for size in (1, own)])
    return view_as(expand(spread, [size for pair in pairs for size in pair]), map(math.prod, pairs))


def pad(x: Node, margins: Sequence[tuple[int, int]], value: Operand = 0) -> Node:
    """`margins` holds the elements to add before and after each axis. Negative ones cut."""
    added = tuple((settled(max(before, 0)), settled(max(after, 0))) for before, after in margins)
    if key_of(added) != ((0, 0),) * x.ndim:
        shape = tuple(size + before + after for size, (before, after) in zip(x.shape, added, strict=True))
        check_size(shape)
        filler = view_as(value, ()) if isinstance(value, Node) else x.graph.scalar(value, x.dtype)
        x = x.graph.node("pad", (x, filler.cast(x.dtype)), shape, x.dtype, margins=added)
    for axis, margin in enumerate(margins):
        cuts = [-each if each < 0 else 0 for each in margin]
        x = narrow(x, axis, cuts[0], _sizes([x.shape[axis] - sum(cuts)])[0])
    return x


def _indices(indices: Sequence[Node]) -> tuple[tuple[Node, ...], Shape]:
    if any(index.dtype.kind not in "iu" for index in indices):
        raise TypeError(f"indices have the types {[str(index.dtype) for index in indices]}, expected integers")
    return tuple(index.cast(INT64) for index in indices), broadcast(*(index.shape for index in indices))


def gather(x: Node, indices: Sequence[Node], wraps: bool = True) -> Node:
    """NumPy's ``x[tuple(indices)]``. With `wraps`, a negative index counts from the end."""
    if len(indices) > x.ndim:
        raise ValueError(f"{len(indices)} indices are too many for the shape {x.shape}")
    indices, shape = _indices(indices)
    return x.graph.node("gather", (x, *indices), shape + x.shape[len(indices) :], x.dtype, wraps=wraps)


def take(x: Node, index: Node, axis: int, wraps: bool = True) -> Node:
    axis = normal_axis(axis, x.ndim)
    if index.number is not None and not index.is_float and (wraps or index.number >= 0):
        return view_as(select(x, axis, index.number), with_size(x.shape, axis, *index.shape))
    picked = gather(move_axis(x, axis, 0), [index], wraps)
    order = [*range(index.ndim, index.ndim + axis), *range(index.ndim), *range(index.ndim + axis, picked.ndim)]
    return transpose(picked, order)


def indices_along(index: Node, axis: int) -> list[Node]:
    """Those that take `index` along one axis, and an element's own position along the others."""
    return [index if each == normal_axis(axis, index.ndim) else positions(index, each) for each in range(index.ndim)]


def scatter(x: Node, indices: Sequence[Node], updates: Node, combine: str = "set", wraps: bool = True) -> Node:
    """A copy of `x` in which ``x[tuple(indices)]`` is combined with the updates, which broadcast."""
    if len(indices) > x.ndim or updates.dtype != x.dtype:
        raise ValueError(f"{len(indices)} indices and updates in {updates.dtype} do not fit {x.dtype}{list(x.shape)}")
    indices, picked = _indices(indices)
    shape = picked + x.shape[len(indices) :]
    if broadcast(shape, updates.shape) != shape:
        raise ValueError(f"the updates have shape {updates.shape}, expected {shape}")
    return x.graph.node(
        "scatter", (x, updates, *indices), x.shape, x.dtype, picked=picked, combine=combine, wraps=wraps
    )


def true_positions(mask: Node) -> Node:
    """A vector as long as the mask, which starts with the flat positions of its true elements."""
    return mask.graph.node("nonzero", (view_as(mask.cast(BOOL), [mask.size]),), [mask.size], INT64)


def last_then_back(x: Node, axis: int, function: Any) -> Node:
    """Apply a function of the last axis to another."""
    order = [*(each for each in range(x.ndim) if each != normal_axis(axis, x.ndim)), normal_axis(axis, x.ndim)]
    return transpose(function(transpose(x, order)), inverse(order))
