"""Code of no known library: Dynamo turns it into a pure graph, which is then recorded."""

import builtins
import copy
import functools
import operator
import os
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from fastnorm.torch._bridge.routes import recording
from fastnorm.torch._capture.provenance import is_library
from fastnorm.torch._capture.recorded import Patience, Recorded

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or it would miss a hook that is added later
    "trace_numpy": False,  # or it would draw NumPy's random numbers from PyTorch
    "invalidate_compile_context_weakrefs": True,  # or `Module.to` could not replace a packed weight
    "specialize_float": True,
    "recompile_limit": 16,
    "suppress_errors": False,
}
_MOST_OWNERS = 256  # of one graph: the layers of a class, each with its own weights


def is_worth_tracing(module: nn.Module) -> bool:
    """Not for a lone formula, nor for a thin wrapper around a library's model, which is recorded far sooner."""

    def weight_in_libraries(part: nn.Module) -> int:
        kinds = [type(each).__module__ for each in part.modules()]
        if len(kinds) > 8 and all(map(is_library, kinds)) and not kinds[0].startswith(("torch.", "fastnorm.")):
            return sum(map(torch.numel, part.parameters()))
        return sum(map(weight_in_libraries, part.children()))

    weight = sum(map(torch.numel, module.parameters()))
    return bool(module._modules) and 2 * weight_in_libraries(module) < weight


def mended(graph: fx.GraphModule) -> fx.GraphModule:
    """A copy whose code is right: FX would spell a power of -2 as ``-2 ** x``."""
    nodes = copy.deepcopy(graph.graph)
    for node in nodes.nodes:
        node.meta = {"tensor_dict": node.meta.get("tensor_dict", ())}  # the rest has weak references to the weights
        if node.target is operator.pow:
            node.target = pow
    return fx.GraphModule(graph, nodes)


class GraphRunner:
    """Runs one of Dynamo's graphs. Its `fixed` inputs, the weights, become constants."""

    def __init__(
        self,
        graph: fx.GraphModule,
        folds: bool,
        frozen: bool,
        otherwise: Callable[..., Any],
        skip_padding: bool = False,
    ) -> None:
        graph = mended(graph)
        holders = [node for node in graph.graph.nodes if node.op == "placeholder"]
        is_fixed = [folds and "_dynamo_static_input_type" in node.meta["tensor_dict"] for node in holders]
        self._fixed, self._moving = (
            [at for at, own in enumerate(is_fixed) if own == wanted] for wanted in (True, False)
        )
        self._forward, self._frozen, self._otherwise = graph.forward, frozen, otherwise
        self._constants = [*graph.buffers(), *(each for each in vars(graph).values() if isinstance(each, Tensor))]
        self._skip_padding = skip_padding
        self._by_weights: dict[tuple[int, ...], Recorded] = {}
        self.latest: Recorded | None = None

    def __call__(self, *inputs: Any) -> Any:
        weights = [inputs[at] for at in self._fixed]
        if (recorded := self._by_weights.get(key := tuple(map(id, weights)))) is None:
            if len(self._by_weights) >= (_MOST_OWNERS if self._frozen else 1):
                self._by_weights = {}
            recorded = self._by_weights[key] = Recorded(
                (*weights, *self._constants), is_graph=True, frozen=self._frozen, skip_padding=self._skip_padding
            )

        def forward(*moving: Any) -> Any:
            given = dict(enumerate(inputs)) | dict(zip(self._moving, moving, strict=True))
            return self._forward(*given.values())

        self.latest = recorded
        return recorded(forward, tuple([inputs[at] for at in self._moving]), {}, lambda *_: self._otherwise(*inputs))


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


@functools.cache
def _dynamo() -> Any:
    import torch._dynamo  # slow, and most models never need it

    lock = torch._dynamo.convert_frame.compile_lock
    if hasattr(os, "register_at_fork"):  # a child would inherit it from a thread that it does not have
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return torch._dynamo


class Traced:
    def __init__(self, skip_padding: bool) -> None:
        self._skip_padding = skip_padding
        self._graphs: list[GraphRunner] = []
        self._patience, self.reason = Patience(), ""
        self._compiled: Any = None

    @property
    def recordings(self) -> list[Any]:
        return [each for graph in self._graphs if graph.latest for each in graph.latest.recordings]

    def _compile(self) -> Any:
        graphs, skips = (
            self._graphs,
            self._skip_padding,
        )  # not `self`, since Dynamo's cache would keep the model from being collected

        def backend(graph: fx.GraphModule, _: Sequence[Any]) -> GraphRunner:
            graphs.append(
                GraphRunner(graph, folds=True, frozen=False, otherwise=mended(graph).forward, skip_padding=skips)
            )
            return graphs[-1]

        # Dynamo keeps its work with the code object, and puts names into the globals.
        own = FunctionType(_call.__code__.replace(), {"__name__": __name__, "__builtins__": vars(builtins)})
        return torch.compile(own, backend=backend, fullgraph=True, dynamic=True)

    def __call__(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self._patience.is_due():
            dynamo, self._compiled = _dynamo(), self._compiled or self._compile()
            try:
                with recording, dynamo.config.patch(_SETTINGS):
                    result = self._compiled(function, args, kwargs)
            except (
                dynamo.exc.TorchDynamoException,
                dynamo.exc.FailOnRecompileLimitHit,
            ) as error:  # before anything ran
                reason = f"Dynamo cannot trace it ({str(error).strip().splitlines()[0]})"
            else:
                self.reason = next(
                    (each.latest.reason for each in self._graphs if each.latest and each.latest.reason), ""
                )
                if self.reason:
                    self._patience.fail(self.reason)
                    for each in self._graphs:
                        each.latest = each.latest if each.latest and not each.latest.reason else None
                return result
            result = function(*args, **kwargs)
            self.reason = reason
            self._patience.fail(reason)
            return result
        return function(*args, **kwargs)
