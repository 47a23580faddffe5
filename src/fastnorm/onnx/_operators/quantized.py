"""The operators of quantised files. Sums of integers are exact."""

import numpy as np

from fastnorm._graph import composites, layers, moves
from fastnorm._graph.composites import widened
from fastnorm._graph.ir import FLOAT32, FLOAT64, INT32, Node, require
from fastnorm._graph.sizes import normal_axis
from fastnorm.onnx._operators.site import Site, Table
from fastnorm.onnx._operators.windows import conv
from fastnorm.onnx._tensors import dtype_of


def _placed(at: Site, parameter: Node, x: Node) -> Node:
    """A scale or a zero point, ready to broadcast against `x`."""
    if parameter.size == 1:
        return moves.view_as(parameter, ())
    axis = normal_axis(at.get("axis", 1), x.ndim)
    if not at.get("block_size"):
        return moves.along(parameter, axis, x.ndim)
    repeats = moves.with_size((1,) * (x.ndim + 1), axis + 1, at["block_size"])
    spread = moves.tile(moves.unsqueeze(parameter, axis + 1), repeats)
    return moves.cut(moves.reshape(spread, moves.with_size(parameter.shape, axis, -1)), axis, 0, x.shape[axis])


def saturated(x: Node, zero: Node | None, dtype: np.dtype) -> Node:
    require(dtype.kind in "iu" and dtype.itemsize <= 2, f"no kernel rounds to {dtype}")
    x = widened(x).apply("rint")
    return composites.clip(x + zero.cast(x.dtype) if zero else x, np.iinfo(dtype).min, np.iinfo(dtype).max).cast(dtype)


def _quantize(at: Site, x: Node, scale: Node, zero: Node | None = None) -> Node:
    dtype = zero.dtype if zero else dtype_of(at.get("output_dtype") or 2)
    working = dtype_of(at["precision"]) if at.get("precision") else scale.dtype
    require(working.itemsize >= 4, "it divides in 16 bits")
    return saturated(x.cast(working) / _placed(at, scale, x).cast(working), zero and _placed(at, zero, x), dtype)


def centred(x: Node, zero: Node | None, dtype: np.dtype) -> Node:
    return x.cast(dtype) - zero.cast(dtype) if zero else x.cast(dtype)


def _dequantize(at: Site, x: Node, scale: Node, zero: Node | None = None) -> Node:
    y = centred(x, zero and _placed(at, zero, x), FLOAT32) * _placed(at, scale, x).cast(FLOAT32)
    return y.cast(dtype_of(at["output_dtype"]) if at.get("output_dtype") else scale.dtype)


def _by_row(parameter: Node) -> Node:
    return moves.unsqueeze(parameter, 1) if parameter.ndim == 1 and parameter.size != 1 else _scalar(parameter)


def _scalar(parameter: Node) -> Node:
    return moves.view_as(parameter, ()) if parameter.size == 1 else parameter


def integer_product(at: Site, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    a_zero, b_zero = (_scalar(zero) if zero else at.graph.scalar(0, x.dtype) for x, zero in ((a, a_zero), (b, b_zero)))
    if any(x.dtype not in (np.int8, np.uint8) or zero.dtype != x.dtype for x, zero in ((a, a_zero), (b, b_zero))):
        raise TypeError(f"the factors have the types {a.dtype} and {b.dtype}, expected bytes like their zero points")
    if b.constant and b.ndim == 2 and b.size and b_zero.constant and b_zero.ndim <= 1 and a_zero.is_scalar:
        return layers.integer_linear(a, a_zero, moves.swap_last(b), b_zero)
    sums = layers.matmul(centred(a, _by_row(a_zero), FLOAT64), centred(b, b_zero, FLOAT64))
    return sums.cast(np.int64).cast(INT32)


def _integer_conv(at: Site, x: Node, weight: Node, x_zero: Node | None = None, zero: Node | None = None) -> Node:
    taps = centred(weight, zero and moves.along(zero, 0, weight.ndim), FLOAT64)
    return conv(at, centred(x, x_zero and _scalar(x_zero), FLOAT64), taps).apply("rint").cast(INT32)


def _q_linear_matmul(
    at: Site, a: Node, a_scale: Node, a_zero: Node, b: Node, b_scale: Node, b_zero: Node, scale: Node, zero: Node
) -> Node:
    factor = widened(_by_row(a_scale) * _scalar(b_scale) / _by_row(scale))
    return saturated(integer_product(at, a, b, a_zero, b_zero).cast(FLOAT32) * factor, _by_row(zero), zero.dtype)


def _q_linear_conv(
    at: Site,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    w: Node,
    w_scale: Node,
    w_zero: Node,
    scale: Node,
    zero: Node,
    bias: Node | None = None,
) -> Node:
    sums = _integer_conv(at, x, w, x_zero, w_zero)
    sums = sums + moves.along(bias, 1, x.ndim) if bias else sums
    factor = _scalar(x_scale) * moves.along(w_scale, 1, x.ndim) / _scalar(scale)
    return saturated(sums.cast(FLOAT32) * factor, _scalar(zero), zero.dtype)


OPERATORS: Table = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda at, x: layers.as_bytes(x),
    "MatMulInteger": integer_product,
    "ConvInteger": _integer_conv,
    "QLinearMatMul": _q_linear_matmul,
    "QLinearConv": _q_linear_conv,
}
