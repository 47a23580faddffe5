"""Keeping images channels-last between convolutions, where no code of the model can tell.

A model may `view` any tensor that PyTorch would have left contiguous, so each value that leaves this part of the graph
gets that layout back.
"""

from typing import Any

import torch
from torch import Tensor, fx

from fastnorm.torch._fusion import fused_call
from fastnorm.torch._graph import Graph
from fastnorm.torch._host import is_channels_last, made_contiguous

# These take any layout, and give a contiguous result for contiguous operands.
_INDIFFERENT = {
    *("add", "sub", "mul", "div", "cat", "relu", "relu6", "leakyrelu", "prelu", "elu", "gelu", "silu", "mish"),
    *("hardswish", "hardsigmoid", "hardtanh", "sigmoid", "tanh", "batchnorm2d", "groupnorm", "maxpool2d"),
    *("avgpool2d", "adaptiveavgpool2d", "adaptivemaxpool2d", "upsample", "interpolate", "zeropad2d"),
}


def _choose(*inputs: Tensor) -> bool | None:
    """Channels-last, unless the caller has chosen a layout, which then passes through as in PyTorch."""
    return all(x.layout is torch.strided and x.is_contiguous() and not is_channels_last(x) for x in inputs) or None


def _contiguous_if(chosen: bool | None) -> bool | None:
    return False if chosen else None


def _restore(x: Any, chosen: bool | None) -> Any:
    return made_contiguous(x) if chosen else x


def _is_image_convolution(node: fx.Node) -> bool:
    fused = fused_call(node)
    if fused is None or not fused.is_convolution:
        return False
    return fused.packed.layer.weight.dim() == 4 and not is_channels_last(fused.packed.layer.weight)


def _reads_sizes(graph: Graph, node: fx.Node) -> bool:
    return graph.name(node) in ("size", "dim") or (graph.name(node) == "getattr" and node.args[1] == "shape")


def _contiguous_in_pytorch(graph: Graph) -> set[fx.Node]:
    """The inputs, and the nodes that any layout suits and that make a contiguous image from contiguous inputs."""
    found = set(graph.fx.find_nodes(op="placeholder"))
    for node in graph.nodes():
        is_indifferent = graph.name(node) in _INDIFFERENT and not graph.option(node, "return_indices", 6, False)
        is_shared_write = graph.may_write(node) and not all(
            len(each.users) == 1 and each.op != "placeholder" for each in node.all_input_nodes[:1]
        )
        if (_is_image_convolution(node) or (is_indifferent and not is_shared_write)) and found >= {
            *node.all_input_nodes
        }:
            found.add(node)
    return found


def keep_channels_last(graph: Graph) -> None:
    region, inputs = _contiguous_in_pytorch(graph), graph.fx.find_nodes(op="placeholder")
    if sum(map(_is_image_convolution, region)) < 2:
        return
    with graph.fx.inserting_after(inputs[-1]):
        chosen = graph.fx.call_function(_choose, tuple(inputs))
    with graph.fx.inserting_after(chosen):
        contiguous = graph.fx.call_function(_contiguous_if, (chosen,))
    for node in [node for node in graph.nodes() if node in region and node.op != "placeholder"]:
        stays_within = all(user in region or _reads_sizes(graph, user) for user in node.users)
        if _is_image_convolution(node):
            node.args = *node.args, chosen if stays_within else contiguous
        elif not stays_within:
            graph.follow(node, _restore, chosen)
    graph.gains.append("images stay channels-last")


def _laid_out_as(y: Any, residual: Any) -> Any:
    if type(residual) is not Tensor or residual.is_nested or residual.layout is not torch.strided:
        return y
    strides = residual.stride()
    is_settled = strides == y.stride() or residual.shape != y.shape or 0 in strides
    return y if is_settled else torch.empty_like(residual, dtype=y.dtype).copy_(y)


def lay_sums_out(graph: Graph) -> None:
    """PyTorch gives a sum the layout of its first operand, where a kernel would give it that of its product."""
    for node in graph.nodes():
        has_chosen_layout = len(node.args) > 2
        if (fused := fused_call(node)) and fused.residual_comes_first and not has_chosen_layout:
            graph.follow(node, _laid_out_as, node.args[1])
