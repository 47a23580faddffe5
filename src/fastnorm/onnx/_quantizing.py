"""The option `quantize` of a session: which of a file's weights belong to linear layers, and which makes logits."""

import collections
from collections.abc import Mapping

from fastnorm._graph.constant import Constant
from fastnorm._graph.quantize import Quantize, check_quantize, format_for
from fastnorm._simd.element import FLOATS
from fastnorm.onnx._steps import Body, Key, Step, every_step

_PRODUCTS = {"MatMul", "Gemm", "com.microsoft.FusedMatMul"}
_LAYERS = {*_PRODUCTS, "Conv", "ConvTranspose", "com.microsoft.Attention"}


def _feed_a_layer(steps: list[Step]) -> set[Key]:
    keys: set[Key] = set()
    for step in reversed(steps):
        if step.op in _LAYERS or not keys.isdisjoint(step.outputs):
            keys.update(step.reads)
    return keys


def mark_weights(body: Body, constants: Mapping[Key, Constant], quantize: Quantize) -> None:
    """A weight answers to its own name and to those of its nodes. A layer that feeds no other may make logits."""
    steps = list(every_step(body.steps))
    turned = {step.outputs[0]: step.inputs[0] for step in steps if step.op in ("Transpose", "Identity")}
    inner, names, last = _feed_a_layer(steps), collections.defaultdict[Constant, list[str]](list), set()
    for step in steps:
        key = turned.get(step.inputs[1], step.inputs[1]) if step.op in _LAYERS - {"Conv", "ConvTranspose"} else None
        if (weight := constants.get(key)) and len(weight.shape) == 2 and weight.dtype in FLOATS:
            names[weight] += step.name, key if isinstance(key, str) else key[-1]  # type: ignore[index]
            if inner.isdisjoint(step.outputs):
                last.add(weight)
    check_quantize(quantize, [name for own in names.values() for name in own])
    for weight, own in names.items():
        weight.quantize = format_for(quantize, own, weight in last)
