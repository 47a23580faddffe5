"""Arithmetic, comparisons and activations."""

import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes

from fastnorm._graph import composites, moves
from fastnorm._graph.composites import clip, where, widened
from fastnorm._graph.ir import BOOL, Node, require
from fastnorm._graph.sizes import is_static
from fastnorm.torch._capture.operators.call import Call, Table

_SAME_NAME = "abs neg sqrt exp expm1 log log1p tanh sigmoid erf sin cos atan silu relu6"


def _unary(function: Callable[..., Node]) -> Callable[..., Node]:
    return lambda at, x, *options, **keywords: function(at.node(x), *options, **keywords)


def _binary(function: Callable[[Any, Any], Node]) -> Callable[..., Node]:
    def translate(at: Call, x: Any, other: Any) -> Node:
        first = at.operand(x) if isinstance(other, Node) else at.node(x)
        return function(first, at.operand(other))

    return translate


def _apply(name: str) -> Callable[[Any, Any], Node]:
    return lambda a, b: (a if isinstance(a, Node) else b).graph.apply(name, a, b)


def _comparison(function: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    def translate(at: Call, x: Any, other: Any) -> Node:
        dtype = at.common_type()
        require(dtype.kind != "u" or isinstance(other, Node) or 0 <= other < 256, "it compares beyond the type's range")
        return function(at.node(x, dtype), at.node(other, dtype))

    return translate


def _logical(name: str) -> Callable[..., Node]:
    return lambda at, x, other: x.cast(BOOL).apply(name, other.cast(BOOL))


def _sum(name: str) -> Callable[..., Node]:
    return lambda at, x, other, *, alpha=1: _binary(_apply(name))(
        at, x, other if alpha == 1 else at.operand(other) * alpha
    )


def _nonzero_divisor(x: Any, other: Any) -> None:
    if isinstance(other, Node) and other.number is None:
        is_safe = other.is_float or (other.constant and other.constant.array().all())
    else:
        is_safe = getattr(x, "is_float", False) or getattr(other, "number", other) != 0
    require(is_safe, "PyTorch raises if an integer divisor is 0")


def _modulo(name: str) -> Callable[[Any, Any], Node]:
    return lambda a, b: _nonzero_divisor(a, b) or _apply(name)(a, b)  # type: ignore[func-returns-value]


def _floor_divide(a: Any, b: Any) -> Node:
    typed = a if isinstance(a, Node) else b
    a, b = (each if isinstance(each, Node) else typed.graph.scalar(each, typed.dtype) for each in (a, b))
    rest = _modulo("rem")(a, b)
    whole = (a - rest) / b - (~rest.apply("eq", 0) & ((rest < 0) ^ (b < 0))).cast(a.dtype)
    return where(b.apply("eq", 0), a / b, whole.apply("rint")) if a.is_float else whole


def _divide(at: Call, x: Any, other: Any, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return _binary(_floor_divide)(at, x, other)
    y = _binary(_modulo("div") if rounding_mode else _apply("div"))(at, x, other)
    return y.apply("trunc") if rounding_mode and y.is_float else y


def _power(at: Call, x: Any, exponent: Any) -> Node:
    return composites.power(at.node(x), at.operand(exponent) if is_static(exponent) else int(exponent))


def _clamp(at: Call, x: Node, min: Any = None, max: Any = None) -> Node:
    return clip(at.node(x), at.operand(min), at.operand(max))


def _whole(name: str) -> Callable[..., Node]:
    return lambda at, x: x.apply(name) if x.is_float else x


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    return where(x * beta > threshold, x, (x * beta).apply("softplus") / beta)


def _nan_to_num(x: Node, nan: float | None = 0, posinf: float | None = None, neginf: float | None = None) -> Node:
    largest = float(ml_dtypes.finfo(x.dtype).max)
    y = where(x.apply("eq", math.inf), largest if posinf is None else posinf, where(composites.is_nan(x), nan or 0, x))
    return where(x.apply("eq", -math.inf), -largest if neginf is None else neginf, y)


def _logit(x: Node, eps: float | None = None) -> Node:
    x = widened(x) if eps is None else clip(widened(x), eps, 1 - eps)
    return (x / (1 - x)).apply("log")


def _where(at: Call, condition: Node, input: Any, other: Any) -> Node:
    return where(condition.cast(BOOL), at.node(input), at.node(other))


def _glu(at: Call, x: Node, dim: int = -1) -> Node:
    value, gate = moves.split(x, dim, [x.shape[dim] // 2] * 2)
    return value * gate.apply("sigmoid")


def _prelu(at: Call, x: Node, weight: Node) -> Node:
    return composites.leaky_relu(x, moves.along(weight, 1, x.ndim) if x.ndim > 1 else moves.view_as(weight, ()))


OPERATORS: Table = {name: _unary(operator.methodcaller("apply", name)) for name in _SAME_NAME.split()} | {
    "add": _sum("add"),
    "sub subtract": _sum("sub"),
    "rsub": lambda at, x, other, *, alpha=1: _sum("sub")(at, other, x, alpha=alpha),
    "mul multiply": _binary(_apply("mul")),
    "div truediv true_divide divide": _divide,
    "floordiv floor_divide": _binary(_floor_divide),
    "mod remainder": _binary(_modulo("mod")),
    "fmod": _binary(_modulo("rem")),
    "pow": _power,
    "maximum": _binary(_apply("max")),
    "minimum": _binary(_apply("min")),
    "addcmul": lambda at, x, a, b, *, value=1: at.node(x) + at.node(a) * at.node(b) * value,
    "addcdiv": lambda at, x, a, b, *, value=1: at.node(x) + at.node(a) * value / at.node(b),
    "negative": _unary(operator.neg),
    "exp2": _unary(lambda x: x.graph.apply("pow", 2, x)),
    "tan": _unary(lambda x: widened(x).apply("sin") / widened(x).apply("cos")),
    "logit": _unary(_logit),
    "lerp": lambda at, x, end, weight: x + (end - x) * at.operand(weight),
    "square": _unary(lambda x: x * x),
    "rsqrt": _unary(lambda x: 1 / x.apply("sqrt")),
    "reciprocal": _unary(lambda x: 1 / x),
    "log2": _unary(lambda x: x.apply("log") / math.log(2)),
    "log10": _unary(lambda x: x.apply("log") / math.log(10)),
    "sign": _unary(lambda x: where(composites.is_nan(x), 0, x.apply("sign"))),
    **{name: _whole(name) for name in ("floor", "ceil", "trunc")},
    "round": _whole("rint"),
    "eq": _comparison(lambda a, b: a.apply("eq", b)),
    "ne not_equal": _comparison(lambda a, b: ~a.apply("eq", b)),
    **{
        f"{name} {long}": _comparison(getattr(operator, name))
        for name, long in [("lt", "less"), ("gt", "greater"), ("le", "less_equal"), ("ge", "greater_equal")]
    },
    **{f"{name} bitwise_{name}": _binary(_apply(name)) for name in ("and", "or", "xor")},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    "invert bitwise_not": _unary(operator.invert),
    "logical_not": lambda at, x: ~x.cast(BOOL),
    "isnan": lambda at, x: composites.is_nan(x),
    "isinf": lambda at, x: abs(x).apply("eq", math.inf) if x.is_float else composites.is_nan(x),
    "isfinite": lambda at, x: abs(x) < math.inf if x.is_float else x.apply("eq", x),
    "nan_to_num": _unary(_nan_to_num),
    "where": _where,
    "Tensor.where": lambda at, x, condition, other: _where(at, condition, x, other),
    "masked_fill": lambda at, x, mask, value: _where(at, mask, value, x),
    "clamp clip": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda at, x, max: _clamp(at, x, None, max),
    "hardtanh": lambda at, x, min_val=-1.0, max_val=1.0: _clamp(at, x, min_val, max_val),
    "relu": _unary(lambda x: x.apply("relu") if x.is_float else x.apply("max", 0)),
    "gelu": _unary(lambda x, approximate="none": x.apply({"none": "gelu", "tanh": "gelu_tanh"}[approximate])),
    "leaky_relu": _unary(lambda x, negative_slope=0.01: composites.leaky_relu(x, negative_slope)),
    "elu": _unary(lambda x, alpha=1.0: composites.elu(x, alpha)),
    "celu": _unary(lambda x, alpha=1.0: where(x < 0, (x / alpha).apply("expm1") * alpha, x)),
    "threshold": _unary(lambda x, threshold, value: where(x <= threshold, value, x)),
    "selu": _unary(lambda x: composites.elu(x, 1.6732632423543772) * 1.0507009873554805),
    "hardsigmoid": _unary(composites.hard_sigmoid),
    "hardswish": _unary(lambda x: x * composites.hard_sigmoid(x)),
    "mish": _unary(composites.mish),
    "softplus": _unary(_softplus),
    "log_sigmoid": _unary(lambda x: -(-x).apply("softplus")),
    "glu": _glu,
    "prelu": _prelu,
    "dropout feature_dropout alpha_dropout": lambda at, x, p, train: x,
    "triu": lambda at, x, diagonal=0: composites.triangle(x, diagonal, upper=True),
    "tril": lambda at, x, diagonal=0: composites.triangle(x, diagonal, upper=False),
}
