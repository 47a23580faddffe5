"""Modules whose forward pass runs as a rewritten graph, for as long as that graph is true of them."""

import functools
import weakref
from typing import Any

from torch import Tensor, jit, nn
from torch.nn.modules import module as every_module

from fastnorm.torch import _formulas, _fusion, _layouts
from fastnorm.torch._graph import Graph, graph_of
from fastnorm.torch._layer import Layer
from fastnorm.torch._routes import is_plain_call
from fastnorm.torch._tracing import count_inputs

_MOST_PROGRAMS = 4  # for training, for evaluation and after a change or two; a module that keeps changing is left alone
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def rewritten_graph(module: nn.Module, is_frozen: bool) -> Graph | None:
    """None if nothing is gained. The children of a frozen module are part of its graph."""
    if (graph := graph_of(module, inlines=is_frozen)) is None:
        return None
    if is_frozen:
        _fusion.drop_identities(graph)
    _formulas.find_activations(graph)
    _formulas.find_rms_norms(graph)
    if is_frozen:
        _fusion.fuse(graph)
        _layouts.keep_channels_last(graph)
        _layouts.lay_sums_out(graph)
        _fusion.call_layers_directly(graph)
    _formulas.use_kernels(graph)
    return graph if graph.gains else None


def _python_modules(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if not isinstance(each, jit.ScriptModule)]


def _assumed_weights(module: nn.Module) -> list[dict[str, Any]]:
    """A graph reads the values of weights afresh. It assumes which are None, and a frozen one which are packed."""
    if isinstance(module, FrozenRewritten):
        return [table for each in _python_modules(module) for table in (each._parameters, each._buffers) if table]
    return [table for table in (module._parameters, module._buffers) if any(each is None for each in table.values())]


class _Program:
    """A graph as a function, and the state of the modules from which it was traced."""

    def __init__(self, module: "Rewritten") -> None:
        graph, self.inputs = module._rewritten_graph(), [Tensor] * count_inputs(module)
        self.forward = None
        if graph:
            code = graph.fx.python_code("self")
            exec(code.src, code.globals)
            self.forward = code.globals["forward"]
        states = [vars(each) for each in _python_modules(module)]
        self._state = [*states, *(state["_modules"] for state in states), *(graph.settings if graph else ())]
        self._state += _assumed_weights(module)
        self._no_hooks = [state[name] for state in states[1:] for name in _HOOKS if not state[name]]
        self._snapshot = [table.copy() for table in self._state]

    def holds(self) -> bool:
        try:
            return self._state == self._snapshot and not any(self._no_hooks)  # equal by identity
        except (RuntimeError, ValueError):  # one array has taken another's place
            return False


# Kept apart from the modules, so that a copy or a pickle holds none, and traces its own.
_programs: weakref.WeakKeyDictionary[nn.Module, list[_Program]] = weakref.WeakKeyDictionary()


def _program_of(module: "Rewritten") -> _Program | None:
    programs = _programs.get(module) or _programs.setdefault(module, [])
    for program in programs:
        if program.holds():
            return program
    if len(programs) >= _MOST_PROGRAMS:
        return None
    program = _Program(module)
    # Threads that traced at the same time share one program, or each would pack the weights again.
    if rival := next(filter(_Program.holds, programs), None):
        return rival
    programs.append(program)
    return program


def _in_place_of(original: Any) -> Any:
    @functools.wraps(original)  # exporters and trainers read its signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_plain_call() and not kwargs and not every_module._has_any_global_hook():
            program = _program_of(self)
            if program and program.forward and [*map(type, args)] == program.inputs:
                return program.forward(self, *args)
        return original(self, *args, **kwargs)

    return forward


class Rewritten(Layer):
    """Its children keep their own meaning, so the original forward pass serves every call that the graph does not."""

    _stored_as = "converted block"

    def _rewritten_graph(self) -> Graph | None:
        return rewritten_graph(self, is_frozen=False)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        """The layouts that a graph chose follow those of the weights, which `to` may change."""
        super()._apply(*arguments, **keywords)
        _programs.pop(self, None)
        return self

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "_parts" in vars(cls):
            cls.forward = _in_place_of(cls.__bases__[-1].forward)  # type: ignore[attr-defined]


class FrozenRewritten(Rewritten):
    _stored_as = "optimized block"

    def _rewritten_graph(self) -> Graph | None:
        return rewritten_graph(self, is_frozen=True)
