"""What `convert` does for a model's own code: its formulas and its calls of attention reach the kernels."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastnorm._graph.ir import Node, RefusalError
from fastnorm._graph.memory import Arena
from fastnorm._runtime.jit import planning_lock
from fastnorm.torch._bridge.routes import MIRRORS, PassingMode, is_plain_call
from fastnorm.torch._capture.arguments import Arguments
from fastnorm.torch._capture.provenance import is_library
from fastnorm.torch._capture.recording import Recording
from fastnorm.torch._capture.transcript import Transcript
from fastnorm.torch._capture.weights import Constants
from fastnorm.torch._layers.layer import (
    Learned,
    Wrapper,
    at_its_size,
    has_own_class_forward,
    names_in_forward,
    original_class,
)

_ACTIVATIONS: dict[str, Any] = {
    "gelu": (F.gelu, {}),
    "gelu_tanh": (F.gelu, {"approximate": "tanh"}),
    "silu": (F.silu, {}),
}
_MOST_TRIES = 8  # each for one type and one state of the module


def calls_attention(module: nn.Module) -> bool:
    return "scaled_dot_product_attention" in names_in_forward(module)


def may_be_a_formula(module: nn.Module) -> bool:
    """A library's RMS norm, GELU or SiLU, by its name. Its graph decides."""
    kind = original_class(module)
    is_named_so = any(part in kind.__name__.lower() for part in ("rmsnorm", "t5layernorm", "gelu", "silu"))
    return is_named_so and is_library(kind.__module__) and not module._modules and has_own_class_forward(module)


def _kernel_for(y: Node, module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """If the graph is one kernel on the input, with the module's one parameter as its weight."""
    x, *rest = y.inputs
    if x.op != "input" or (y.shape, y.dtype) != (x.shape, x.dtype):
        return None
    if y.op in _ACTIVATIONS:
        function, options = _ACTIVATIONS[y.op]
        return functools.wraps(function)(functools.partial(at_its_size(function), **options))
    weights = list(module.parameters())
    if (
        y.op != "norm"
        or y.attrs["centred"]
        or y.attrs["axes"] != (y.ndim - 1,)
        or rest[1]
        or len(weights) != bool(rest[0])
    ):
        return None
    if weights and (rest[0].op != "input" or weights[0].ndim != 1 or weights[0].itemsize != x.dtype.itemsize):
        return None
    norm, eps = at_its_size(F.rms_norm), y.attrs["eps"]
    return functools.wraps(norm)(lambda x: norm(x, x.shape[-1:], *weights, eps=eps))


class _Formulas(Learned):
    __slots__ = "found", "tries"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.found, self.tries = list[tuple[Recording, Any]](), 0

    def kernel(self, forward: Any, x: Tensor) -> Any:
        arguments = Arguments((x,), {}, False)
        with torch.no_grad():
            for recording, kernel in self.found:
                if recording.fits(arguments):
                    return kernel
            self.tries += 1
            if self.tries > _MOST_TRIES or not x.is_contiguous():
                return None
            try:
                with planning_lock:
                    function = functools.partial(forward, self.module)
                    transcript = Transcript(function, arguments, self.module, Constants(live=True))
                    recording = Recording(transcript, Arena())
            except (RefusalError, RuntimeError, TypeError):  # the last two as the module's own code will raise again
                return None
        is_one_tensor = transcript.is_one_tensor and len(transcript.nodes) == 1
        kernel = _kernel_for(recording.executable.nodes[-1], self.module) if is_one_tensor else None
        self.found.append((recording, kernel))
        return kernel


def formula_of(module: nn.Module) -> str | None:
    """The kernel that a converted leaf reaches for a usual input."""
    weight = next(module.parameters(), torch.ones(8))
    x = torch.ones(2, weight.numel(), dtype=weight.dtype, device="cpu")
    kernel = _Formulas.of(module).kernel(original_class(module).forward, x)
    return kernel and kernel.__name__


class _AttentionOnTheKernel(PassingMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = function is F.scaled_dot_product_attention and function in MIRRORS and args
        return (at_its_size(function) if is_attention else function)(*args, **kwargs or {})


def _on_the_kernels(forward: Any, module: Any, args: Any, kwargs: Any) -> Any:
    if not is_plain_call():
        return forward(module, *args, **kwargs)
    if calls_attention(module):
        with _AttentionOnTheKernel():
            return forward(module, *args, **kwargs)
    is_formula = len(args) == 1 and type(args[0]) is Tensor and not kwargs and may_be_a_formula(module)
    if kernel := is_formula and _Formulas.of(module).kernel(forward, args[0]):
        return kernel(args[0])
    return forward(module, *args, **kwargs)


class Converted(Wrapper):
    _stored_as = "converted block"
    _around: ClassVar = {"forward": _on_the_kernels}
