"""Activations, norms, softmax and rotations, in the spellings that exporters and models give them."""

import math

from fastnorm._graph import layers, moves
from fastnorm._graph.ir import Node
from fastnorm._graph.rules.patterns import ANY, Pattern, Rule, Rules, op, var
from fastnorm._graph.sizes import is_static


def scaled(pattern: Pattern, factor: float) -> Pattern:
    return pattern * factor | pattern / (1 / factor)


def _product(a: Pattern, b: Pattern, factor: float) -> Pattern:
    return scaled(a * b, factor) | scaled(a, factor) * b | a * scaled(b, factor)


def _activation(name: str, pattern: Pattern, label: str = "") -> Rule:
    return Rule(label, pattern, lambda x: x.apply(name))


def _rms_norm(x: Node, mean: Node, eps: Node) -> Node:
    return layers.norm(x, mean.attrs["axes"], eps.number, centred=False)


def _layer_norm(x: Node, mean: Node, norm: Node) -> Node | None:
    is_plain = mean.attrs["axes"] == norm.attrs["axes"] and not any(norm.inputs[1:])
    return layers.norm(x, norm.attrs["axes"], norm.attrs["eps"], centred=True) if is_plain else None


def _softmax(x: Node, peak: Node, total: Node) -> Node | None:
    return layers.softmax(x, peak.attrs["axes"]) if peak.attrs["axes"] == total.attrs["axes"] else None


def _rotation(x: Node, cos: Node, sin: Node, turned: Node, high: Node, low: Node) -> Node | None:
    """With the halves of a row as an axis, exchanging them is a view, and all the rest one loop."""
    width = x.shape[-1] if x.ndim else 0
    if not is_static(width) or not width or width % 2 or len(turned.inputs) != 2 or turned.attrs["axis"] != x.ndim - 1:
        return None
    if moves.split(x, -1, [width // 2] * 2) != [low, high] or any(each.shape[-1:] != (width,) for each in (cos, sin)):
        return None
    halves, cosines, sines = (moves.view_as(each, (*each.shape[:-1], 2, width // 2)) for each in (x, cos, sin))
    y = halves * cosines + moves.flip(halves, -2) * (sines * x.graph.constant([[-1], [1]], x.dtype))
    return moves.view_as(y, (*y.shape[:-2], width))


def _swapped_stack(x: Node, flat: Node, swapped: Node, y: Node) -> Node | None:
    """Exporters flatten the batch of a stack of matrices to transpose them."""
    is_swap = flat.ndim >= 2 and x.ndim >= 2 and moves.swap_last(flat) is swapped and x.shape[-2:] == flat.shape[-2:]
    return moves.view_as(moves.swap_last(x), y.shape) if is_swap and y.shape == moves.swap_last(x).shape else None


x = var("x")
_erf = op("erf", scaled(x, math.sqrt(0.5)))
_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)
_tanh = op(
    "tanh",
    scaled(x + (_product(x * x, x, _CUBIC) | scaled(x, _CUBIC) * x * x), _SLOPE)
    | _product(x, 1 + _product(x, x, _CUBIC), _SLOPE),
)
_variance = op("reduce", x * x, how="mean").named("mean") + ANY.where(lambda n: n.constant and n.is_scalar).named("eps")
_power = op("exp", x - op("reduce", x, how="max").named("peak"))
_turned = op("concat", -var("high"), var("low")).named("turned")

IDIOMS = Rules(
    _activation("gelu", _product(x, 1 + _erf, 0.5) | x * (0.5 + scaled(_erf, 0.5)), "GELU found"),
    _activation("gelu_tanh", _product(x, 1 + _tanh, 0.5), "GELU found"),
    _activation("silu", x * op("sigmoid", x) | x / (1 + op("exp", -x)), "SiLU found"),
    _activation("relu", op("max", x, 0)),
    _activation("relu6", op("min", op("relu", x), 6) | op("relu", op("min", x, 6))),
    Rule(
        "norm found",
        x / op("sqrt", _variance) | x * (1 / op("sqrt", _variance) | op("pow", _variance, -0.5)),
        _rms_norm,
    ),
    Rule("", op("norm", x - op("reduce", x, how="mean").named("mean"), centred=False).named("norm"), _layer_norm),
    Rule("softmax found", _power / op("reduce", _power, how="add").named("total"), _softmax),
    Rule("rotation found", x * var("cos") + _turned * var("sin"), _rotation),
    Rule(
        "", op("reshape", op("transpose", op("reshape", x).named("flat")).named("swapped")).named("y"), _swapped_stack
    ),
)
