"""Knowing a model's own activations and RMS norms by their graphs, and giving functions to the kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

import fastnorm
from fastnorm.torch._graph import Graph
from fastnorm.torch._layer import Smallest
from fastnorm.torch._norms import inferred, rms_norm
from fastnorm.torch._routes import MIRRORS, is_small_and_tame

# Two formulas made of these agree everywhere if they agree at a few points.
_ANALYTIC = {"add", "sub", "mul", "div", "neg", "pow", "exp", "tanh", "sigmoid", "erf"}
_ACTIVATIONS: list[tuple[Any, dict[str, str]]] = [(F.gelu, {}), (F.gelu, {"approximate": "tanh"}), (F.silu, {})]


def find_activations(graph: Graph) -> None:
    probe = torch.linspace(-9, 9, 41, dtype=torch.float64, device="cpu")
    formulas: dict[fx.Node, tuple[fx.Node, Tensor]] = {}  # a node's one source, and its values on the probe
    for node in graph.nodes():
        if graph.name(node) not in _ANALYTIC or graph.may_write(node) or node.kwargs or graph.layer(node):
            continue
        known = {each: formulas.get(each, (each, probe)) for each in node.all_input_nodes}
        if len(sources := {source for source, _ in known.values()}) != 1:
            continue
        if not all(isinstance(each, (fx.Node, int, float)) for each in node.args):
            continue
        source, operands = sources.pop(), fx.map_arg(node.args, lambda each: known[each][1])
        function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        formulas[node] = source, (values := function(*operands))
        for activation, options in _ACTIVATIONS:
            if torch.allclose(values, activation(probe, **options), 1e-6, 1e-8) and graph.is_quiet(source, node):
                graph.replace(node, activation, source, **options).meta["formula"] = True
                graph.gains.append(f"its formula is {activation.__name__}")
                break


def _last_axis_rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if x.is_contiguous() and (weight is None or weight.dtype is x.dtype):
        y = inferred(fastnorm.rms_norm, x, weight, None, eps)
        if y is not None:
            return y
    if weight is not None and (weight.dtype != x.dtype or weight.shape != x.shape[-1:]):
        return weight * _last_axis_rms_norm(x, None, eps)
    if not x.dim() or not x.is_floating_point():
        y = x * (x.square().mean(-1, keepdim=True, dtype=torch.result_type(x, eps)) + eps).rsqrt()
        return y.to(x.dtype) if weight is None else weight * y.to(x.dtype)
    y = rms_norm(x, x.shape[-1:], weight, eps)
    return y if x.is_contiguous() else torch.empty_like(x).copy_(y)  # the formula keeps the order of the axes


def _orders(graph: Graph, node: Any, name: str) -> list[tuple[Any, ...]]:
    """The operands of a commutative operation, both ways round."""
    is_it = graph.name(node) == name and len(node.args) == 2 and not node.kwargs and not graph.may_write(node)
    return [node.args, node.args[::-1]] if is_it else []


def _is_mean_square(graph: Graph, node: Any, x: Any) -> bool:
    if graph.name(node) != "mean" or graph.option(node, "dim", 1, None) not in (-1, (-1,), [-1]):
        return False
    square, keeps_axis = node.args[0], graph.option(node, "keepdim", 2, False) is True and "dtype" not in node.kwargs
    squares = {"pow": (x, 2), "mul": (x, x), "square": (x,)}
    name = graph.name(square)
    return keeps_axis and name in squares and squares[name] == square.args and not graph.may_write(square)


def _rms_eps(graph: Graph, node: fx.Node) -> tuple[Any, float] | None:
    """Of ``x * rsqrt(mean(x ** 2) + eps)``, also written as a division."""
    candidates = [(x, root, "rsqrt") for x, root in _orders(graph, node, "mul")]
    candidates += [(x, root, "sqrt") for x, root in _orders(graph, node, "div")[:1]]
    for x, root, name in candidates:
        for mean, eps in _orders(graph, root.args[0], "add") if graph.name(root) == name else ():
            if isinstance(eps, float) and _is_mean_square(graph, mean, x) and graph.is_quiet(x, node):
                return x, eps
    return None


def _without_casts(graph: Graph, norm: fx.Node) -> fx.Node:
    """The kernel computes narrow types in float32 by itself."""
    wide: Any = norm.args[0]
    back: Any = next(iter(norm.users), None)
    is_widened = graph.name(wide) == "float" or (graph.name(wide) == "to" and wide.args[1:] == (torch.float32,))
    if not is_widened or len(norm.users) != 1 or len(back.args) != 2 or back.args[0] is not norm or back.kwargs:
        return norm
    x, like = wide.args[0], back.args[1]
    is_own_type = graph.name(like) == "getattr" and like.args == (x, "dtype") and graph.name(back) in ("to", "type")
    if (is_own_type or (graph.name(back) == "typeas" and like is x)) and graph.is_quiet(wide, back):
        return graph.replace(back, _last_axis_rms_norm, x, *norm.args[1:])
    return norm


def find_rms_norms(graph: Graph) -> None:
    for node in graph.nodes():
        if found := _rms_eps(graph, node):
            norm = _without_casts(graph, graph.replace(node, _last_axis_rms_norm, found[0], None, found[1]))
            graph.gains.append("its formula is rms_norm")
            user = next(iter(norm.users)) if len(norm.users) == 1 else None
            for weight, other in _orders(graph, user, "mul"):
                is_vector = getattr(graph.weight(weight), "ndim", None) == 1
                if user and other is norm and is_vector and graph.is_quiet(norm, user):
                    graph.replace(user, _last_axis_rms_norm, norm.args[0], weight, found[1])


def _whichever_is_faster(theirs: Any, takes_integers: bool) -> Callable[..., Any]:
    ours = MIRRORS[theirs]
    own = ours.__name__.removeprefix("scaled_dot_product_").upper()
    smallest = getattr(Smallest, own, Smallest.ACTIVATION)

    def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            return (theirs if is_small_and_tame(x, smallest, *args) else ours)(x, *args, **kwargs)
        except RuntimeError:
            if not takes_integers or x.is_floating_point() or x.is_complex():
                raise
        return theirs(x.to(torch.get_default_dtype()), *args, **kwargs)

    call.__name__ = ours.__name__
    return call


def use_kernels(graph: Graph) -> None:
    for node in graph.nodes():
        if node.op == "call_function" and node.target in MIRRORS and node.args and not graph.may_write(node):
            node.target = _whichever_is_faster(node.target, takes_integers="formula" in node.meta)
            graph.gains.append(f"it calls {node.target.__name__}")
