"""What the modules share."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from fastnorm.torch._bridge.packed import pin_for_torchscript
from fastnorm.torch._bridge.pickles import stored
from fastnorm.torch._bridge.routes import MIRRORS, is_small, is_small_and_tame

KIB = 1 << 10


class Smallest:
    """The bytes of the least input that a module gives to a kernel: without autograd, and with it.

    Below these, PyTorch is done in less time than Python needs to reach a kernel. They are the points at which the two
    broke even on two cores of a Zen 3; with autograd, for a forward and a backward pass.
    """

    ACTIVATION = 128 * KIB, 1024 * KIB
    GELU = 0, 32 * KIB  # oneDNN's is slow to start
    DROPOUT = 64 * KIB, 128 * KIB
    LAYER_NORM = 0, 1024 * KIB
    RMS_NORM = 0, 4 * KIB
    BATCH_NORM = 128 * KIB, 1024 * KIB
    GROUP_NORM = 512 * KIB, 4096 * KIB
    INSTANCE_NORM = 8 * KIB, 128 * KIB
    POOL = 128 * KIB, 256 * KIB
    LOSS = 128 * KIB, 256 * KIB
    ATTENTION = 128 * KIB, 32 * KIB  # in inference, PyTorch runs a whole layer in one call
    # These two count an element once for each product that it enters.
    LINEAR = 16384 * KIB, 32768 * KIB
    CONVOLUTION = 2048 * KIB, 4096 * KIB


class Layer(nn.Module):
    """A mix-in that stands before the class whose forward pass it replaces."""

    _stored_as = "layer"

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets the module as it was, on the same parameters."""
        pin_for_torchscript(self.parameters())
        plain = copy.copy(self)
        plain.__class__ = original_class(self)
        return plain


class Wrapper(Layer):
    """A mix-in that is given each call of some of the class's own methods."""

    _around: ClassVar[dict[str, Callable[..., Any]]]  # by name; each takes (the method, the module, args, kwargs)


class Learned:
    """What a module has learned from its calls. It is not copied, and has no `__dict__` that would count as state."""

    __slots__ = ("module",)

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @staticmethod
    def forget(module: nn.Module) -> None:
        module.__dict__.pop("_fastnorm_learned", None)

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        learned = module.__dict__.get("_fastnorm_learned")
        if type(learned) is not cls or learned.module is not module:  # as in a shallow copy
            learned = module.__dict__["_fastnorm_learned"] = cls(module)
        return learned


def is_ours(kind: type) -> bool:
    return issubclass(kind, Layer) and (kind.__module__.startswith("fastnorm.") or "_parts" in vars(kind))


def original_class(module: nn.Module) -> Any:
    return next(kind for kind in type(module).__mro__ if not is_ours(kind))


@functools.cache
def mixed(layer: Any, base: Any) -> Any:
    """The class that a module of class `base` takes on. It keeps its name, and so its place in other libraries."""
    if issubclass(layer, base) and layer.__name__ == base.__name__:
        return layer
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    names |= {"_parts": (layer, base), "__reduce_ex__": _reduce, "_stored_as": layer._stored_as}
    if not issubclass(layer, Wrapper):
        return type(base)(base.__name__, (layer, base), names)
    own = {name: _wrapped(base, name, around) for name, around in layer._around.items() if hasattr(base, name)}
    # A module can only take on a class that has its layout, which is that of the first base.
    return type(base)(base.__name__, (base, layer), names | own)


def _wrapped(base: type, name: str, around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(getattr(base, name))  # exporters and trainers read its signature
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return around(getattr(base, name), self, args, kwargs)

    return method


def names_in_forward(module: nn.Module) -> tuple[str, ...]:
    forward = inspect.unwrap(inspect.getattr_static(original_class(module), "forward"))
    return forward.__code__.co_names if inspect.isfunction(forward) else ()


def has_own_class_forward(module: nn.Module) -> bool:
    """Whether its class computes something that is not one of PyTorch's layers."""
    return not getattr(inspect.getattr_static(original_class(module), "forward"), "__module__", "").startswith("torch.")


@functools.cache
def at_its_size(theirs: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's function for a small input, and ours for a large one."""
    ours = MIRRORS[theirs]
    family = next(
        (name for name in vars(Smallest) if name.lower().removesuffix("olution") in ours.__name__), "ACTIVATION"
    )

    def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        smallest, uses = getattr(Smallest, family), len(args[0]) if args and family in ("LINEAR", "CONVOLUTION") else 1
        is_theirs = is_small(x, smallest, uses) if uses > 1 else is_small_and_tame(x, smallest, *args)
        return (theirs if is_theirs else ours)(x, *args, **kwargs)

    call.__name__ = ours.__name__
    return call


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """No import leads to a mixed class, so a pickle names the original and says what became of it."""
    return *stored(module._stored_as, original_class(module)), module.__getstate__()


def weight_and_bias(module: Any) -> tuple[Any, Tensor | None]:
    """`Module.__getattr__` takes as long as a small kernel."""
    try:
        return module._parameters["weight"], module._parameters["bias"]
    except KeyError:  # pruned or parametrised since
        return module.weight, module.bias
