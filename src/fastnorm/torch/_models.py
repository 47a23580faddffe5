"""Putting a whole model on the kernels."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import fastnorm
from fastnorm.torch._frozen import Frozen, FrozenAttention, FrozenConv, FrozenConvTranspose, FrozenLinear
from fastnorm.torch._huggingface import asks_the_registry, redirect_attention
from fastnorm.torch._layer import Layer, mixed, original_class
from fastnorm.torch._rewritten import FrozenRewritten, Rewritten, rewritten_graph
from fastnorm.torch._standard import OURS, objection, torch_class

_Model = TypeVar("_Model", bound=nn.Module)

_FROZEN: dict[type, type[Frozen]] = {
    nn.Linear: FrozenLinear,
    nn.MultiheadAttention: FrozenAttention,
    **dict.fromkeys([nn.Conv1d, nn.Conv2d, nn.Conv3d], FrozenConv),
    **dict.fromkeys([nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d], FrozenConvTranspose),
}


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")


def _give_class(module: nn.Module, layer: Any) -> None:
    module.__class__ = mixed(layer, original_class(module))


def _convert_layer(module: nn.Module) -> None:
    if asks_the_registry(module):
        redirect_attention(module)
    elif torch_class(module) in OURS and not isinstance(module, Layer) and not objection(module):
        # `torch.fx` goes by this to keep a layer whole. Tracing through it would fix its mode in the graph.
        vars(module)["__module__"] = type(module).__module__
        _give_class(module, OURS[torch_class(module)])


def convert(model: _Model) -> _Model:
    """Put fastnorm's kernels under every standard layer of a model, in place.

    The model keeps its parameters, state dict, hooks, ties and mode, and trains as before. No weight is cached.

    Parameters
    ----------
    model : torch.nn.Module

    Returns
    -------
    torch.nn.Module
        The same model.
    """
    check_model(model)
    for module in model.modules():
        _convert_layer(module)
        graph = None if isinstance(module, Layer) else rewritten_graph(module, is_frozen=False)
        # People step through a model's own code, so a block keeps it unless its attention is at stake.
        if graph and (not module._modules or any("attention" in gain for gain in graph.gains)):
            _give_class(module, Rewritten)
    return model


def _copy(model: _Model) -> _Model:
    """`deepcopy` refuses the results of autograd that ``weight_norm`` and pruning leave, and lazy buffers."""
    held = (each for module in model.modules() for each in vars(module).values() if isinstance(each, Tensor))
    copies = {id(each): each.detach().clone() for each in held if not each.is_leaf}
    for buffer in filter(nn.parameter.is_lazy, model.buffers()):
        copies[id(buffer)] = nn.UninitializedBuffer(device=buffer.device, dtype=buffer.dtype)  # type: ignore[call-arg]
    return copy.deepcopy(model, copies)


def _can_pack(module: nn.Module) -> bool:
    is_standard = torch_class(module) in _FROZEN and not objection(module)
    return is_standard and all(weight.is_cpu for weight in module.parameters(recurse=False))


def _freeze_layer(module: Any, quantize: str | None) -> None:
    if isinstance(module, Frozen):
        module._thaw()
    if isinstance(module, (Frozen, Rewritten)):
        module.__class__ = original_class(module)
    _convert_layer(module)
    if _can_pack(module):
        _give_class(module, _FROZEN[torch_class(module)])
        module._freeze(quantize)


def _rewrite_frozen(module: Any, quantize: str | None) -> None:
    if not isinstance(module, Layer) and rewritten_graph(module, is_frozen=True):
        _give_class(module, FrozenRewritten)
        module._quantize = quantize


def optimize(model: _Model, *, quantize: str | None = None) -> _Model:
    """Return a frozen copy of a model for inference.

    It packs the weights, folds batch norms, fuses activations and residuals, and keeps images channels-last.

    Parameters
    ----------
    model : torch.nn.Module
        It is left alone, and later changes to it do not reach the copy.
    quantize : {None, "int8", "q8_0", "q4_0"}
        For the weights of linear layers, as in `fastnorm.pack_weight`.

    Returns
    -------
    torch.nn.Module
        In evaluation mode, with the model's methods and attributes. It takes any batch size and length.
    """
    check_model(model)
    fastnorm.pack_weight([[0.0]], quantize=quantize)  # refuses an unknown format
    with torch.inference_mode(False), torch.no_grad():
        frozen = _copy(model)
        frozen.eval()
        for weight in frozen.parameters():
            weight.requires_grad = False
        for module in frozen.modules():
            _freeze_layer(module, quantize)
        for module in frozen.modules():
            _rewrite_frozen(module, quantize)
    return frozen
