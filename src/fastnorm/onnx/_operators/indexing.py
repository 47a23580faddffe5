"""Operators that pick or place elements by index."""

import math

from fastnorm._graph import layers, moves
from fastnorm._graph.composites import where
from fastnorm._graph.ir import BOOL, INT64, Node
from fastnorm._graph.sizes import normal_axis
from fastnorm.onnx._operators.site import Site, Table

_REDUCTIONS = {"none": "set", "add": "add", "mul": "mul", "max": "max", "min": "min"}


def _along(at: Site, x: Node, index: Node) -> list[Node]:
    if index.ndim != x.ndim:
        raise ValueError(f"the indices have shape {index.shape}, expected as many axes as {x.shape}")
    return moves.indices_along(index, at["axis"])


def _columns(indices: Node) -> list[Node]:
    return [moves.select(indices, -1, column) for column in range(indices.shape[-1])]


def _gather_nd(at: Site, x: Node, indices: Node) -> Node:
    batch, columns = at.get("batch_dims", 0), _columns(indices)
    if not columns or x.shape[:batch] != columns[0].shape[:batch]:
        raise ValueError(f"the indices have shape {indices.shape}, which does not fit {x.shape}")
    return moves.gather(x, [*(moves.positions(columns[0], axis) for axis in range(batch)), *columns])


def _scatter_elements(at: Site, x: Node, index: Node, updates: Node) -> Node:
    return moves.scatter(x, _along(at, x, index), updates, at.choice("reduction", _REDUCTIONS, "none"))


def _scatter_nd(at: Site, x: Node, indices: Node, updates: Node) -> Node:
    return moves.scatter(x, _columns(indices), updates, at.choice("reduction", _REDUCTIONS, "none"))


def _true_positions(at: Site, x: Node) -> Node:
    mask = x.cast(BOOL)
    count = at.number(layers.reduce(mask.cast(INT64), "add", range(x.ndim)))
    return moves.narrow(moves.true_positions(mask), 0, 0, count)


def _nonzero(at: Site, x: Node) -> Node:
    flat = _true_positions(at, x)
    if not x.ndim:
        return moves.full(at.graph, (0, flat.size), 0, INT64)
    steps = at.graph.sizes([[math.prod(x.shape[axis + 1 :])] for axis in range(x.ndim)])
    return (flat / steps).apply("rem", at.graph.sizes([[size] for size in x.shape]))


def _compress(at: Site, x: Node, condition: Node) -> Node:
    source = moves.view_as(x, [x.size]) if at.get("axis") is None else x
    return moves.take(source, _true_positions(at, condition), at.get("axis", 0))


def _one_hot(at: Site, indices: Node, depth: Node, values: Node) -> Node:
    count, axis = at.number(depth.cast(INT64)), normal_axis(at["axis"], indices.ndim + 1)
    index = moves.unsqueeze(indices.cast(INT64), axis)
    is_hot = where(index < 0, index + count, index).apply(
        "eq", moves.along(moves.iota(at.graph, count), axis, index.ndim)
    )
    return where(is_hot, moves.select(values, 0, 1), moves.select(values, 0, 0))


def _top_k(at: Site, x: Node, k: Node | None = None) -> tuple[Node, Node]:
    indices = layers.top_indices(x, at["axis"], at.number(k) if k else at["k"], bool(at.get("largest", 1)))
    return moves.gather(x, moves.indices_along(indices, at["axis"])), indices


OPERATORS: Table = {
    "Gather": lambda at, x, index: moves.take(x, index, at["axis"]),
    "GatherElements": lambda at, x, index: moves.gather(x, _along(at, x, index)),
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "NonZero": _nonzero,
    "Compress": _compress,
    "OneHot": _one_hot,
    "TopK": _top_k,
}
