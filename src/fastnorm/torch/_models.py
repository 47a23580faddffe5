"""Putting a whole model on the kernels."""

from typing import Any, TypeVar

import torch
from torch import nn

from fastnorm.torch._copying import independent_copy
from fastnorm.torch._huggingface import asks_the_registry, redirect_attention
from fastnorm.torch._layer import Layer, mixed, original_class
from fastnorm.torch._packing import pack_weights
from fastnorm.torch._pickles import rebuilds
from fastnorm.torch._quantization import Quantize, check_quantize
from fastnorm.torch._rewritten import FrozenRewritten, Rewritten, rewritten_graph
from fastnorm.torch._standard import OURS, objection, torch_class

_Model = TypeVar("_Model", bound=nn.Module)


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


def optimize(model: _Model, *, quantize: Quantize = None) -> _Model:
    """Return a copy of a model that is made fast for inference.

    It packs the weights, folds batch norms, fuses activations and residuals, and keeps images channels-last.

    Parameters
    ----------
    model : torch.nn.Module
        It is left alone, and later changes to it do not reach the copy.
    quantize : {None, "int8", "q8_0", "q4_0"} or mapping
        For the weights of linear layers, as in `fastnorm.pack_weight`; the layer that makes a vocabulary's logits gets
        "q8_0". A mapping such as ``{"lm_head": None, "*": "q4_0"}`` chooses by `fnmatch` patterns on the names of
        modules or weights. The first match wins, and a layer with none stays float.

    Returns
    -------
    torch.nn.Module
        In evaluation mode, with the model's methods, attributes and parameters. It takes any batch size and length.
    """
    check_model(model)
    check_quantize(quantize, model)
    with torch.inference_mode(False), torch.no_grad():
        fast = independent_copy(model)
        fast.eval()
        for weight in fast.parameters():
            weight.requires_grad = False
        for module in fast.modules():
            if isinstance(module, Rewritten):
                module.__class__ = original_class(module)
            _convert_layer(module)
        pack_weights(fast, quantize)
        for module in fast.modules():
            if not isinstance(module, Layer) and rewritten_graph(module, is_frozen=True):
                _give_class(module, FrozenRewritten)
    return fast


@rebuilds("layer")
def new_layer(original: Any) -> Any:
    return object.__new__(mixed(OURS[torch_class(object.__new__(original))], original))


@rebuilds("converted block")
def new_converted_block(original: Any) -> Any:
    return object.__new__(mixed(Rewritten, original))


@rebuilds("optimized block")
def new_optimized_block(original: Any) -> Any:
    return object.__new__(mixed(FrozenRewritten, original))
