"""What the modules share."""

import copy
import functools
from typing import Any

from torch import Tensor, nn


class Smallest:
    """The least work that a module gives to a kernel, in elements or in multiplications.

    Below it, PyTorch's forward and backward passes together take less time than Python needs to reach ours.
    """

    ELEMENTWISE = 1 << 15
    DROPOUT = 1 << 13
    NORM = 1 << 15
    POOL = 1 << 12
    PRODUCT = 1 << 20
    ATTENTION = 1 << 13  # elements of the queries


class Layer(nn.Module):
    """A mix-in that stands before the class whose forward pass it replaces."""

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets the module as it was, on the same parameters."""
        plain = copy.copy(self)
        plain.__class__ = original_class(self)
        return plain


def is_ours(kind: type) -> bool:
    return issubclass(kind, Layer) and (kind.__module__.startswith("fastnorm.") or "_parts" in vars(kind))


def original_class(module: nn.Module) -> Any:
    return next(kind for kind in type(module).__mro__ if not is_ours(kind))


@functools.cache
def mixed(layer: type[Layer], base: type[nn.Module]) -> Any:
    """The class that a module of class `base` takes on. It keeps its name, and so its place in other libraries."""
    if issubclass(layer, base) and layer.__name__ == base.__name__:
        return layer
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (layer, base), names | {"_parts": (layer, base), "__reduce_ex__": _reduce})


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """No import leads to a mixed class, so a pickle names its parts."""
    return new_mixed, module._parts, module.__getstate__()


def new_mixed(layer: type[Layer], base: type[nn.Module]) -> nn.Module:
    module: nn.Module = object.__new__(mixed(layer, base))
    return module


def weight_and_bias(module: Any) -> tuple[Any, Tensor | None]:
    """`Module.__getattr__` takes as long as a small kernel."""
    try:
        return module._parameters["weight"], module._parameters["bias"]
    except KeyError:  # pruned or parametrised since
        return module.weight, module.bias
