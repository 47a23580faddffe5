"""Folding into a packed layer's call what alone reads its result: a batch norm, a residual and an activation."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from fastnorm.torch._frozen import Frozen
from fastnorm.torch._graph import Graph
from fastnorm.torch._host import FLOATS, made_contiguous
from fastnorm.torch._packed import PackedConvolution, PackedLinear
from fastnorm.torch._routes import REFUSALS, require

_Step = Callable[[Any, Any], Any]  # of the value so far, and the residual
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alphadropout", "featurealphadropout"}


class Fused:
    """One kernel call. If that refuses its input, the steps that it stands for run one by one."""

    __name__ = "fused"

    def __init__(self, packed: Any, layer: Callable[[Any], Any]) -> None:
        self.packed, self.is_convolution = packed, isinstance(packed, PackedConvolution)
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


class _PackedLater:
    """A weight that the model holds as a plain parameter. A graph that never runs packs nothing."""

    def __init__(self, weight: Tensor, is_transposed: bool, bias: Tensor | None, quantize: str | None) -> None:
        self._weight, self._is_transposed, self._bias, self._quantize = weight, is_transposed, bias, quantize
        self._packed: PackedLinear | None = None

    def _matrix(self) -> Tensor:
        """A view that was kept would not follow the model's `to`."""
        return self._weight.T if self._is_transposed else self._weight

    def in_pytorch(self, x: Tensor) -> Tensor:
        return F.linear(x, self._matrix(), self._bias)

    def __call__(self, *arguments: Any) -> Tensor:
        if self._packed is None:
            require(self._weight.is_cpu and self._weight.dtype in FLOATS)
            self._packed = PackedLinear(self._matrix(), self._bias, self._quantize)
        return self._packed(*arguments)


def fused_call(node: Any) -> Fused | None:
    return node.target if isinstance(node, fx.Node) and isinstance(node.target, Fused) else None


def drop_identities(graph: Graph) -> None:
    for node in graph.nodes():
        name = graph.name(node)
        is_idle_dropout = name in _DROPOUTS and graph.option(node, "training", 2, True) is False
        if (name == "identity" or is_idle_dropout) and isinstance(node.args[0], fx.Node):
            graph.bypass(node, node.args[0])


def _is_fixed(graph: Graph, node: Any, axes: int) -> bool:
    """Whether it is a plain parameter that only products read. A buffer is state, which the model may update."""
    weight = graph.weight(node)
    is_plain = type(weight) is nn.Parameter and weight.layout is torch.strided and weight.dim() == axes
    return is_plain and all(user.target in (F.linear, torch.addmm) for user in node.users)


def _as_fused(graph: Graph, node: fx.Node, quantize: str | None) -> tuple[Fused, Any] | None:
    """With its input."""
    layer = graph.layer(node)
    if isinstance(layer, Frozen):
        return Fused(layer._packed, layer), node.args[0]
    if node.kwargs or node.target not in (F.linear, torch.addmm) or len(node.args) < 2:
        return None
    x, weight, bias = (*node.args, None)[:3] if node.target is F.linear else (*node.args[1:], node.args[0])
    if not _is_fixed(graph, weight, 2) or not (bias is None or _is_fixed(graph, bias, 1)):
        return None
    packed = _PackedLater(graph.weight(weight), node.target is torch.addmm, graph.weight(bias), quantize)
    graph.gains.append("its weight is packed")
    return Fused(packed, packed.in_pytorch), x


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
    weight, geometry = fused.packed.weight, fused.packed.geometry
    channels = weight.shape[1] * geometry.groups if geometry.output_padding else weight.shape[0]
    has_statistics = not norm.training and norm.running_mean is not None and norm.running_var is not None
    return has_statistics and len(fused.steps) == 1 and norm.num_features == channels


def _absorb(graph: Graph, node: fx.Node, call: Any) -> bool:
    """Move `call` down into its only reader, if the kernel can do what that does."""
    fused, operands = fused_call(call), graph.operands(node)
    if fused is None or len(call.users) != 1 or not graph.is_quiet(call, node):
        return False
    x, residual = call.args
    # A convolution adds its residual before the activation, and a linear layer after it.
    if _can_fold(graph.layer(node), fused):
        fused.packed = copy.copy(fused.packed)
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


def fuse(graph: Graph, quantize: str | None) -> None:
    for node in graph.nodes():
        if found := _as_fused(graph, node, quantize):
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
