"""The recorder: it runs each of PyTorch's functions for real, and builds the same value in the IR."""

import sys
import traceback
from collections.abc import Callable, Mapping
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
from fastnorm.torch._capture.aliases import Value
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
_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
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


def _own_name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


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

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own, kwargs = _own_name(function), kwargs or {}
        name, writes, is_reflected = canonical(own)
        if isinstance(function, torch.jit.ScriptFunction) and hasattr(function, "_torchdynamo_inline"):
            with self:
                return function._torchdynamo_inline(*args, **kwargs)
        is_method = getattr(function, "__qualname__", "").startswith("Tensor.") or own.startswith("__")
        if isinstance(function, FunctionType) and not (is_method and (name in OPERATORS or name in _SIZES)):
            with self:
                return redispatch_function(function, types, args, kwargs)
        witness = sys.gettrace()
        sys.settrace(None)
        try:
            if "input" in kwargs and not args:
                args, kwargs = (kwargs["input"],), {key: each for key, each in kwargs.items() if key != "input"}
            return self._record(function, own, name, writes, is_reflected, args, kwargs)
        except RefusalError as refusal:
            raise StopRecording(f"{own}: {refusal}") from None
        finally:
            sys.settrace(witness)

    def _record(
        self, function: Any, own: str, name: str, writes: bool, is_reflected: bool, args: Any, kwargs: Any
    ) -> Any:
        def run() -> Any:
            return function(*_mapped(_concrete, args), **_mapped(_concrete, kwargs))

        if name in _SIZES and own not in _LOOKS:
            return _SIZES[name](self.value(args[0]).read(), *args[1:], **kwargs)
        if name in _FIXED_FACTS and (name != "type" or len(args) + len(kwargs) == 1):
            for each in args:
                if isinstance(each, Tensor):
                    self.value(each)  # so that it is guarded
            return run()
        if own in _LOOKS:
            return self._look(self.value(args[0]).read(), args[0], own, run())
        if name == "equal":
            return self._equal(args, run())
        if name in _DRAWS and not writes:
            require("generator" not in kwargs and "out" not in kwargs, "it has a generator of its own")
            plain = _mapped(lambda each: int(each) if type(each) is Int else each, args)
            self.draws.append(lambda: function(*plain, **kwargs))
            self._made[real := run()] = Value(None)
            return real
        require(
            name in OPERATORS and not hasattr(function, "_schema") and not hasattr(function, "overloads"),
            "it has no native form",
        )
        require(
            kwargs.get("out") is None and not torch.is_autocast_enabled("cpu"), "it has an `out`, or is under autocast"
        )
        require(not writes or name not in VIEWS | COPIES_OR_VIEWS, "it changes a tensor's shape in place")
        require(
            not writes or not self.value(args[0]).root.is_outside, "it writes to an argument or to the model's state"
        )
        require(name not in EFFECTS or not EFFECTS[name](*args, **kwargs), "it draws random numbers, or is in training")
        self.batch_norms += name == "batch_norm"
        operands, options = (
            _mapped(self._symbolic, args[::-1] if is_reflected else args),
            _mapped(self._symbolic, kwargs),
        )
        real = run()
        if real is NotImplemented:
            return real
        call = Call(
            self.graph, self.weights.constants, args[::-1] if is_reflected else args, args[0] if writes else real
        )

        def translate(first: Any = None) -> Any:
            given = operands if first is None else (first, *operands[1:])
            try:
                return OPERATORS[name](call, *given, **options)
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise RefusalError(f"this form of it is not native ({type(error).__name__}: {error})") from error

        self.graph.label = f"{self._layer()}: {own}".removeprefix(": ")
        nodes = translate()
        call.forget_tensors()
        if writes:
            self.value(args[0]).write(self._like(nodes, args[0]))
            return real
        if isinstance(real, Tensor):
            return self._note(real, nodes, name, args, translate, call.is_view)
        for index, (each, node) in enumerate(zip(real, nodes, strict=True)):
            self._note(each, node, name, args, lambda base, index=index: translate(base)[index], call.is_view)  # type: ignore[misc]
        return real

    @staticmethod
    def _like(node: Node, real: Tensor) -> Node:
        require(
            real.dtype in DTYPES and real.is_cpu and not real.requires_grad,
            f"no kernel takes its result of {real.dtype}",
        )
        require(tuple(map(value_of, node.shape)) == real.shape, "this form of it is not native")
        return node.cast(DTYPES[real.dtype])

    def _note(
        self, real: Tensor, node: Node, name: str, args: Any, view: Callable[[Node], Node], is_view: bool
    ) -> Tensor:
        node = self._like(node, real)
        if name in COPIES_OR_VIEWS and is_view:
            real = real.detach() if real is args[0] else real  # for another shape it may be a copy
            self._made[real] = Value(node, self.value(args[0]), view, certain=False)
        elif any(real is each for each in args):
            require(node is self.value(real).read(), "this form of it is not native")
        elif name in VIEWS and is_view:
            self._made[real] = Value(node, self.value(args[0]), view)
        else:
            given = tree_leaves(args) if real._is_view() or name in EFFECTS or name == "einsum" else ()
            source = next((x for x in given if type(x) is Tensor and _is_alias_of(x, real)), None)
            self._made[real] = Value(node, None if source is None else self.value(source), view, certain=False)
        return real

    def _expect(self, node: Node, values: np.ndarray) -> None:
        for size in node.shape:
            int(size)
        differs = ~node.apply("eq", self.graph.constant(values))
        if not differs.constant:
            self.checks.append(layers.check_none(differs))

    def _look(self, node: Node, tensor: Tensor, own: str, seen: Any) -> Any:
        if node.op == "sizes" and own == "item":
            return shown(node.number)
        if isinstance(seen, bool):
            self._expect(node.cast(bool), np.full(tensor.shape, seen))
        else:
            self._expect(node, view_of(tensor).copy())
        return seen

    def _equal(self, tensors: Any, seen: bool) -> bool:
        a, b = map(self._symbolic, tensors)
        if a.shape == b.shape:
            self._expect(layers.reduce(a.apply("eq", b.cast(a.dtype)), "min", range(a.ndim), False), np.array(seen))
        return seen
