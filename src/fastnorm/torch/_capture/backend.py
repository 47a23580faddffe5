"""The backend of ``torch.compile``."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fastnorm.torch._bridge.routes import MIRRORS, is_plain_call
from fastnorm.torch._capture.graphs import GraphRunner, mended
from fastnorm.torch._layers.layer import at_its_size


def _on_the_kernels(graph: fx.GraphModule) -> Callable[..., Any]:
    """One operation at a time, as `convert`'s layers would run: for gradients, and for what has no native form."""
    own = mended(graph)
    for node in own.graph.nodes:
        if node.op == "call_function" and node.target in MIRRORS and node.args:
            node.target = at_its_size(node.target)
    own.recompile()
    return own.forward


def backend(
    graph: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The weights stay the user's own, and each call reads them, unless ``options={"freeze": True}``."""
    options = dict(options or {})
    frozen, stepwise = bool(options.pop("freeze", False)), _on_the_kernels(graph)
    if options:
        raise ValueError(f"options has {min(options)!r}, expected only 'freeze'")
    runner = GraphRunner(graph, stepwise, folds=frozen, frozen=frozen)
    return lambda *given: runner(*given) if is_plain_call() else stepwise(*given)
