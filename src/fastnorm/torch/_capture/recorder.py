"""The recorder: it runs each of PyTorch's functions for real, and builds the same value in the IR."""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from fastnorm._graph import layers
from fastnorm._graph.ir import Graph, Node, RefusalError, require
from fastnorm._plan.size import value_of
from fastnorm.torch._bridge.host import DTYPES
from fastnorm.torch._bridge.packed import whole_products
from fastnorm.torch._capture.aliases import Value, View
from fastnorm.torch._capture.operators import COPIES_OR_VIEWS, EFFECTS, OPERATORS, VIEWS, canonical
from fastnorm.torch._capture.operators.call import Call
from fastnorm.torch._capture.provenance import StopRecording
from fastnorm.torch._capture.sizes import Int, shown
from fastnorm.torch._capture.weights import Weights, view_of

_FIXED = """
    dtype device layout ndim dim ndimension requires_grad grad_fn is_floating_point is_complex element_size itemsize
    is_cpu is_cuda is_meta is_mps is_xpu is_nested is_sparse is_quantized is_mkldnn result_type promote_types type
    is_contiguous set_grad_enabled
"""
_FIXED_FACTS = set(_FIXED.split())
_SIZES: dict[str, Any] = {
    "shape": lambda x: torch.Size(map(shown, x.shape)),
    "size": lambda x, dim=None: torch.Size(map(shown, x.shape)) if dim is None else shown(x.shape[dim]),
    "numel": lambda x: shown(x.size),
    "nelement": lambda x: shown(x.size),
    "len": lambda x: shown(x.shape[0]),
}
_LOOKS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "is_nonzero"}
_DRAWS = {"rand", "randn"}


def _mapped(function: Callable[[Any], Any], thing: Any) -> Any:
    kind = type(thing)
    if kind is tuple or kind is list or kind is torch.Size:
        return (list if kind is list else tuple)([_mapped(function, each) for each in thing])
    if kind is dict:
        return {key: _mapped(function, each) for key, each in thing.items()}
    return slice(*map(function, (thing.start, thing.stop, thing.step))) if kind is slice else function(thing)


def _concrete(thing: Any) -> Any:
    return value_of(thing.size) if type(thing) is Int else thing


def _fixed(thing: Any) -> Any:
    return int(thing) if type(thing) is Int else thing


def _unknown(base: Node) -> Node:
    raise RefusalError("it shares memory in an unusual way")


class _Use:
    """One call of one of PyTorch's functions."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if "input" in kwargs and not args:
            args, kwargs = (kwargs["input"],), {key: each for key, each in kwargs.items() if key != "input"}
        self.function, self.args, self.kwargs = function, args, kwargs
        own = getattr(function, "__name__", "")
        self.own: str = function.__self__.__name__ if own == "__get__" else own
        self.name, self.writes, is_reflected = canonical(self.own)
        self.operands = args[::-1] if is_reflected else args
        self.is_method = getattr(function, "__qualname__", "").startswith("Tensor") or self.own.startswith("__")

    @property
    def entry(self) -> Callable[..., Any] | None:
        if hasattr(self.function, "_schema") or hasattr(self.function, "overloads"):  # anyone may give these any name
            return None
        return (self.is_method and OPERATORS.get(f"Tensor.{self.name}")) or OPERATORS.get(self.name)

    @property
    def is_to_be_entered(self) -> bool:
        """Whether it is written in Python, of other functions."""
        is_known = self.is_method and (self.name in OPERATORS or self.name in _SIZES)
        return isinstance(self.function, FunctionType) and not is_known

    def run(self) -> Any:
        with whole_products(self.name):
            return self.function(*_mapped(_concrete, self.args), **_mapped(_concrete, self.kwargs))


def _matched(node: Node, real: Tensor) -> Node:
    """In the real result's type."""
    require(real.dtype in DTYPES and real.is_cpu, f"no kernel takes its result of {real.dtype} on {real.device}")
    require(real.grad_fn is None, "it has to give a gradient")
    require(tuple(map(value_of, node.shape)) == real.shape, "this form of it is not native")
    return node.cast(DTYPES[real.dtype])


def _shares_memory(real: Tensor, other: Any) -> bool:
    return type(other) in (Tensor, nn.Parameter) and torch._C._is_alias_of(other, real)  # type: ignore[attr-defined]


class Recorder(TorchFunctionMode):
    def __init__(
        self, graph: Graph, weights: Weights, given: Callable[[Tensor], Node | None], lasting: Mapping[int, Any]
    ) -> None:
        """`given` makes the node of an argument. Any other tensor from outside must be one of the `lasting` things."""
        self.graph, self.weights, self._given, self._lasting = graph, weights, given, lasting
        self.checks: list[Node] = []  # each stops the program if a value is not what Python saw
        self.draws: list[Callable[[], Any]] = []  # of random numbers that nothing reads
        self.batch_norms = 0
        self.names: dict[int, str] = {}  # of the modules, for a profile
        self._outside: dict[int, Value] = {}
        self._made: Any = WeakIdKeyDictionary()

    def value(self, tensor: Tensor) -> Value:
        found: Value | None = self._outside.get(id(tensor)) or self._made.get(tensor)
        if found is None:
            node = self._given(tensor)
            require(
                node or id(tensor) in self._lasting, "it reads a tensor that is neither an argument nor the model's"
            )
            found = self._outside[id(tensor)] = Value(node or self.weights.node(self.graph, tensor))
            found.is_outside = True
        return found

    def _layer(self) -> str:
        """The name of the innermost module that is being called."""
        calls = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is nn.Module._call_impl.__code__)
        return next((self.names.get(id(frame.f_locals["self"]), "") for frame in calls), "")

    def _symbolic(self, thing: Any) -> Any:
        if isinstance(thing, Tensor):
            return self.value(thing).read()
        require(not isinstance(thing, np.ndarray), "it reads a NumPy array")
        return thing.size if type(thing) is Int else thing.item() if isinstance(thing, np.generic) else thing

    def note(self, real: Tensor, value: Value) -> None:
        self._made[real], value.layout = value, (real.shape, real.stride(), real.storage_offset())

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        use = _Use(function, args, kwargs := kwargs or {})
        if isinstance(function, torch.jit.ScriptFunction) and hasattr(function, "_torchdynamo_inline"):
            with self:
                return function._torchdynamo_inline(*args, **kwargs)
        if use.is_to_be_entered:
            with self:
                return redispatch_function(function, types, args, kwargs)
        witness = sys.gettrace()
        sys.settrace(None)
        try:
            return self._record(use)
        except RefusalError as refusal:
            raise StopRecording(f"{use.own}: {refusal}") from None
        finally:
            sys.settrace(witness)

    def _record(self, use: _Use) -> Any:
        if use.own in _LOOKS:
            return self._look(use)
        if use.name in _SIZES:
            return _SIZES[use.name](self.value(use.args[0]).read(), *use.args[1:], **use.kwargs)
        if use.name in _FIXED_FACTS and (use.name != "type" or len(use.args) + len(use.kwargs) == 1):
            return self._fact(use)
        if use.name == "equal":
            return self._equal(use)
        if use.name in _DRAWS and not use.writes:
            return self._draw(use)
        return self._operate(use)

    def _fact(self, use: _Use) -> Any:
        for each in use.args:
            if isinstance(each, Tensor):
                self.value(each)  # so that it is guarded
        return use.run()

    def _draw(self, use: _Use) -> Any:
        """As when a layer is dropped only in training. The generator must move on all the same."""
        require("generator" not in use.kwargs and "out" not in use.kwargs, "it has a generator of its own")
        function, (args, kwargs) = use.function, _mapped(_fixed, (use.args, use.kwargs))
        self.draws.append(lambda: function(*args, **kwargs))
        self.note(real := use.run(), Value(None))
        return real

    def _check_before_running(self, use: _Use) -> None:
        name, kwargs = use.name, use.kwargs
        require(use.entry, "it has no native form")
        require(kwargs.get("out") is None and not kwargs.get("requires_grad"), "it has an `out`, or wants a gradient")
        require(not torch.is_autocast_enabled("cpu"), "it is under autocast")
        if use.writes:
            require(name not in VIEWS | COPIES_OR_VIEWS, "it changes a tensor's shape in place")
            require(not self.value(use.args[0]).root.is_outside, "it writes to an argument or to the model's state")
        if name in EFFECTS:
            require(not EFFECTS[name](*use.args, **kwargs), "it draws random numbers, or is in training")

    def _operate(self, use: _Use) -> Any:
        self._check_before_running(use)
        entry: Any = use.entry
        operands, options = _mapped(self._symbolic, (use.operands, use.kwargs))
        if (real := use.run()) is NotImplemented:
            return real
        call = Call(self.graph, self.weights.constants, use.operands, use.args[0] if use.writes else real)

        def translate(first: Any = None) -> Any:
            try:
                return entry(call, *(operands if first is None else (first, *operands[1:])), **options)
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise RefusalError(f"this form of it is not native ({type(error).__name__}: {error})") from error

        self.graph.label = f"{self._layer()}: {use.own}".removeprefix(": ")
        self.batch_norms += use.name == "batch_norm"
        nodes = translate()
        call.forget_tensors()
        if use.writes:
            require(nodes.shape == operands[0].shape, "its result does not fit")
            self.value(use.args[0]).write(_matched(nodes, use.args[0]))
        elif isinstance(real, Tensor):
            return self._result(use, real, nodes, translate, call.is_view)
        else:
            for index, (each, node) in enumerate(zip(real, nodes, strict=True)):
                self._result(use, each, node, lambda base, at=index: translate(base)[at], call.is_view)  # type: ignore[misc]
        return real

    def _result(self, use: _Use, real: Tensor, node: Node | None, view: View, is_view: bool) -> Tensor:
        """Note what it holds, and whose memory it shares."""
        node = node and _matched(node, real)
        first: Any = use.args[0] if use.args else None
        if use.name in COPIES_OR_VIEWS and is_view:
            real = real.detach() if real is first else real  # for another shape it may be a copy
            self.note(real, Value(node, self.value(first), view, False, is_copy=not _shares_memory(real, first)))
        elif any(real is each for each in tree_leaves((use.args, use.kwargs))):
            require(node is self.value(real).read(), "this form of it is not native")
        elif use.name in VIEWS and is_view:
            self.note(real, Value(node, self.value(first), view))
        elif sources := [each for each in tree_leaves((use.args, use.kwargs)) if _shares_memory(real, each)]:
            self.note(real, Value(node, self.value(sources[0]), view if sources[0] is first else _unknown, False))
        else:
            self.note(real, Value(node))
        return real

    def _expect(self, node: Node, values: np.ndarray) -> None:
        for size in node.shape:
            int(size)
        differs = ~node.apply("eq", self.graph.constant(values))
        if not differs.constant:
            self.checks.append(layers.check_none(differs))

    def _look(self, use: _Use) -> Any:
        node, seen = self.value(tensor := use.args[0]).read(), use.run()
        if node.op == "sizes" and use.own == "item":
            return shown(node.number)
        if isinstance(seen, bool):
            self._expect(node.cast(bool), np.full(tensor.shape, seen))
        else:
            self._expect(node, view_of(tensor).copy())
        return seen

    def _equal(self, use: _Use) -> Any:
        (a, b), seen = map(self._symbolic, use.args), use.run()
        require(a.dtype == b.dtype, "it compares two types")
        if a.shape == b.shape:
            self._expect(layers.reduce(a.apply("eq", b), "min", range(a.ndim), False), np.array(seen))
        return seen
