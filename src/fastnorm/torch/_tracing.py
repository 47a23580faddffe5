"""The graph of a module's forward pass, traced on stand-ins so that neither the model nor PyTorch is patched."""

import functools
import gc
import inspect
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, fx, jit, nn

from fastnorm.torch._layer import original_class
from fastnorm.torch._proxies import Proxy
from fastnorm.torch._purity import UntraceableError, Watch
from fastnorm.torch._settings import Settings, can_change_unseen
from fastnorm.torch._standard import OURS, has_own_forward, torch_class

_BOOKKEEPING = vars(nn.Module()).keys() | {"_compiled_call_impl"}


class Trace(NamedTuple):
    graph: fx.Graph
    settings: list[Any]  # the tables, beyond the modules' own attributes, from which it may have taken constants


def has_hooks(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks) or module._compiled_call_impl is not None


def is_known(module: nn.Module) -> bool:
    """Whether a call to it does what its class in `torch.nn` does, and no more."""
    return torch_class(module) is not nn.Module and not has_own_forward(module) and not has_hooks(module)


def can_look_into(module: nn.Module) -> bool:
    """PyTorch's own layers stay whole, and so does a subclass of one that we serve."""
    is_container = has_own_forward(module) or torch_class(module) is nn.Sequential
    is_plainly_called = type(module).__call__ is nn.Module.__call__ and "forward" not in vars(module)
    return is_container and is_plainly_called and torch_class(module) not in OURS


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, inlines: bool) -> None:
        super().__init__(fx.Graph())
        self._inlines = inlines
        self._called: list[nn.Module] = []  # as nodes of the graph
        self._twins: list[tuple[nn.Module, Any]] = []
        self._watch = Watch(lambda: len(self.graph.nodes))

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor):
            raise UntraceableError("it uses a tensor that is neither a parameter nor a buffer")
        # The graph's source would spell a NumPy scalar by a name that it does not import.
        return super().create_arg(a.item() if isinstance(a, np.generic) else a)

    def _stand_in(self, module: nn.Module, path: str) -> Any:
        if path and type(module).__call__ is not nn.Module.__call__:
            return functools.partial(self._call, module, None, path)
        twin, prefix = object.__new__(original_class(module)), f"{path}." if path else ""
        self._twins.append((module, twin))
        state = vars(twin)
        state.update({name: value for name, value in vars(module).items() if not can_change_unseen(value)})
        state["_compiled_call_impl"] = functools.partial(self._call, module, twin, path)
        for kind in "_parameters", "_buffers":
            state[kind] = {
                name: None if tensor is None else self.create_proxy("get_attr", prefix + name, (), {})
                for name, tensor in state[kind].items()
            }
        state["_modules"] = {
            name: None if child is None else self._stand_in(child, prefix + name)
            for name, child in module._modules.items()
        }
        if any(isinstance(getattr(each, "__self__", each), nn.Module) for each in vars(module).values()):
            raise UntraceableError("it holds a module that is not its child")
        return twin

    def _call(self, module: nn.Module, twin: Any, path: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._inlines and can_look_into(module) and not has_hooks(module):
            watch = self._watch
            known, names, outer = len(self.graph.nodes), {*watch.attribute_names}, [*watch.outer_values]
            try:
                return watch.run(twin.forward, *args, **kwargs)
            except Exception:  # whatever the module's code makes of a proxy
                for node in reversed(list(self.graph.nodes)[known:]):
                    self.graph.erase_node(node)
                watch.attribute_names, watch.outer_values = names, outer
        self._called.append(module)
        if not is_known(module):
            self._hide_state(module)
        return self.create_proxy("call_module", path, args, kwargs)

    def _hide_state(self, called: nn.Module) -> None:
        """The call may change it, so code that reads it afterwards has no graph. A hook may change any module's."""
        within = set(called.modules())
        is_hooked = any(map(has_hooks, within))
        for state in (vars(twin) for module, twin in self._twins if is_hooked or module in within):
            for name in state.keys() - _BOOKKEEPING:
                del state[name]
            state["_buffers"] = {}

    def _may_give_none(self) -> bool:
        reads_gradient = any("grad" in node.args[1] for node in self.graph.nodes if node.target is getattr)
        return reads_gradient or any(
            isinstance(module, nn.MultiheadAttention) or not (is_known(module) or torch_class(module) in OURS)
            for module in self._called
        )

    def _settings(self, root: nn.Module) -> list[Any]:
        settings = Settings(self._watch.attribute_names - _BOOKKEEPING, ignored=(twin for _, twin in self._twins))
        for module in root.modules():
            settings.add_attributes(module)
        for value in self._watch.outer_values:
            settings.add(value)
        if settings.has_containers and not all(map(is_known, self._called)):
            raise UntraceableError("it reads a container that a child or a hook may fill")
        return settings.tables

    def trace(self, root: nn.Module) -> Trace:
        inputs = [self.create_proxy("placeholder", f"input_{index}", (), {}) for index in range(count_inputs(root))]
        result = self._watch.run(self._stand_in(root, "").forward, *inputs)
        if not all(isinstance(each, fx.Proxy) for each in (result if type(result) is tuple else [result])):
            raise UntraceableError("it returns more than tensors")
        if self._watch.tests_for_none and self._may_give_none():
            raise UntraceableError("it may test whether a result is None")
        self.graph.output(self.create_arg(result))
        for node in reversed(self.graph.nodes):
            if not node.users and (node.op == "get_attr" or node.target is getattr):
                self.graph.erase_node(node)
        return Trace(self.graph, self._settings(root))


def count_inputs(module: nn.Module) -> int:
    """The arguments that a call must give. The graph holds for calls that give no other."""
    parameters = list(inspect.signature(original_class(module).forward).parameters.values())[1:]
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)


def trace(module: nn.Module, inlines: bool) -> Trace | None:
    """None if no graph says all that the forward pass does. With `inlines`, it runs through the children too."""
    has_script = any(isinstance(each, jit.ScriptModule) for each in module.modules())
    if has_script or not can_look_into(module) or not count_inputs(module):
        return None
    collects = gc.isenabled()
    gc.disable()  # or a finaliser could run under the watch, as if the module had called it
    try:
        with ThreadPoolExecutor(1) as thread:  # which has no profiler, autocast or mode of the caller's
            return thread.submit(_Tracer(inlines).trace, module).result()
    except Exception:  # whatever the module's code makes of a proxy
        return None
    finally:
        if collects:
            gc.enable()
