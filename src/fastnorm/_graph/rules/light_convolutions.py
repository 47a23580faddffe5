"""The blocks of MobileNet and EfficientNet, which spend more on moving their wide activations than on arithmetic."""

import math

from fastnorm._graph import layers, moves
from fastnorm._graph.ir import FLOAT32, Node
from fastnorm._graph.rules.patterns import Rule, Rules, op, var
from fastnorm._graph.sizes import is_one, is_static
from fastnorm._runtime.tuning import Gemm

_LEAST_CHANNELS = 32  # of an expansion: a slab's pixels are then whole vectors on every CPU
_MOST_STEP = 16  # of a stride, a dilation or a padding
_MOST_SCALED_WEIGHTS = 1 << 14  # the image of a larger layer is as a rule small, and stays in cache
_LEAST_FEATURES = 16  # which fill a vector on every CPU


def _is_plain(conv: Node) -> bool:
    x, weight, *_ = conv.inputs
    is_known = bool(weight.constant) and is_static(*weight.shape) and weight.size > 0
    return is_known and x.dtype == weight.dtype == FLOAT32 and not conv.attrs["options"].transposed


def _is_pointwise(conv: Node) -> bool:
    options = conv.attrs["options"]
    is_dense = options.groups == 1 and set(options.stride) == {1} and not any(map(any, options.padding))
    return _is_plain(conv) and is_dense and math.prod(conv.inputs[1].shape[2:]) == 1


def _is_depthwise(conv: Node) -> bool:
    options, shape = conv.attrs["options"], conv.inputs[1].shape
    steps = *options.stride, *options.dilation, *sum(options.padding, ())
    if not _is_plain(conv) or shape[:2] != (options.groups, 1) or max(steps) > _MOST_STEP:
        return False
    return all(stride <= kernel for stride, kernel in zip(options.stride, shape[2:], strict=True))  # it reads all


def _expanded(first: Node, second: Node) -> Node | None:
    x, weight, bias, residual = first.inputs
    if residual or weight.shape[0] < max(_LEAST_CHANNELS, 2 * weight.shape[1]) or 0 in x.shape[2:]:
        return None
    attrs = {**second.attrs, "first": (first.attrs["options"], first.attrs["activation"])}
    return x.graph.node("expanded_conv", (x, *second.inputs[1:], weight, bias), second.shape, second.dtype, **attrs)


def _gated(conv: Node, x: Node, gate: Node) -> Node | None:
    """The gate scales the weight, which it cannot make overflow."""
    _, weight, bias, residual = conv.inputs
    (features, channels), samples, pixels = weight.shape[:2], conv.shape[0], math.prod(conv.shape[2:])
    if weight.size > _MOST_SCALED_WEIGHTS or channels < 2 * features or x.shape != conv.inputs[0].shape:
        return None
    if features < _LEAST_FEATURES or channels >= 2 * Gemm.PART_DEPTH:  # the batch would choose the order of its sums
        return None
    if gate.ndim != x.ndim or not all(map(is_one, gate.shape[2:])) or not gate.dtype == x.dtype == FLOAT32:
        return None
    if pixels < features:  # the samples' weights would be larger than their images
        return None
    weights = moves.swap_last(moves.view_as(weight, (features, channels))) * moves.view_as(gate, (*gate.shape[:2], 1))
    y = layers.matmul(moves.view_as(moves.move_axis(x, 1, -1), (samples, pixels, channels)), weights)
    y = moves.move_axis(moves.view_as(y + bias if bias else y, (samples, *conv.shape[2:], features)), -1, 1)
    return y + residual if residual else y


_gate = op("sigmoid") | op("min", op("relu"), 1)
_scaled = (var("x") * _gate.named("gate")).alone

LIGHT_CONVOLUTIONS = Rules(
    Rule(
        "expansion fused",
        op("conv", op("conv").where(_is_pointwise).alone.named("first")).where(_is_depthwise).named("second"),
        _expanded,
    ),
    Rule("gate folded", op("conv", _scaled, activation=None).where(_is_pointwise).named("conv"), _gated),
)
