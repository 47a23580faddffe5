"""The graph of a module's forward pass, traced on stand-ins so that neither the model nor PyTorch is patched."""

import functools
import gc
import inspect
import operator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import Tensor, fx, nn

from fastnorm.torch._layer import original_class
from fastnorm.torch._purity import UntraceableError, Watch
from fastnorm.torch._standard import OURS, has_own_forward, torch_class


def in_place(name: str, target: Any, other: Any) -> Any:
    """``target += other`` and the like, which `torch.fx` would record as ``target + other``."""
    return getattr(operator, name)(target, other)


class _Proxy(fx.Proxy):
    """With the operators that work in place."""


def _recording(name: str) -> Any:
    return lambda target, other: target.tracer.create_proxy("call_function", in_place, (name, target, other), {})


for _name in "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor":
    setattr(_Proxy, f"__{_name}__", _recording(_name))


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
        self._inlines, self._calls_unknown = inlines, False
        self._watch = Watch(lambda: len(self.graph.nodes))

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor):
            raise UntraceableError("it uses a tensor that is neither a parameter nor a buffer")
        return super().create_arg(a)

    def _stand_in(self, module: nn.Module, path: str) -> Any:
        if path and type(module).__call__ is not nn.Module.__call__:
            return functools.partial(self._call, module, None, path)
        twin, prefix = object.__new__(original_class(module)), f"{path}." if path else ""
        state = vars(twin)
        state.update(vars(module), _compiled_call_impl=functools.partial(self._call, module, twin, path))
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
            known = len(self.graph.nodes)
            try:
                return self._watch.run(twin.forward, *args, **kwargs)
            except Exception:  # whatever the module's code makes of a proxy
                for node in reversed(list(self.graph.nodes)[known:]):
                    self.graph.erase_node(node)
        self._calls_unknown |= not is_known(module) and torch_class(module) not in OURS
        return self.create_proxy("call_module", path, args, kwargs)

    def trace(self, root: nn.Module) -> fx.Graph:
        inputs = [self.create_proxy("placeholder", f"input_{index}", (), {}) for index in range(count_inputs(root))]
        result = self._watch.run(self._stand_in(root, "").forward, *inputs)
        if not all(isinstance(each, fx.Proxy) for each in (result if type(result) is tuple else [result])):
            raise UntraceableError("it returns more than tensors")
        if self._calls_unknown and self._watch.tests_for_none:
            raise UntraceableError("it may test whether a result is None")
        self.graph.output(self.create_arg(result))
        for node in self.graph.find_nodes(op="get_attr"):
            if not node.users:
                self.graph.erase_node(node)
        return self.graph


def count_inputs(module: nn.Module) -> int:
    """The arguments that a call must give. The graph holds for calls that give no other."""
    parameters = list(inspect.signature(original_class(module).forward).parameters.values())[1:]
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)


def trace(module: nn.Module, inlines: bool) -> fx.Graph | None:
    """None if no graph says all that the forward pass does. With `inlines`, it runs through the children too."""
    if not can_look_into(module) or not count_inputs(module):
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
