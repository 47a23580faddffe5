"""The standard layers that have a class on our kernels, and why a module cannot take it."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from fastnorm.torch._bridge.host import FLOATS
from fastnorm.torch._bridge.packed import PackedTensor
from fastnorm.torch._layers import (
    activations,
    channel_norms,
    convolutions,
    dropout,
    linear,
    loss,
    norms,
    pooling,
    transformer,
)
from fastnorm.torch._layers.layer import is_ours

_FAMILIES = activations, channel_norms, convolutions, dropout, linear, loss, norms, pooling, transformer
OURS: dict[type, Any] = {
    getattr(nn, name): kind
    for family in _FAMILIES
    for name, kind in vars(family).items()
    if isinstance(kind, type) and is_ours(kind) and hasattr(nn, name)
}
_COMPUTING = {"forward", "_conv_forward", "_apply_instance_norm", "_ff_block", "__call__", "_call_impl"}
_WEIGHTS = {"weight", "bias", "in_proj_weight"}


def torch_class(module: nn.Module) -> type:
    """The nearest of its classes that PyTorch defines."""
    kinds = (kind for kind in type(module).__mro__ if not is_ours(kind))
    return next(kind for kind in kinds if getattr(nn, kind.__name__, None) is kind)


def has_own_forward(module: nn.Module) -> bool:
    """Whether it computes something else than its `torch_class`."""
    kinds = type(module).__mro__
    between = [kind for kind in kinds[: kinds.index(torch_class(module))] if not is_ours(kind)]
    return any(_COMPUTING & vars(each).keys() for each in (module, *between))


def _has_weight_that_is_no_parameter(module: nn.Module) -> bool:
    if isinstance(module, nn.CrossEntropyLoss):  # whose `weight` is a buffer, with a number for each class
        return False
    classes = [vars(kind) for kind in type(module).__mro__ if not is_ours(kind)]
    return any(_WEIGHTS & table.keys() for table in (vars(module), module._buffers, *classes))


def objection(module: nn.Module) -> str | None:
    """Why a subclass of a standard layer has to stay as it is."""
    if has_own_forward(module):
        return "it has its own forward"
    if is_parametrized(module) or _has_weight_that_is_no_parameter(module):
        return "its weight or bias is parametrised, pruned or otherwise no parameter"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy, and has not been called yet"
    if getattr(module, "padding_mode", "zeros") != "zeros":
        return f"its padding_mode is {module.padding_mode!r}"
    for weight in module.parameters(recurse=False):
        if type(weight) not in (nn.Parameter, PackedTensor) or weight.layout is not torch.strided:
            return "its weight is no plain tensor"
        if weight.dtype not in FLOATS:
            return f"its weight has type {weight.dtype}"
    return None


def unserved_option(module: Any) -> str | None:
    """A setting for which a converted layer gives every call to PyTorch."""
    kind = torch_class(module).__name__
    if kind == "CrossEntropyLoss":
        lacking = {"class weights": module.weight is not None, "label smoothing": module.label_smoothing}
    elif kind.startswith("MaxPool"):
        lacking = {"dilation": np.max(module.dilation) > 1, "indices": module.return_indices}
    elif kind.startswith("AvgPool"):
        lacking = {"divisor_override": getattr(module, "divisor_override", None) is not None}
    elif kind.startswith("InstanceNorm"):
        lacking = {"running statistics": module.running_mean is not None}
    elif kind == "MultiheadAttention":
        lacking = {"add_bias_kv": module.bias_k is not None, "add_zero_attn": module.add_zero_attn}
    else:
        lacking = {
            "form in place": kind == "SiLU" and module.inplace,
            "implicit dim": kind == "Softmax" and module.dim is None,
        }
    return next((f"its kernel has no {name}" for name, is_set in lacking.items() if is_set), None)
