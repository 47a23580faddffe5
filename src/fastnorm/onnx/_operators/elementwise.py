"""Arithmetic, comparisons, activations, casts and random numbers."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from fastnorm._graph import composites, moves, ratios
from fastnorm._graph.composites import clip, where
from fastnorm._graph.ir import BOOL, FLOAT32, Node, require
from fastnorm.onnx._operators.site import Site, Table
from fastnorm.onnx._tensors import dtype_of

_SAME_NAME = """
    Abs Neg Sign Ceil Floor Sqrt Exp Expm1 Log Log1p Erf Tanh Sigmoid Softplus Sin Cos Atan
    Not And Or Xor Add Sub Mul Div Where
"""
_DIRECT = {name: name.lower() for name in _SAME_NAME.split()}
_DIRECT |= {f"Bitwise{name}": name.lower() for name in ("Not", "And", "Or", "Xor")}
_DIRECT |= {"Round": "rint", "Equal": "eq", "Less": "lt", "LessOrEqual": "le"}


def _direct(name: str) -> Callable[..., Node]:
    return lambda at, *operands: at.graph.apply(name, *operands)


def _variadic(name: str) -> Callable[..., Node]:
    return lambda at, *operands: functools.reduce(lambda a, b: a.apply(name, b), operands)


def _clip(at: Site, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    bounds = (moves.view_as(each, ()) if each and each.is_scalar else each for each in (low, high))
    return clip(x, *bounds) if at.opset >= 11 else clip(x, at.get("min"), at.get("max"))


def _is_inf(at: Site, x: Node) -> Node:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if at[name]]
    found = (x.apply("eq", sign * math.inf) for sign in signs)
    return functools.reduce(operator.or_, found, moves.full(at.graph, x.shape, False, BOOL))


def _power(at: Site, x: Node, exponent: Node) -> Node:
    wide = np.promote_types(composites.widened(exponent).dtype, composites.widened(x).dtype)
    is_wider = x.is_float and exponent.is_float and not exponent.constant and wide != composites.widened(x).dtype
    return composites.power(x.cast(wide), exponent).cast(x.dtype) if is_wider else composites.power(x, exponent)


def _dropout(at: Site, x: Node, ratio: Node | None = None, training: Node | None = None) -> tuple[Node, Node]:
    require(not training or not at.number(training), "it is in training mode")
    return x, moves.full(at.graph, x.shape, 1, BOOL if at.opset >= 10 else x.dtype)


def _random(is_normal: bool) -> Callable[..., Node]:
    def translate(at: Site, like: Node | None = None) -> Node:
        dtype = dtype_of(at["dtype"]) if at.get("dtype") or not like else like.dtype
        drawn = at.seed(), id(at.step), like.shape if like else tuple(at["shape"])
        if is_normal:
            return (composites.random_normal(*drawn) * at["scale"] + at["mean"]).cast(dtype)
        require(dtype.itemsize >= FLOAT32.itemsize, "rounding to 16 bits could reach its upper bound")
        return composites.random_uniform(*drawn).cast(dtype) * (at["high"] - at["low"]) + at["low"]

    return translate


OPERATORS: Table = {name: _direct(own) for name, own in _DIRECT.items()} | {
    "Greater": lambda at, a, b: a > b,
    "GreaterOrEqual": lambda at, a, b: a >= b,
    "Max": _variadic("max"),
    "Min": _variadic("min"),
    "Sum": _variadic("add"),
    "Mean": lambda at, *operands: _variadic("add")(at, *operands) / len(operands),
    "Mod": lambda at, a, b: a.apply("rem" if at["fmod"] else "mod", b),
    "BitShift": lambda at, a, b: a.apply(at.choice("direction", {"LEFT": "shift_left", "RIGHT": "shift_right"}), b),
    "Pow": _power,
    "Reciprocal": lambda at, x: 1 / x,
    "Tan": lambda at, x: x.apply("sin") / x.apply("cos"),
    "IsNaN": lambda at, x: composites.is_nan(x),
    "IsInf": _is_inf,
    "Clip": _clip,
    "Relu": lambda at, x: x.apply("relu") if x.is_float else x.apply("max", 0),
    "LeakyRelu": lambda at, x: composites.leaky_relu(x, at["alpha"]),
    "PRelu": lambda at, x, slope: composites.leaky_relu(x, slope),
    "Elu": lambda at, x: composites.elu(x, at["alpha"]),
    "Selu": lambda at, x: composites.elu(x, at["alpha"]) * at["gamma"],
    "Celu": lambda at, x: where(x < 0, (x / at["alpha"]).apply("expm1") * at["alpha"], x),
    "HardSigmoid": lambda at, x: composites.hard_sigmoid(x, at["alpha"], at["beta"]),
    "HardSwish": lambda at, x: x * composites.hard_sigmoid(x),
    "Mish": lambda at, x: composites.mish(x),
    "Gelu": lambda at, x: x.apply(at.choice("approximate", {"none": "gelu", "tanh": "gelu_tanh"})),
    "Cast": lambda at, x: ratios.cast(x, dtype_of(at["to"])),
    "CastLike": lambda at, x, like: ratios.cast(x, like.dtype),
    "Dropout": _dropout,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _random(is_normal=True)),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _random(is_normal=False)),
}
