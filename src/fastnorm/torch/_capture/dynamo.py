"""Code of no known library: Dynamo turns it into a pure graph, which is then recorded."""

import builtins
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn

from fastnorm.torch._bridge.routes import recording
from fastnorm.torch._capture.graphs import GraphRunner, mended
from fastnorm.torch._capture.provenance import is_library
from fastnorm.torch._capture.recorded import Patience
from fastnorm.torch._capture.recording import Recording

_SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or it would miss a hook that is added later
    "trace_numpy": False,  # or it would draw NumPy's random numbers from PyTorch
    "invalidate_compile_context_weakrefs": True,  # or `Module.to` could not replace a packed weight
    "specialize_float": True,
    "recompile_limit": 16,
    "suppress_errors": False,
}
_SIZE_SETTINGS = {"use_duck_shape": False}  # or sizes that happen to be equal would have to stay so
_MOST_TRACES_IN_A_ROW = 4  # as for a block that counts its calls


def is_worth_tracing(module: nn.Module) -> bool:
    """Not for a lone formula, nor for a thin wrapper around a library's model, which is recorded far sooner."""

    def weight_in_libraries(part: nn.Module) -> int:
        kinds = [type(each).__module__ for each in part.modules()]
        if len(kinds) > 8 and all(map(is_library, kinds)) and not kinds[0].startswith(("torch.", "fastnorm.")):
            return sum(map(torch.numel, part.parameters()))
        return sum(map(weight_in_libraries, part.children()))

    weight = sum(map(torch.numel, module.parameters()))
    return bool(module._modules) and 2 * weight_in_libraries(module) < weight


def _structure(module: nn.Module) -> list[Any]:
    """What a user would change to remove something that Dynamo cannot trace: a layer, a hook or a flag."""
    hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    own = [(id(each), *each._forward_hooks, *each._forward_pre_hooks) for each in module.modules()]
    flags = [
        value for each in module.modules() for value in vars(each).values() if value is None or type(value) is bool
    ]
    return [*map(len, hooks), *own, *flags]


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


@functools.cache
def _dynamo() -> Any:
    import torch._dynamo  # slow, and most models never need it

    lock = torch._dynamo.convert_frame.compile_lock
    if hasattr(os, "register_at_fork"):  # a child would inherit it from a thread that it does not have
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return torch._dynamo


@functools.cache
def _patchers() -> list[Callable[[], Callable[[], None]]]:
    """Each applies settings for this thread, and returns the function that takes them back."""
    sizes: Any = fx.experimental._config
    return [_dynamo().config._make_closure_patcher(**_SETTINGS), sizes._make_closure_patcher(**_SIZE_SETTINGS)]


class _Graphs:
    """Those that Dynamo has made of one block."""

    def __init__(self, skip_padding: bool) -> None:
        self.skip_padding, self.runners = skip_padding, list[GraphRunner]()
        self.latest: GraphRunner | None = None


def _backend(graphs: _Graphs, graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
    """Dynamo's caches outlive the model, so `graphs` is a weak proxy, and nothing else leads to the weights."""
    index = len(graphs.runners)
    graphs.runners.append(GraphRunner(graph, mended(graph).forward, True, False, graphs.skip_padding))

    def run(*inputs: Any) -> Any:
        graphs.latest = runner = graphs.runners[index]
        return runner(*inputs)

    return run


@dataclasses.dataclass
class _Kind:
    patience: Patience = dataclasses.field(default_factory=Patience)
    untraceable: list[Any] | None = None  # the structure with which Dynamo gave up
    traces_in_a_row: int = 0


class Traced:
    def __init__(self, module: nn.Module, skip_padding: bool) -> None:
        self._module, self._graphs = module, _Graphs(skip_padding)
        self._kinds: dict[Hashable, _Kind] = {}
        self.reason = ""  # why the latest call ran as Python, if it did

    @property
    def latest(self) -> Recording | None:
        runner = self._graphs.latest
        return runner.latest.latest if runner and runner.latest else None

    @functools.cached_property
    def _compiled(self) -> Any:
        # Dynamo keeps its work with the code object, and puts names into the globals.
        own = FunctionType(_call.__code__.replace(), {"__name__": __name__, "__builtins__": vars(builtins)})
        backend = functools.partial(_backend, weakref.proxy(self._graphs))
        return torch.compile(own, backend=backend, fullgraph=True, dynamic=True)

    def __call__(self, function: Any, args: Any, kwargs: Any) -> Any:
        given, wants_gradients = (*args, *kwargs.values()), torch.is_grad_enabled()
        if wants_gradients and torch._C._any_requires_grad(*given):
            self.reason = "it has to give a gradient"
            return function(*args, **kwargs)
        key = wants_gradients, self._module.training, *kwargs, *map(type, given)
        kind = self._kinds.get(key) or self._kinds.setdefault(key, _Kind())
        if not self._is_due(kind):
            self.reason = kind.patience.reason
            return function(*args, **kwargs)
        errors = _dynamo().exc
        try:
            return self._run(kind, function, args, kwargs)
        except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:  # before anything ran
            reason = f"Dynamo cannot trace it ({str(error).strip().splitlines()[0]})"
        result = function(*args, **kwargs)  # if this raises too, the call was at fault
        self.reason, kind.untraceable = reason, _structure(self._module)
        kind.patience.fail(reason)
        return result

    def _is_due(self, kind: _Kind) -> bool:
        """Tracing takes seconds, so it is tried again only after a change."""
        if not kind.patience.is_due():
            return False
        if kind.untraceable and kind.untraceable == _structure(self._module):
            kind.patience.fail(kind.patience.reason)
            return False
        kind.untraceable = None
        return True

    def _run(self, kind: _Kind, function: Any, args: Any, kwargs: Any) -> Any:
        graphs, traces, undoers = self._graphs, len(self._graphs.runners), [patch() for patch in _patchers()]
        try:
            with recording:
                result = self._compiled(function, args, kwargs)
        finally:
            for undo in undoers:
                undo()
        kind.traces_in_a_row = kind.traces_in_a_row + 1 if len(graphs.runners) > traces else 0
        self.reason = graphs.latest.reason if graphs.latest else "it computes nothing"
        if self.reason or kind.traces_in_a_row >= _MOST_TRACES_IN_A_ROW:
            kind.patience.fail(self.reason or "each call needs another graph")
        return result
