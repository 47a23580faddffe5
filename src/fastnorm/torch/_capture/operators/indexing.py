"""Indexing, and functions that pick or place elements."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnorm._graph import moves
from fastnorm._graph.composites import where
from fastnorm._graph.ir import BOOL, INT64, Node, require
from fastnorm._graph.sizes import broadcast, inverse, normal_axis
from fastnorm._plan.size import Size
from fastnorm.torch._capture.aliases import written
from fastnorm.torch._capture.operators.call import Call, Table, integer


def _as_tensor(x: Node, numbers: Any) -> Node:
    require(all(type(each) in (int, Size) for each in np.array(numbers, object).flat), "its index is unusual")
    return x.graph.sizes(numbers)


def _items(x: Node, index: Any) -> list[Any]:
    """One for each axis, and None for a new one."""
    is_many = isinstance(index, tuple) or (isinstance(index, list) and any(type(each) is not int for each in index))
    require(
        not (is_many and isinstance(index, list) and any(isinstance(each, Size) for each in index)),
        "its index is unusual",
    )
    items = [
        _as_tensor(x, each) if isinstance(each, (list, tuple, range)) else each
        for each in (index if is_many else [index])
    ]
    for each in items:
        require(not isinstance(each, bool) and getattr(each, "dtype", INT64).kind == "i", "its shape depends on a mask")
    rest = [slice(None)] * (x.ndim - sum(each is not None and each is not ... for each in items))
    place = next((at for at, each in enumerate(items) if each is ...), len(items))
    return [*items[:place], *rest, *items[place + 1 :]]


def _basic(x: Node, items: Sequence[Any]) -> tuple[Node, dict[int, Node]]:
    """The view that all but the tensors choose, and those tensors by its axes."""
    axis, picks = 0, {}
    for item in items:
        item = item.number if isinstance(item, Node) and not item.ndim and item.number is not None else item
        if item is None:
            x = moves.unsqueeze(x, axis)
        elif isinstance(item, slice):
            x = moves.cut(x, axis, integer(item.start), integer(item.stop), integer(item.step) or 1)
        elif isinstance(item, Node):
            picks[axis] = item
        else:
            x = moves.select(x, axis, item)
            continue
        axis += 1
    return x, picks


def _picked_first(x: Node, picks: dict[int, Node]) -> tuple[list[int], list[int]]:
    """The order that puts the picked axes first, and the one that then puts a result's where PyTorch has them."""
    count, first = max(each.ndim for each in picks.values()), min(picks)
    before = first if max(picks) - first == len(picks) - 1 else 0
    after = [*range(count, count + before), *range(count), *range(count + before, count + x.ndim - len(picks))]
    return [*picks, *(axis for axis in range(x.ndim) if axis not in picks)], after


def _getitem(at: Call, x: Node, index: Any) -> Node:
    x, picks = _basic(x, _items(x, index))
    at.is_view = not picks
    if not picks:
        return x
    require(all(each.ndim for each in picks.values()), "it takes a view at a place that depends on data")
    order, back = _picked_first(x, picks)
    return moves.transpose(moves.gather(moves.transpose(x, order), list(picks.values())), back)


def _fitted(value: Node, shape: tuple[int, ...]) -> Node:
    spread = moves.expand(moves.squeeze(value, range(max(value.ndim - len(shape), 0))), shape)
    if spread.shape != shape:
        raise ValueError("the values do not fit")
    return spread


def _setitem(at: Call, x: Node, index: Any, value: Any) -> Node:
    value = at.node(value)
    if isinstance(index, Node) and index.dtype == BOOL:
        require(value.is_scalar and index.shape == x.shape[: index.ndim], "its shape depends on a mask")
        return where(moves.view_as(index, index.shape + (1,) * (x.ndim - index.ndim)), moves.view_as(value, ()), x)
    items = _items(x, index)
    part, picks = _basic(x, items)
    if picks:
        order, back = _picked_first(part, picks)
        turned, indices = moves.transpose(part, order), list(picks.values())
        values = moves.transpose(
            _fitted(value, moves.transpose(moves.gather(turned, indices), back).shape), inverse(back)
        )
        value = moves.transpose(moves.scatter(turned, indices, values), inverse(order))
    return written(x, lambda base: _basic(base, items)[0], _fitted(value, part.shape))


def _within(x: Node, index: Node, dim: int) -> list[Node]:
    if any(
        own > size for axis, (own, size) in enumerate(zip(index.shape, x.shape, strict=True)) if axis != dim % x.ndim
    ):
        raise IndexError("the index is too large")
    return moves.indices_along(index, dim)


def _scatter(combine: str) -> Callable[..., Node]:
    def translate(at: Call, x: Node, dim: int, index: Node, src: Any = None, *, value: Any = None) -> Node:
        updates = at.node(value if src is None else src)
        if updates.ndim:
            _within(updates, index, dim)
            updates = moves.strided(updates, [0] * x.ndim, [1] * x.ndim, index.shape)
            require(index.shape[dim] <= src.shape[dim], "its index is too large")
        return moves.scatter(x, _within(x, index, dim), updates, combine, wraps=False)

    return translate


def _by_index(combine: str) -> Callable[..., Node]:
    def translate(at: Call, x: Node, dim: int, index: Node, source: Node) -> Node:
        turned, updates = (moves.move_axis(each, dim, 0) for each in (x, source))
        if updates.shape != (index.size, *turned.shape[1:]):
            raise ValueError("the source does not fit")
        changed = moves.scatter(turned, [moves.view_as(index, [index.size])], updates, combine, wraps=False)
        return moves.move_axis(changed, 0, dim)

    return translate


def _index_fill(at: Call, x: Node, dim: int, index: Node, value: Any) -> Node:
    changed = moves.scatter(moves.move_axis(x, dim, 0), [moves.view_as(index, [index.size])], at.node(value))
    return moves.move_axis(changed, 0, dim)


def _take_along(at: Call, x: Node, indices: Node, dim: int) -> Node:
    axis = normal_axis(dim, x.ndim)
    others = broadcast(moves.with_size(x.shape, axis, 1), moves.with_size(indices.shape, axis, 1))
    x, indices = (moves.expand(each, moves.with_size(others, axis, each.shape[axis])) for each in (x, indices))
    return moves.gather(x, moves.indices_along(indices, axis), wraps=False)


def _one_hot(at: Call, x: Node, num_classes: int = -1) -> Node:
    require(num_classes >= 0, "its shape depends on data")
    checked = moves.take(moves.iota(at.graph, num_classes), x, 0, wraps=False)
    return moves.unsqueeze(checked, -1).apply("eq", moves.iota(at.graph, num_classes))


def _unfold(at: Call, x: Node, dimension: int, size: int, step: int) -> Node:
    axis = normal_axis(dimension, x.ndim)
    require(x.shape[axis] >= size, "its window is too large")
    starts = moves.iota(at.graph, (x.shape[axis] - size) // step + 1) * step
    return moves.move_axis(moves.take(x, moves.unsqueeze(starts, 1) + moves.iota(at.graph, size), axis), axis + 1, -1)


OPERATORS: Table = {
    "getitem": _getitem,
    "setitem": _setitem,
    "embedding": lambda at, weight, indices, *_: moves.gather(weight, [indices], wraps=False),
    "index_select": lambda at, x, dim, index: moves.take(x, moves.view_as(index, [index.size]), dim, wraps=False),
    "gather": lambda at, x, dim, index, *, sparse_grad=False: moves.gather(x, _within(x, index, dim), wraps=False),
    "scatter": _scatter("set"),
    "scatter_add": _scatter("add"),
    "index_copy": _by_index("set"),
    "index_add": _by_index("add"),
    "index_fill": _index_fill,
    "take_along_dim": _take_along,
    "one_hot": _one_hot,
    "unfold": _unfold,
}
