"""Sizes that pass through floats, as in ``ceil(width / 2)``, as the integers that they are."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastnorm._graph import folding
from fastnorm._graph.constant import SMALL
from fastnorm._graph.ir import INT32, INT64, Node, RefusalError, require
from fastnorm._graph.sizes import is_static

_EXACT = 1 << 23  # below it, float32 holds a numerator, and rounds no quotient to a whole number
_FINEST = 1 << 10  # of denominators
_DEEPEST = 16


def _expect(condition: object) -> None:
    require(condition, "floats could round it")


class _Ratio(NamedTuple):
    top: Any
    bottom: int = 1

    @property
    def exact(self) -> "_Ratio":
        """Any other has been rounded, which only `floor` and `ceil` forget."""
        _expect(self.bottom.bit_count() == 1)
        return self


def _checked(top: Any, bottom: int = 1) -> _Ratio:
    _expect(bottom <= _FINEST and top < _EXACT and top > -_EXACT)
    return _Ratio(top, bottom)


def _of_number(number: Any) -> _Ratio:
    _expect(not isinstance(number, float) or abs(number) < _EXACT)
    return _checked(*number.as_integer_ratio()) if isinstance(number, float) else _checked(number)


def _sum(combine: Callable[[Any, Any], Any]) -> Callable[[_Ratio, _Ratio], _Ratio]:
    return lambda a, b: _checked(combine(a.exact.top * b.bottom, b.exact.top * a.bottom), a.bottom * b.bottom)


def _quotient(a: _Ratio, b: _Ratio) -> _Ratio:
    _expect(is_static(b.top) and b.top > 0)
    return _checked(a.exact.top * b.exact.bottom, a.bottom * b.top)


def _floor(a: _Ratio) -> _Ratio:
    return _Ratio(a.top // a.bottom if a.bottom > 1 else a.top)


def _ceil(a: _Ratio) -> _Ratio:
    return _floor(_Ratio(a.top + (a.bottom - 1), a.bottom))


def _truncated(a: _Ratio) -> _Ratio:
    return _ceil(a) if a.top < 0 else _floor(a)


_OPERATIONS: dict[str, Callable[..., _Ratio]] = {
    "cast": lambda a: a,
    "add": _sum(operator.add),
    "sub": _sum(operator.sub),
    "mul": lambda a, b: _checked(a.exact.top * b.exact.top, a.bottom * b.bottom),
    "div": _quotient,
    "neg": lambda a: _Ratio(-a.top, a.bottom),
    "max": lambda a, b: b if a.exact.top * b.bottom < b.exact.top * a.bottom else a,
    "min": lambda a, b: a if a.exact.top * b.bottom < b.exact.top * a.bottom else b,
    "floor": _floor,
    "ceil": _ceil,
    "trunc": _truncated,
}
_MOVES = "reshape", "slice", "concat", "expand"


def _each(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    spread = np.broadcast_arrays(*arrays)
    results = map(function, *(array.flat for array in spread))
    return np.fromiter(results, object, spread[0].size).reshape(spread[0].shape)


def _ratios(node: Node, found: dict[Node, np.ndarray], depth: int = 0) -> np.ndarray:
    _expect(depth < _DEEPEST and is_static(*node.shape) and node.size <= SMALL and node.dtype.itemsize >= 4)
    if node not in found:
        if node.constant or node.op == "sizes":
            numbers = node.constant.array().astype(object) if node.constant else node.numbers()
            found[node] = _each(_of_number, numbers)
        else:
            _expect(node.is_float and (node.op in _OPERATIONS or node.op in _MOVES))
            _expect(is_static(*node.attrs.get("starts", ()), *node.attrs.get("steps", ())))
            inputs = [_ratios(each, found, depth + 1) for each in node.inputs]
            is_move = node.op in _MOVES
            found[node] = (
                folding.MOVES[node.op](*inputs, **node.attrs) if is_move else _each(_OPERATIONS[node.op], *inputs)
            )
    return found[node]


def cast(x: Node, dtype: np.dtype) -> Node:
    """`x.cast(dtype)`, which gives sizes again if floats were computed from sizes without rounding."""
    if not x.is_float or x.constant or dtype not in (INT32, INT64):
        return x.cast(dtype)
    try:
        return x.graph.sizes(_each(lambda ratio: _truncated(ratio).top, _ratios(x, {})), dtype)
    except RefusalError:
        return x.cast(dtype)
