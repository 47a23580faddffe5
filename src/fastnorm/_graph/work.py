"""What a profile says of each node."""

import math
import re
from collections.abc import Sequence

from fastnorm._graph.fusion import Chain
from fastnorm._graph.ir import Node
from fastnorm._plan.size import value_of
from fastnorm._runtime.observing import Work, flops_of


def _shape(node: Node) -> Sequence[int]:
    return [value_of(size) for size in node.shape]


def _nbytes(node: Node) -> int:
    node = node.inputs[0] if node.op == "expand" else node
    return (node.constant and node.constant.packed_bytes) or math.prod(_shape(node)) * node.dtype.itemsize


def work_of(node: Node, chain: Chain | None) -> Work:
    """For the sizes that its trace has now."""
    name = "elementwise" if chain else "copy" if node.op == "reshape" else node.op
    inputs = chain.inputs if chain else [each for each in node.inputs if each]
    if name == "conv" and node.attrs["options"].transposed:
        name = "conv_transpose"
    read = {"gather": [node], "concat": inputs[1:] * 2}.get(name, inputs)
    flops = flops_of(name, list(map(_shape, inputs)), _shape(node)) if inputs else 0
    if name == "expanded_conv":
        name, depthwise = "conv", _shape(inputs[1])
        flops = flops_of(name, [_shape(inputs[0]), depthwise], _shape(node))
        flops += 2 * math.prod(_shape(inputs[0])) * depthwise[0]
    layer = re.sub(r"^\S+ node '(.+)'$", r"\1", node.label)  # its type in an ONNX file may not be what runs
    return Work(name, layer, flops, sum(map(_nbytes, [*read, *[node] * (name != "concat")])))
