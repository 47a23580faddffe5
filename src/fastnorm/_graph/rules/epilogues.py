"""Activations and residuals, which a product, a convolution or a group norm applies while its values are in cache."""

from fastnorm._graph import layers, moves
from fastnorm._graph.ir import Node
from fastnorm._graph.rules.patterns import ANY, Rule, Rules, op, var
from fastnorm._graph.sizes import inverse
from fastnorm._ops.common.epilogue import ACTIVATIONS
from fastnorm._ops.norm.channel_forward import Activation


def _with_residual(layer: Node, residual: Node) -> Node | None:
    """A convolution adds it before its activation, and a product after."""
    is_too_late = layer.inputs[-1] is not None or (layer.op == "conv" and layer.attrs["activation"])
    if is_too_late or residual.dtype != layer.dtype or residual.is_scalar or residual.ndim > layer.ndim:
        return None
    fits = all(own == size or own == 1 for own, size in zip(residual.shape[::-1], layer.shape[::-1], strict=False))
    return layer.replace([*layer.inputs[:-1], residual]) if fits else None


def _activated(layer: Node, name: str) -> Node | None:
    is_too_late = layer.attrs["activation"] or (layer.op != "conv" and layer.inputs[-1] is not None)
    return None if is_too_late else layer.replace(activation=name)


def _activated_before_views(y: Node) -> Node | None:
    views, node = [], y.inputs[0]
    while node.op in ("reshape", "transpose") and node.uses == 1:
        views.append(node)
        node = node.inputs[0]
    result = _activated(node, y.op) if any(_layer.matches(node, {})) else None
    for view in reversed(views):
        result = result and view.replace([result])
    return result


def _with_turned_residual(turned: Node, layer: Node, residual: Node) -> Node | None:
    """A product on channels-last pixels, as in ConvNeXt."""
    if residual.ndim != layer.ndim:
        return None
    whole = _with_residual(layer, moves.transpose(residual, inverse(turned.attrs["order"])))
    return whole and turned.replace([whole])


def _activated_norm(norm: Node, name: str, *numbers: float) -> Node:
    return norm.replace(activation=Activation(ACTIVATIONS[name], numbers))


_any = op(" ".join(["conv", *layers.PRODUCTS])).where(lambda node: node.is_float)
_layer, _thrice = _any.alone.named("layer"), _any.where(lambda node: node.uses == 3).named("layer")
_bare = op("group_norm", activation=None)
_norm, _norm_thrice = _bare.alone.named("norm"), _bare.where(lambda node: node.uses == 3).named("norm")
_slope = ANY.where(lambda node: node.constant and node.is_scalar).named("slope")

EPILOGUES = Rules(
    Rule("residual fused", _layer + var("residual"), _with_residual),
    Rule("residual fused", op("transpose", _layer).alone.named("turned") + var("residual"), _with_turned_residual),
    Rule("activation fused", op(" ".join(ACTIVATIONS)).named("y"), _activated_before_views),
    Rule(
        "activation fused",
        op("where", _thrice < 0, _thrice * 0.01, _thrice),
        lambda layer: _activated(layer, "leaky_relu"),
    ),
    Rule("activation fused", op(" ".join(ACTIVATIONS), _norm).named("y"), lambda norm, y: _activated_norm(norm, y.op)),
    Rule(
        "activation fused",
        op("where", _norm_thrice < 0, _norm_thrice * _slope, _norm_thrice),
        lambda norm, slope: _activated_norm(norm, "leaky_relu", float(slope.number)),
    ),
)
