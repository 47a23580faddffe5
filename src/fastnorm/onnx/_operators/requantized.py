"""ONNX Runtime's operators from bytes to bytes. Each is a float operator, whose inputs come with a scale and a zero."""

from collections.abc import Callable

import numpy as np

from fastnorm._graph import composites, layers, moves
from fastnorm._graph.ir import FLOAT32, Node, require
from fastnorm._graph.sizes import normal_axis
from fastnorm.onnx._operators.quantized import centred, integer_product, saturated
from fastnorm.onnx._operators.site import Site, Table
from fastnorm.onnx._operators.windows import average_pool

_Optional = Node | None


def _rounded(y: Node, scale: Node, zero: _Optional, dtype: np.dtype) -> Node:
    return saturated(y / moves.reshape(scale, ()), zero and moves.reshape(zero, ()), dtype)


def as_floats(x: Node, scale: Node, zero: _Optional) -> Node:
    return centred(x, zero and moves.reshape(zero, ()), FLOAT32) * moves.reshape(scale, ())


def _unary(function: Callable[[Site, Node], Node]) -> Callable[..., Node]:
    def translate(at: Site, x: Node, x_scale: Node, x_zero: _Optional, scale: Node, zero: _Optional = None) -> Node:
        require(not at.get("channels_last"), "its channels are last")
        return _rounded(function(at, as_floats(x, x_scale, x_zero)), scale, zero, x.dtype)

    return translate


def _binary(name: str) -> Callable[..., Node]:
    def translate(at: Site, *given: Node) -> Node:
        y = as_floats(*given[:3]).apply(name, as_floats(*given[3:6]))
        return _rounded(y, given[6], (*given, None)[7], given[0].dtype)

    return translate


def _concat(at: Site, scale: Node, zero: Node, *given: Node) -> Node:
    parts = [
        _rounded(as_floats(*given[first : first + 3]), scale, zero, zero.dtype) for first in range(0, len(given), 3)
    ]
    return moves.concat(parts, at["axis"])


def _softmax(at: Site, x: Node) -> Node:
    axis = normal_axis(at.get("axis", -1), x.ndim)
    return layers.softmax(x, [axis] if at["opset"] >= 13 else range(axis, x.ndim))


def _gemm(
    at: Site, a: Node, a_scale: Node, a_zero: Node, b: Node, b_scale: Node, b_zero: Node, *rest: _Optional
) -> Node:
    bias, scale, zero = (*rest, None, None, None)[:3]
    a, b = (moves.swap_last(x) if at.get(name) else x for x, name in ((a, "transA"), (b, "transB")))
    sums = integer_product(at, a, b, a_zero, b_zero)
    y = (sums + bias if bias else sums).cast(FLOAT32) * (a_scale * b_scale * at.get("alpha", 1.0))
    return _rounded(y, scale, zero, zero.dtype) if scale and zero else y


_OPERATORS: Table = {
    "QLinearAdd": _binary("add"),
    "QLinearMul": _binary("mul"),
    "QLinearSigmoid": _unary(lambda at, x: x.apply("sigmoid")),
    "QLinearLeakyRelu": _unary(lambda at, x: composites.leaky_relu(x, at.get("alpha", 0.01))),
    "QLinearGlobalAveragePool": _unary(lambda at, x: layers.reduce(x, "mean", range(2, x.ndim))),
    "QLinearAveragePool": _unary(average_pool),
    "QLinearSoftmax": _unary(_softmax),
    "QLinearConcat": _concat,
    "QGemm": _gemm,
}
OPERATORS: Table = {f"com.microsoft.{name}": translate for name, translate in _OPERATORS.items()}
