"""Activations and residuals, which a product or a convolution applies while its sums are in cache."""

from fastnorm._graph import layers
from fastnorm._graph.ir import Node
from fastnorm._graph.rules.patterns import Rule, Rules, op, var
from fastnorm._ops.common.epilogue import ACTIVATIONS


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


_any = op(" ".join(["conv", *layers.PRODUCTS])).where(lambda node: node.is_float)
_layer, _thrice = _any.alone.named("layer"), _any.where(lambda node: node.uses == 3).named("layer")

EPILOGUES = Rules(
    Rule("residual fused", _layer + var("residual"), _with_residual),
    Rule("activation fused", op(" ".join(ACTIVATIONS), _layer).named("y"), lambda layer, y: _activated(layer, y.op)),
    Rule(
        "activation fused",
        op("where", _thrice < 0, _thrice * 0.01, _thrice),
        lambda layer: _activated(layer, "leaky_relu"),
    ),
)
