"""Which calls reach the kernels, and how the others get to PyTorch."""

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack, is_grad_enabled
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, has_torch_function
from torch.utils._device import DeviceContext

from fastnorm.torch._bridge.autocast import lowered
from fastnorm.torch._bridge.host import FLOATS

_P = ParamSpec("_P")

MIRRORS: dict[Callable[..., Any], Callable[..., Any]] = {}  # PyTorch's functions, and ours

REFUSALS = NotImplementedError, TypeError, ValueError  # of the kernels; each comes before anything is written

_MODES = (
    _len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    _are_functorch_transforms_active,
    _is_tracing,
    torch._C._is_any_autocast_enabled,
)
_TAME = 1e15  # float32 can sum the squares of a small tensor of such values
_ORDINARY = {Tensor, nn.Parameter, FakeTensor, FunctionalTensor}
# oneDNN's matrix units multiply bfloat16 several times as fast as any vector code.
_FASTER_IN_PYTORCH = {torch.bfloat16} if torch.cpu.get_capabilities().get("amx_bf16") else set()


def require(condition: object) -> None:
    """Pass the call on to PyTorch, unless the condition holds."""
    if not condition:
        raise NotImplementedError("fastnorm's kernels do not serve this call")


class _Recording(threading.local):
    """Entered while this thread shows a model to the recorder or to Dynamo, which know PyTorch's functions alone."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


recording = _Recording()


class PassingMode(TorchFunctionMode):
    """One of ours, which records nothing."""


def is_captured() -> bool:
    """Whether something records or intercepts operators, and so must see ours."""
    if is_dynamo_compiling() or _len_torch_dispatch_stack():
        return True
    return torch._C._is_torch_function_mode_enabled() and not all(
        isinstance(mode, (DeviceContext, PassingMode)) for mode in _get_current_function_mode_stack()
    )


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode autograd or a tracer is at work that knows PyTorch's operators alone."""
    if recording.depth:
        return True
    is_traced = not is_dynamo_compiling() and _is_tracing()
    return is_traced or _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_small(x: Any, smallest: tuple[int, int], uses: int = 1) -> bool:
    """Whether PyTorch would be done before a kernel starts. A captured graph has to serve every size."""
    if recording.depth:
        return True
    if is_dynamo_compiling() or type(x) is not Tensor or _len_torch_dispatch_stack():
        return False
    try:
        # `jit.trace` would record numel(), and insists on one path with and without autograd.
        return x.nbytes * uses < smallest[is_grad_enabled()] and not _is_tracing()
    except RuntimeError:  # it is sparse
        return True


def is_small_and_tame(x: Any, smallest: tuple[int, int], *others: Any) -> bool:
    """Whether PyTorch would be done sooner and give the kernel's answer. The two part at infinity, NaN and overflow."""
    return is_small(x, smallest) and _is_tame(x) and all(map(_is_tame, others))


def _is_tame(x: Any) -> bool:
    if is_transformed() or type(x) is not Tensor or not x.is_cpu or x.dtype not in FLOATS or x.is_nested:
        return True  # no kernel takes it at any size
    if not x.numel():
        return True
    low, high = torch.aminmax(x.detach() if x.requires_grad else x)
    return low.item() > -_TAME and high.item() < _TAME


def are_ordinary(things: Sequence[Any]) -> bool:
    """Whether the tensors among them have no meaning of their own."""
    if not is_captured() and not has_torch_function(things):
        return True  # reading their memory checks the rest
    if torch.onnx.is_in_onnx_export():
        return False
    tensors = [thing for thing in things if isinstance(thing, (Tensor, torch.fx.Proxy))]
    return all(
        type(tensor) in _ORDINARY and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
        for tensor in tensors
    )


def is_plain_call() -> bool:
    """Whether nothing captures, transforms or lowers operators."""
    if is_dynamo_compiling() or forward_ad._current_level >= 0 or recording.depth:
        return False
    return not any(map(operator.call, _MODES)) or not (
        is_captured() or is_transformed() or torch.is_autocast_enabled("cpu")
    )


def is_inference(x: Any, *others: Any) -> bool:
    """Whether a plain call needs nothing but its result."""
    if not is_plain_call() or type(x) is not Tensor or x.dtype not in FLOATS:
        return False
    return not (is_grad_enabled() and torch._C._any_requires_grad(x, *others))


def factors(*tensors: Any) -> tuple[Any, ...]:
    """The arguments of a product. Within ``torch.autocast``, PyTorch lowers their floats, all but float64."""
    if torch.is_autocast_enabled("cpu"):
        tensors = lowered(*tensors)
    require(tensors[0].dtype not in _FASTER_IN_PYTORCH and not tensors[0].is_nested)
    return tensors


def suit_a_norm(x: Tensor, *weights: Tensor | None) -> bool:
    """Whether PyTorch's norms take these types: all alike, or float32 weights for 16-bit data."""
    types = {each.dtype for each in weights if each is not None}
    return types <= {x.dtype} or (types == {torch.float32} and x.dtype.itemsize == 2)


class _BeneathSubclass(TorchFunctionMode):
    """Shows a subclass of Tensor the call to PyTorch's function, and serves the call that it makes in turn."""

    def __init__(self, theirs: Callable[..., Any]) -> None:
        self._theirs = theirs

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not self._theirs or types:
            return function(*args, **kwargs)
        plain = [each.as_subclass(Tensor) if _is_thin_subclass(type(each)) else each for each in args]
        return MIRRORS[function](*plain, **kwargs)


def _is_thin_subclass(kind: type) -> bool:
    """Its memory holds its values, as with MONAI's MetaTensor."""
    has_own_operators = getattr(kind, "__torch_dispatch__", None) is not Tensor.__torch_dispatch__
    return issubclass(kind, Tensor) and kind not in _ORDINARY and not has_own_operators


def _on_pytorch(theirs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kinds = () if is_captured() else {type(each) for each in (*args, *kwargs.values()) if has_torch_function((each,))}
    if len(kinds) == 1 and _is_thin_subclass(kind := next(iter(kinds))):
        with _BeneathSubclass(theirs):
            y = kind.__torch_function__(theirs, (kind,), args, kwargs)
        if y is not NotImplemented:
            return y
    return theirs(*args, **kwargs)


def mirrors(theirs: Callable[..., Any]) -> Callable[[Callable[_P, Tensor]], Callable[_P, Tensor]]:
    """Give PyTorch's function each call that ours cannot take. A kernel refuses before it writes anything."""

    def decorate(ours: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(ours)
        def function(*args: Any, **kwargs: Any) -> Any:
            if recording.depth:
                return theirs(*args, **kwargs)
            if is_transformed() or not are_ordinary((*args, *kwargs.values()) if kwargs else args):
                return _on_pytorch(theirs, args, kwargs)
            try:
                return ours(*args, **kwargs)
            except (*REFUSALS, IndexError, AttributeError):
                pass  # so that PyTorch's error, if it has one, stands alone
            return theirs(*args, **kwargs)

        MIRRORS[theirs] = function
        return function

    return decorate
