"""Folding into a packed layer's call what alone reads its result: a batch norm, a residual and an activation."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from fastnorm.torch._convolutions import ConvLayer, ConvTransposeLayer
from fastnorm.torch._folding import FoldedConvolution
from fastnorm.torch._graph import Graph
from fastnorm.torch._host import made_contiguous
from fastnorm.torch._layer import weight_and_bias
from fastnorm.torch._linear import Linear, packed_linear
from fastnorm.torch._packed import PackedTensor
from fastnorm.torch._routes import REFUSALS

_Step = Callable[[Any, Any], Any]  # of the value so far, and the residual
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alphadropout", "featurealphadropout"}


class Fused:
    """One kernel call. If that refuses its input, the steps that it stands for run one by one."""

    __name__ = "fused"

    def __init__(self, packed: Any, layer: Callable[[Any], Any]) -> None:
        self.packed, self.is_convolution = packed, isinstance(packed, FoldedConvolution)
        self.activation: str | None = None
        self.residual_comes_first = False
        self.steps: list[_Step] = [lambda x, residual: layer(x)]

    def __call__(self, x: Any, residual: Any = None, *layout: Any) -> Any:
        try:
            return self.packed(x, self.activation, residual, *layout)
        except REFUSALS:
            pass
        for step in self.steps:
            x = step(x, residual)
        return made_contiguous(x) if layout == (False,) else x


def fused_call(node: Any) -> Fused | None:
    return node.target if isinstance(node, fx.Node) and isinstance(node.target, Fused) else None


def drop_identities(graph: Graph) -> None:
    for node in graph.nodes():
        name = graph.name(node)
        is_idle_dropout = name in _DROPOUTS and graph.option(node, "training", 2, True) is False
        if (name == "identity" or is_idle_dropout) and isinstance(node.args[0], fx.Node):
            graph.bypass(node, node.args[0])


def _operands_of_product(node: fx.Node) -> tuple[Any, ...]:
    """The input, the weight and the bias, or nothing for another node."""
    if node.kwargs or node.target not in (F.linear, torch.addmm) or len(node.args) < 2:
        return ()
    return (*node.args, None)[:3] if node.target is F.linear else (*node.args[1:], node.args[0])


def own_matrices(graph: Graph) -> Iterator[tuple[str, bool]]:
    """The names of the tensors that the graph uses only as a layer's weight, and whether each is transposed."""
    for node in graph.fx.find_nodes(op="get_attr"):
        if node.users and all(_operands_of_product(user)[1:2] == (node,) for user in node.users):
            yield node.target, next(iter(node.users)).target is torch.addmm


def _reader(graph: Graph, node: Any) -> Callable[[], Any]:
    if node is None:
        return lambda: None
    owner, _, name = node.target.rpartition(".")
    return functools.partial(getattr, weakref.proxy(graph.root.get_submodule(owner)), name)


def _as_fused(graph: Graph, node: fx.Node) -> tuple[Fused, Any] | None:
    """With its input. Each call reads the weights that the modules then hold."""
    layer = graph.layer(node)
    if isinstance(layer, (Linear, ConvLayer, ConvTransposeLayer)) and type(layer.weight) is PackedTensor:
        if isinstance(layer, Linear):
            return Fused(lambda x, *rest: packed_linear(x, *weight_and_bias(layer), *rest), layer), node.args[0]
        return Fused(FoldedConvolution(layer), layer), node.args[0]
    x, weight, bias = _operands_of_product(node) or (None,) * 3
    if type(graph.weight(weight)) is not PackedTensor or (bias is not None and graph.weight(bias) is None):
        return None
    graph.gains.append("its weight is packed")
    matrix, vector, transposed = _reader(graph, weight), _reader(graph, bias), node.target is torch.addmm
    return Fused(
        lambda x, activation, residual: packed_linear(x, matrix(), vector(), activation, residual, transposed),
        lambda x: torch.addmm(vector(), x, matrix()) if transposed else F.linear(x, matrix(), vector()),
    ), x


def _step(graph: Graph, node: fx.Node, value: fx.Node) -> _Step:
    """What the node does, as a function."""
    target: Any = node.target
    function = graph.layer(node) or (getattr(Tensor, target) if isinstance(target, str) else target)
    operands = [each is value if isinstance(each, fx.Node) else None for each in node.args]
    constants, options = [None if isinstance(each, fx.Node) else each for each in node.args], dict(node.kwargs)

    def step(x: Any, residual: Any) -> Any:
        pairs = zip(operands, constants, strict=True)
        return function(*(constant if is_x is None else x if is_x else residual for is_x, constant in pairs), **options)

    return step


def _can_fold(norm: Any, fused: Fused) -> bool:
    if not isinstance(norm, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)) or not fused.is_convolution:
        return False
    has_statistics = not norm.training and norm.running_mean is not None and norm.running_var is not None
    return has_statistics and len(fused.steps) == 1 and norm.num_features == fused.packed.layer.out_channels


def _absorb(graph: Graph, node: fx.Node, call: Any) -> bool:
    """Move `call` down into its only reader, if the kernel can do what that does."""
    fused, operands = fused_call(call), graph.operands(node)
    if fused is None or len(call.users) != 1 or not graph.is_quiet(call, node):
        return False
    x, residual = call.args
    # A convolution adds its residual before the activation, and a linear layer after it.
    if _can_fold(graph.layer(node), fused):
        fused.packed.norm, gain = graph.layer(node), "batch norm folded"
    elif graph.activation(node) and not fused.activation and (fused.is_convolution or residual is None):
        fused.activation, gain = graph.activation(node), "activation fused"
    elif graph.name(node) == "add" and residual is None and not (fused.is_convolution and fused.activation):
        others = [each for each in operands if each is not call and isinstance(each, fx.Node)]
        if len(operands) != 2 or len(others) != 1 or node.kwargs:
            return False
        # Adding in place changes the first operand, which nothing else may see.
        if graph.may_write(node) and not (fused_call(operands[0]) and len(operands[0].users) == 1):
            return False
        residual, gain = others[0], "residual fused"
        fused.residual_comes_first = operands[0] is residual
    else:
        return False
    fused.steps.append(_step(graph, node, call))
    graph.replace(node, fused, x, residual)
    graph.gains.append(gain)
    return True


def fuse(graph: Graph) -> None:
    for node in graph.nodes():
        if found := _as_fused(graph, node):
            graph.replace(node, *found, None)
        elif node.op.startswith("call"):
            any(_absorb(graph, node, each) for each in graph.operands(node))


def call_layers_directly(graph: Graph) -> None:
    """They have no hooks, or the graph would not be in use."""
    for node in graph.nodes():
        if (layer := graph.layer(node)) is not None:
            graph.replace(node, _forward_of(layer), *node.args)


def _forward_of(layer: nn.Module) -> Callable[[Any], Any]:
    """`torch.fx` would look for a bound method under its name in its module."""
    method = layer.forward

    def forward(x: Any) -> Any:
        return method(x)

    return forward
