"""Operations on constants and on shapes, done in NumPy while a graph is built."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnorm._graph.sizes import inverse, quotient
from fastnorm._simd.element import FLOATS

_Function = Callable[..., Any]


def _in_float64(function: _Function) -> _Function:
    return lambda *arrays: function(*(array.astype(np.float64) for array in arrays))


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    return a / b if a.dtype in FLOATS else (a - np.fmod(a, b)) // b


def _slice(x: np.ndarray, *, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Any:
    for axis, (start, step, size) in enumerate(zip(starts, steps, shape, strict=True)):
        x = x.swapaxes(0, axis)[start::step][:size].swapaxes(0, axis)
    return x


def _reduce(x: np.ndarray, *, how: str, axes: tuple[int, ...]) -> Any:
    wide = x.astype(np.float64) if x.dtype in FLOATS else x
    return getattr(np, {"add": "sum", "mul": "prod"}.get(how, how))(wide, axes, keepdims=True)


# These take the node's attributes, and serve constants and shapes alike.
MOVES: dict[str, _Function] = {
    "reshape": lambda x, *, shape: x.reshape(shape),
    "transpose": lambda x, *, order: x.transpose(order),
    "slice": _slice,
    "expand": lambda x, *, shape: np.broadcast_to(x, shape),
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "gather": lambda x, *indices, wraps: x[indices],
    "reduce": _reduce,
}

ON_CONSTANTS: dict[str, _Function] = MOVES | {
    "cast": lambda x: x,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "mod": np.mod,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "min": np.minimum,
    "max": np.maximum,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "where": np.where,
    "pow": _in_float64(np.power),
    "erf": _in_float64(np.vectorize(math.erf, otypes=[float])),
    "sigmoid": _in_float64(lambda x: 1 / (1 + np.exp(-x))),
    **{name: _in_float64(getattr(np, name)) for name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint")},
}


def _toward_zero(a: int, b: int) -> int:
    if b == 0:
        return 0
    return quotient([a], [b]) if a >= 0 and b > 0 else abs(a) // abs(b) * (1 if (a < 0) == bool(b < 0) else -1)


def _each(function: _Function, operands: int = 2) -> _Function:
    return np.frompyfunc(function, operands, 1)


# A comparison adds a guard, so that its result is a constant, and a size that is chosen by it stays the same object.
ON_SIZES: dict[str, _Function] = MOVES | {
    "cast": lambda x: x,
    "add": _each(operator.add),
    "sub": _each(operator.sub),
    "mul": _each(operator.mul),
    "div": _each(_toward_zero),
    "rem": _each(lambda a, b: b and a - b * _toward_zero(a, b)),
    "mod": _each(lambda a, b: b and a % b),
    "neg": _each(operator.neg, 1),
    "abs": _each(abs, 1),
    "min": _each(min),
    "max": _each(max),
    "eq": _each(lambda a, b: a is b or bool(a == b)),
    "lt": _each(lambda a, b: bool(a < b)),
    "le": _each(lambda a, b: bool(a <= b)),
    "where": np.where,
}


def undoing(op: str, shapes: Sequence[tuple[int, ...]], attrs: dict[str, Any]) -> _Function | None:
    """What gives the operands back from the result, if the operation loses nothing."""
    if op == "reshape":
        return lambda y: [y.reshape(shapes[0])]
    if op == "transpose":
        return lambda y: [y.transpose(inverse(attrs["order"]))]
    if op == "concat":
        return lambda y: np.split(y, np.cumsum([shape[attrs["axis"]] for shape in shapes[:-1]]), attrs["axis"])
    return None
