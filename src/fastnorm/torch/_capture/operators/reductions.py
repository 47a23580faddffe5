"""Reductions, rankings and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fastnorm._graph import composites, layers, moves
from fastnorm._graph.composites import widened
from fastnorm._graph.ir import BOOL, Node, require
from fastnorm.torch._capture.operators.call import Call, Table, integer, listed


def _reduction(function: Callable[[Call, Node, Sequence[int]], Node]) -> Callable[..., Node]:
    """The function keeps the axes."""

    def translate(
        at: Call,
        x: Node,
        dim: Any = None,
        keepdim: bool = False,
        *,
        dtype: Any = None,
        axis: Any = None,
        keepdims: bool = False,
    ) -> Node:
        dim = axis if dim is None else dim
        axes = (x.ndim and dim is not None and listed([dim])) or range(x.ndim)
        y = function(at, x, axes)
        return y if keepdim or keepdims else moves.squeeze(y, axes)

    return translate


def _plain(how: str) -> Callable[..., Node]:
    def reduce(at: Call, x: Node, axes: Sequence[int]) -> Node:
        require(how not in ("max", "min") or x.size > 0, "it has no elements")
        return layers.reduce(at.node(x), how, axes)

    return _reduction(reduce)


def _variance(
    at: Call, x: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Node:
    require(not isinstance(dim, bool), "this form of it is not native")
    lost = int(unbiased) if correction is None else correction

    def variance(at: Call, x: Node, axes: Sequence[int]) -> Node:
        deviation = widened(x) - layers.reduce(widened(x), "mean", axes)
        if not lost:
            return layers.reduce(deviation * deviation, "mean", axes)
        count = math.prod(x.shape[axis] for axis in axes)
        return layers.reduce(deviation * deviation, "add", axes) / max(count - lost, 0)

    return _reduction(variance)(at, x, dim, keepdim)


def _vector_norm(at: Call, x: Node, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Node:
    require(ord in (1, 2), "its order is unusual")
    wide = widened(at.node(x))
    total = _reduction(lambda at, x, axes: layers.reduce(x, "add", axes))(
        at, wide * wide if ord == 2 else abs(wide), dim, keepdim
    )
    return total.apply("sqrt") if ord == 2 else total


def _norm(at: Call, x: Node, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Node:
    require(ord is None or (x.ndim if dim is None else len(listed([dim]))) == 1, "it is a norm of matrices")
    return _vector_norm(at, x, 2 if ord is None else ord, dim, keepdim)


def _arg(largest: bool) -> Callable[..., Node]:
    def translate(at: Call, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
        x, axis = (moves.view_as(x, [x.size]), 0) if dim is None else (x, dim)
        index = layers.arg_extreme(x, axis, largest)
        return index if keepdim else moves.squeeze(index, [axis])

    return translate


def _extreme(how: str) -> Callable[..., Any]:
    def translate(at: Call, x: Node, dim: Any = None, keepdim: bool = False, *, other: Node | None = None) -> Any:
        if other or isinstance(dim, Node):
            return at.node(x).apply(how, at.node(other or dim))
        values = _plain(how)(at, x, dim, keepdim)
        return values if dim is None else (values, _arg(how == "max")(at, x, dim, keepdim))

    return translate


def _top(at: Call, x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Node, Node]:
    indices = layers.top_indices(x, dim, integer(k), largest)
    return moves.gather(x, moves.indices_along(indices, dim)), indices


def _sort(at: Call, x: Node, dim: int = -1, descending: bool = False, *, stable: Any = None) -> tuple[Node, Node]:
    return _top(at, x, x.shape[dim], dim, descending)


def _histogram(at: Call, x: Node, bins: int = 100, min: float = 0, max: float = 0) -> Node:
    require(min < max, "its range depends on data")
    flat = moves.view_as(x, [x.size, 1])
    places = ((flat - min) * bins / (max - min)).apply("floor").apply("min", bins - 1)
    is_in = places.apply("eq", moves.iota(at.graph, bins).cast(x.dtype)) & (flat <= max)
    return layers.reduce(is_in.cast(x.dtype), "add", [0], keepdims=False)


def _bucketize(at: Call, x: Node, boundaries: Node, *, out_int32: bool = False, right: bool = False) -> Node:
    x, boundaries = moves.unsqueeze(x.cast(dtype := at.common_type()), -1), boundaries.cast(dtype)
    return layers.reduce(at.node(~(x < boundaries if right else x <= boundaries)), "add", [-1], keepdims=False)


OPERATORS: Table = {
    "sum": _plain("add"),
    "mean": _plain("mean"),
    "prod": _plain("mul"),
    "amax": _plain("max"),
    "amin": _plain("min"),
    "any": _reduction(lambda at, x, axes: layers.reduce(x.cast(BOOL), "max", axes)),
    "all": _reduction(lambda at, x, axes: layers.reduce(x.cast(BOOL), "min", axes)),
    "count_nonzero": _reduction(lambda at, x, axes: layers.reduce(at.node(x.cast(BOOL)), "add", axes)),
    "logsumexp": _reduction(lambda at, x, axes: composites.log_sum_exp(at.node(x), axes)),
    "var": _variance,
    "std": lambda *args, **kwargs: _variance(*args, **kwargs).apply("sqrt"),
    "linalg_vector_norm": _vector_norm,
    "linalg_norm": _norm,
    "max": _extreme("max"),
    "min": _extreme("min"),
    "argmax": _arg(largest=True),
    "argmin": _arg(largest=False),
    "topk": _top,
    "sort": _sort,
    "argsort": lambda *args, **kwargs: _sort(*args, **kwargs)[1],
    "bucketize": _bucketize,
    "histc": _histogram,
    "cumsum": lambda at, x, dim=None, *, dtype=None, axis=None: layers.running(
        at.node(x), "add", axis if dim is None else dim
    ),
    "cumprod": lambda at, x, dim, *, dtype=None: layers.running(at.node(x), "mul", dim),
    "softmax": lambda at, x, dim, dtype=None: layers.softmax(at.node(x), [dim]),
    "log_softmax": lambda at, x, dim, dtype=None: composites.log_softmax(at.node(x), [dim]),
}
