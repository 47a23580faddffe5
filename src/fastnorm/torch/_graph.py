"""Reading and editing a traced graph."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn

from fastnorm.torch._proxies import in_place
from fastnorm.torch._standard import torch_class
from fastnorm.torch._tracing import Trace, is_known, trace

_SYNONYMS = {"truediv": "div", "true_divide": "div", "multiply": "mul", "concat": "cat", "concatenate": "cat"}
_PLAIN_ACTIVATIONS = {"relu", "relu6", "silu"}
_FAMILIAR_PACKAGES = {"torch", "fastnorm", "_operator", "builtins", "math"}


def _is_foreign(node: fx.Node) -> bool:
    """A registered operator or another library's function, whose name says nothing of what it does."""
    home = getattr(node.target, "__module__", None) or "torch"
    is_familiar = home.partition(".")[0] in _FAMILIAR_PACKAGES and not home.startswith("torch._ops")
    return node.op == "call_function" and not is_familiar


class Graph:
    def __init__(self, root: nn.Module, traced: Trace) -> None:
        self.root, self.fx, self.settings = root, traced.graph, traced.settings
        self.gains: list[str] = []  # for the report

    def nodes(self) -> Iterator[fx.Node]:
        """In order; nodes may be added and erased meanwhile."""
        return iter(self.fx.nodes)

    def layer(self, node: Any) -> Any:
        """The layer of `torch.nn` that the node calls with one input, or None."""
        if not isinstance(node, fx.Node) or node.op != "call_module" or len(node.args) != 1 or node.kwargs:
            return None
        module = self.root.get_submodule(str(node.target))
        return module if is_known(module) else None

    def weight(self, node: Any) -> Any:
        """The parameter or buffer that the node reads, or None."""
        is_weight = isinstance(node, fx.Node) and node.op == "get_attr"
        return operator.attrgetter(node.target)(self.root) if is_weight else None

    def name(self, node: Any) -> str:
        """One name for the function, method, operator and layer that do the same, in place or not.

        A node that has a name has a positional operand.
        """
        if not isinstance(node, fx.Node) or not node.op.startswith("call") or not node.args or _is_foreign(node):
            return ""
        if node.op == "call_module":
            layer = self.layer(node)
            return "" if layer is None else torch_class(layer).__name__.lower()
        target: Any = node.target
        name = str(node.args[0])[1:] if target is in_place else getattr(target, "__name__", target)
        return str(_SYNONYMS.get(name, name)).replace("_", "")

    def operands(self, node: Any) -> tuple[Any, ...]:
        return tuple(node.args[1:] if node.target is in_place else node.args)

    def option(self, node: fx.Node, name: str, position: int, default: Any) -> Any:
        if (layer := self.layer(node)) is not None:
            return getattr(layer, name, default)
        return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)

    def may_write(self, node: fx.Node) -> bool:
        if node.op == "call_module":
            module = self.root.get_submodule(str(node.target))
            return any(not is_known(each) or getattr(each, "inplace", False) for each in module.modules())
        if _is_foreign(node):
            return True
        name = getattr(node.target, "__name__", str(node.target))
        is_named_so = node.op.startswith("call") and name.endswith("_")
        return node.target is in_place or is_named_so or bool(node.kwargs.get("inplace")) or "out" in node.kwargs

    def is_quiet(self, first: fx.Node, last: fx.Node) -> bool:
        """Whether no tensor can change between the two, so that work may move from one to the other."""
        node = first.next
        while node is not last and not self.may_write(node):
            node = node.next
        return node is last

    def activation(self, node: fx.Node) -> str | None:
        """Its name in the kernels' epilogue."""
        name = self.name(node) if len(node.all_input_nodes) == 1 and "out" not in node.kwargs else ""
        if name == "relu6" and (self.option(node, "min_val", 2, 0), self.option(node, "max_val", 3, 6)) != (0, 6):
            return None
        if name == "gelu":
            return {"none": "gelu", "tanh": "gelu_tanh"}.get(self.option(node, "approximate", 1, "none"))
        if name == "leakyrelu":
            return "leaky_relu" if self.option(node, "negative_slope", 1, 0.01) == 0.01 else None
        return name if name in _PLAIN_ACTIVATIONS else None

    def replace(self, node: fx.Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Also erases what only the old node used."""
        with self.fx.inserting_before(node):
            new = self.fx.call_function(function, args, kwargs)
        self.bypass(node, new)
        return new

    def follow(self, node: fx.Node, function: Callable[..., Any], *args: Any) -> None:
        """Give the node's readers ``function(node, *args)`` instead."""
        with self.fx.inserting_after(node):
            new = self.fx.call_function(function, (node, *args))
        node.replace_all_uses_with(new, lambda user: user is not new)

    def bypass(self, node: fx.Node, other: fx.Node) -> None:
        node.replace_all_uses_with(other)
        self._erase(node, other)

    def _erase(self, node: fx.Node, kept: fx.Node) -> None:
        inputs = node.all_input_nodes
        self.fx.erase_node(node)
        for each in inputs:
            if not each.users and not each._erased and each is not kept and each.op != "placeholder":
                self._erase(each, kept)


def graph_of(module: nn.Module, inlines: bool) -> Graph | None:
    return Graph(module, traced) if (traced := trace(module, inlines)) else None
