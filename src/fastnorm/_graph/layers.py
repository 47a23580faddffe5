"""Nodes that compute across elements, each on a family of kernels."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fastnorm._graph import moves
from fastnorm._graph.ir import FLOAT32, INT32, INT64, Node, require
from fastnorm._graph.sizes import broadcast, key_of, normal_axes, normal_axis
from fastnorm._ops.conv import geometry as conv_geometry
from fastnorm._ops.pool import geometry as pool_geometry
from fastnorm._plan.operand import Operand, Shape
from fastnorm._simd.element import ELEMENTS

PRODUCTS = {"linear", "integer_linear", "block_linear"}  # whose last two inputs are a bias and a residual, as a conv's


def _require_floats(*nodes: Node | None) -> None:
    require(all(node is None or node.is_float for node in nodes), "only floats have a kernel for it")


def reduce(x: Node, how: str, axes: Iterable[int], keepdims: bool = True) -> Node:
    """`how` is "add", "mean", "mul", "max" or "min"."""
    axes = normal_axes(axes, x.ndim)
    if how == "mean" and not x.is_float:
        return reduce(x, "add", axes, keepdims) / math.prod(x.shape[axis] for axis in axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    y = (
        x
        if key_of(tuple(shape)) == key_of(x.shape)
        else x.graph.node("reduce", (x,), shape, x.dtype, how=how, axes=axes)
    )
    return y if keepdims else moves.squeeze(y, axes)


def check_none(wrong: Node) -> Node:
    """An output that stops the program if any element is true: as an index into one element, a kernel refuses that."""
    count = moves.view_as(reduce(wrong, "max", range(wrong.ndim)).cast(INT64), [1])
    return moves.gather(wrong.graph.constant([0], INT64), [count], wraps=False)


def arg_extreme(x: Node, axis: int, largest: bool, last: bool = False) -> Node:
    """It keeps the axis."""
    if x.shape[normal_axis(axis, x.ndim)] == 0:
        raise ValueError(f"axis {axis} of the shape {x.shape} is empty, and so has no extreme")
    return moves.last_then_back(
        x, axis, lambda rows: x.graph.node("arg", (rows,), (*rows.shape[:-1], 1), INT64, largest=largest, last=last)
    )


def top_indices(x: Node, axis: int, count: int, largest: bool) -> Node:
    """In sorted order. Of equal elements, the first comes first."""
    if count < 0 or count > x.shape[normal_axis(axis, x.ndim)]:
        raise ValueError(f"axis {axis} of the shape {x.shape} does not have {count} elements")
    return moves.last_then_back(
        x, axis, lambda rows: x.graph.node("top", (rows,), (*rows.shape[:-1], count), INT64, largest=largest)
    )


def running(x: Node, how: str, axis: int) -> Node:
    """The cumulative "add" or "mul"."""
    return moves.last_then_back(x, axis, lambda rows: x.graph.node("running", (rows,), rows.shape, x.dtype, how=how))


def _product_shape(x: Node, weight: Node, bias: Node | None) -> Shape:
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"an array of shape {x.shape} cannot be multiplied by one of {weight.shape[::-1]}")
    if bias and bias.shape != weight.shape[:1]:
        raise ValueError(f"the bias has shape {bias.shape}, expected {weight.shape[:1]}")
    return (*x.shape[:-1], weight.shape[0])


def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    """x @ weight.T + bias. Rules add an activation, and after that a residual."""
    _require_floats(x, weight, bias)
    return x.graph.node("linear", (x, weight, bias, None), _product_shape(x, weight, bias), x.dtype, activation=None)


def grouped_linear(x: Node, stack: Node, ends: Node) -> Node:
    """Each group of rows times its own matrix of the stack, transposed. `ends` has the row after each group's last."""
    require(stack.constant and stack.constant.packed, "its weights are not packed")
    if stack.ndim != 3 or x.shape[1:] != stack.shape[2:] or ends.shape != stack.shape[:1]:
        raise ValueError(f"the shapes {x.shape} and {ends.shape} do not fit a stack of shape {stack.shape}")
    return x.graph.node("grouped_linear", (x, stack, ends.cast(INT64)), (x.shape[0], stack.shape[1]), x.dtype)


def integer_linear(x: Node, x_zero: Node, weight: Node, zero: Node) -> Node:
    """(x - x_zero) @ (weight - zero).T of bytes, exactly. The weight and its zeros are constants.

    A rule may make it a float: the sums are then multiplied by two more inputs, a scalar and one for each feature.
    """
    inputs = x, weight, moves.view_as(x_zero, ()), zero, None, None, None, None
    return x.graph.node("integer_linear", inputs, _product_shape(x, weight, None), INT32, activation=None)


class Blocks(NamedTuple):
    """How a weight is quantised along its depth."""

    bits: int
    block: int
    depth: int
    rounds_x: bool  # the model allows `x` to be rounded to bytes


def block_linear(x: Node, codes: Node, scales: Node, zeros: Node, blocks: Blocks) -> Node:
    """The constants are bytes (features, bytes of a row), and floats and bytes (features, blocks)."""
    if x.shape[-1:] != (blocks.depth,):
        raise ValueError(f"an array of shape {x.shape} cannot be multiplied by a weight of depth {blocks.depth}")
    shape, inputs = (*x.shape[:-1], codes.shape[0]), (x, codes, scales, zeros, None, None)
    return x.graph.node("block_linear", inputs, shape, x.dtype, blocks=blocks, activation=None)


def byte_range(x: Node) -> Node:
    """The scale and the zero point, as two floats, with which bytes cover 0 and all of `x`."""
    require(x.dtype == FLOAT32, "only float32 has a kernel for it")
    return x.graph.node("byte_range", (x,), (2,), FLOAT32)


def as_bytes(x: Node) -> tuple[Node, Node, Node]:
    """`x` rounded to bytes over its own range, with their scale and their zero point."""
    extent = byte_range(x)
    codes = x.graph.node("bytes", (x, extent), x.shape, np.dtype(np.uint8))
    return codes, moves.select(extent, 0, 0), moves.select(extent, 0, 1).cast(np.uint8)


def matmul(a: Node, b: Node) -> Node:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"an array of shape {a.shape} cannot be multiplied by one of {b.shape}")
    if a.dtype != b.dtype:
        raise TypeError(f"the types {a.dtype} and {b.dtype} cannot be multiplied")
    if b.ndim == 1:
        return moves.squeeze(matmul(a, moves.unsqueeze(b, 1)), [-1])
    if b.ndim == 2 and b.constant and b.is_float:
        return linear(a, moves.swap_last(b))
    if a.ndim == 1:
        return moves.squeeze(matmul(moves.unsqueeze(a, 0), b), [-2])
    if not a.is_float:
        return reduce(moves.unsqueeze(a, -1) * moves.unsqueeze(b, -3), "add", [-2], keepdims=False)
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return a.graph.node("matmul", (a, b), shape, a.dtype)


def _layout(x: Node) -> Operand:
    return Operand(0, ELEMENTS[x.dtype], x.shape, (0,) * x.ndim)


def _fixed(numbers: Iterable[int]) -> Shape:
    """A window takes few values, so guarding each costs few paths."""
    return tuple(map(operator.index, numbers))


def conv(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sequence[int],
    padding: Sequence[Sequence[int]],
    dilation: Sequence[int],
    groups: int,
    output_padding: Sequence[int] | None = None,
) -> Node:
    """With an `output_padding` it is transposed. Rules add a residual, and after that an activation."""
    _require_floats(x, weight, bias)
    require(3 <= x.ndim <= 5, "convolutions have kernels for 1 to 3 spatial axes")
    windows = _fixed(stride), tuple(map(_fixed, padding)), _fixed(output_padding or [0] * len(stride)), _fixed(dilation)
    options = conv_geometry.Options.of(x.ndim - 2, output_padding is not None, *windows, groups, "C", "auto")
    _, shape = conv_geometry.geometry(_layout(x), _layout(weight), options)
    if bias and bias.shape != shape[1:2]:
        raise ValueError(f"the bias has shape {bias.shape}, expected {shape[1:2]}")
    return x.graph.node("conv", (x, weight, bias, None), shape, x.dtype, options=options, activation=None)


def pool(
    x: Node,
    average: bool,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Node:
    _require_floats(x)
    require(3 <= x.ndim <= 5, "pooling has kernels for 1 to 3 spatial axes")
    options = pool_geometry.Options.of(_fixed(size), _fixed(stride), _fixed(padding), ceil_mode, count_include_pad)
    _, shape = pool_geometry.geometry("the input has shape", x.shape, options)
    return x.graph.node("pool", (x,), shape, x.dtype, average=average, options=options)


def _epsilon(eps: float) -> float:
    require(0 <= eps < math.inf, "its epsilon is negative or not finite")
    return float(eps)


def norm(x: Node, axes: Iterable[int], eps: float, centred: bool) -> Node:
    """The layer norm, or the RMS norm. Rules add a weight and a bias, which broadcast."""
    _require_floats(x)
    attrs = {"axes": normal_axes(axes, x.ndim), "eps": _epsilon(eps), "centred": centred}
    return x.graph.node("norm", (x, None, None), x.shape, x.dtype, **attrs)


def group_norm(x: Node, groups: int, eps: float) -> Node:
    """Rules add a weight and a bias, which broadcast along the channels."""
    _require_floats(x)
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(f"the shape {x.shape} has no channels that make {groups} groups")
    return x.graph.node(
        "group_norm",
        (x, None, None),
        x.shape,
        x.dtype,
        groups=operator.index(groups),
        eps=_epsilon(eps),
        activation=None,
    )


def softmax(x: Node, axes: Iterable[int]) -> Node:
    """A line that is all -inf gives NaN."""
    _require_floats(x)
    return x.graph.node("softmax", (x,), x.shape, x.dtype, axes=normal_axes(axes, x.ndim))


def attention(q: Node, k: Node, v: Node, mask: Node | None, scale: float, blind: float, causal: bool = False) -> Node:
    """As `fastnorm.attention`, on at least three axes. `blind` is the result of a query that sees no key."""
    _require_floats(q, k, v)
    require(math.isfinite(scale) and min(q.ndim, k.ndim, v.ndim) >= 3, "its scale is not finite, or it has no heads")
    if q.shape[-1] != k.shape[-1] or k.shape[-3:-1] != v.shape[-3:-1] or not k.shape[-3] or q.shape[-3] % k.shape[-3]:
        raise ValueError(
            f"queries, keys and values have the shapes {q.shape}, {k.shape} and {v.shape}, which do not fit"
        )
    lead = (*broadcast(q.shape[:-3], k.shape[:-3], v.shape[:-3]), *q.shape[-3:-1])
    if mask and broadcast((*lead, k.shape[-2]), mask.shape) != (*lead, k.shape[-2]):
        raise ValueError(f"the mask has shape {mask.shape}, expected one that broadcasts to {(*lead, k.shape[-2])}")
    attrs = {"scale": float(scale), "gives_nan": math.isnan(blind), "causal": causal}
    return q.graph.node("attention", (q, k, v, mask), (*lead, v.shape[-1]), q.dtype, **attrs)


def recurrence(
    projected: Node,
    weight: Node,
    hidden_bias: Node | None,
    initial: Node,
    lengths: Node | None,
    cell: str,
    reverse: bool,
) -> Node:
    """One direction of a recurrent layer, as `recur` takes it: each step's output, and then the final states."""
    require(projected.is_float and projected.dtype.itemsize >= 4, "only float32 and float64 have a kernel for it")
    (steps, batch, width), hidden, states = projected.shape, weight.shape[1], 1 + (cell == "lstm")
    gates = {"lstm": 4, "gru": 3, "gru_reset_after": 3}.get(cell, 1)
    expected = (gates * hidden, hidden), gates * hidden, (states, batch, hidden), (hidden,), (batch,)
    found = weight.shape, width, initial.shape, *(each and each.shape for each in (hidden_bias, lengths))
    if any(shape is not None and shape != wanted for shape, wanted in zip(found, expected, strict=True)):
        raise ValueError(f"a recurrent layer's weight, gates, state, bias and lengths are {found}, expected {expected}")
    inputs = projected, weight, hidden_bias, initial, lengths and lengths.cast(INT64)
    shape = steps + states, batch, hidden
    return projected.graph.node("recurrence", inputs, shape, projected.dtype, cell=cell, reverse=reverse)
