"""Putting a whole model on the kernels."""

from typing import Any, TypeVar

import torch
from torch import fx, jit, nn
from torch.nn.utils.parametrize import is_parametrized

from fastnorm._graph.quantize import Quantize, check_quantize
from fastnorm.torch._bridge.pickles import rebuilds
from fastnorm.torch._capture.blocks import SKIPS_PADDING, Block, LayerBlock, Runner
from fastnorm.torch._capture.formulas import Converted, calls_attention, may_be_a_formula
from fastnorm.torch._copying import independent_copy
from fastnorm.torch._layers.huggingface import asks_the_registry, redirect_attention
from fastnorm.torch._layers.layer import Layer, has_own_class_forward, mixed, original_class
from fastnorm.torch._layers.standard import OURS, has_own_forward, objection, torch_class
from fastnorm.torch._layers.transformer import PaddedEncoder
from fastnorm.torch._packing import pack_weights
from fastnorm.torch._quantization import names_of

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
        if not isinstance(module, (Layer, jit.ScriptModule)) and (calls_attention(module) or may_be_a_formula(module)):
            _give_class(module, Converted)
    return model


def _around_a_layer(layer: Any) -> Any:
    return mixed(LayerBlock, layer.__class__)


def _calls_its_children(module: nn.Module) -> bool:
    return bool(module._modules) and type(module).forward is not nn.Module.forward


def _make_a_block(module: nn.Module) -> None:
    """If it has a forward pass of several operations."""
    if isinstance(
        module, (Block, jit.ScriptModule, fx.GraphModule, nn.modules.lazy.LazyModuleMixin)
    ) or is_parametrized(module):
        return
    if isinstance(module, nn.TransformerEncoder) and not has_own_forward(module):
        _give_class(module, PaddedEncoder)
    if isinstance(module, Layer):
        if module._modules:
            module.__class__ = _around_a_layer(module)
    elif has_own_class_forward(module) or isinstance(module, nn.RNNBase) or _calls_its_children(module):
        _give_class(module, Block)


def _pooled_by_the_mask(model: nn.Module) -> list[nn.Module]:
    """The encoder of a usual sentence embedder. Any other block has a caller that may read its hidden positions."""
    stages = [original_class(each) if isinstance(each, Block) else type(each) for each in (model, *model.children())]
    if any(not kind.__module__.startswith("sentence_transformers.") for kind in stages):
        return []
    names = [kind.__name__ for kind in stages[1:]]
    if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= {"Dense", "Dropout", "LayerNorm", "Normalize"}:
        return []
    return list(next(model.children()).children())


def optimize(model: _Model, *, quantize: Quantize = None, skip_padding: bool = False, inplace: bool = False) -> _Model:
    """Make a model fast for inference: pack its weights, and run each forward pass as one native program if it can.

    A pass is recorded at its first call. What cannot be proved to do the same runs as Python, on the fast layers.

    Parameters
    ----------
    model : torch.nn.Module
    quantize : str or mapping, optional
        A format of `fastnorm.pack_weight` for the weights of linear layers and experts. A vocabulary's table and the
        layer that makes its logits get "q8_0", and a mixture's router stays float. A mapping such as
        ``{"lm_head": None, "*": "q4_0"}`` chooses by `fnmatch` patterns on the names of modules or weights. The first
        match wins, and a layer with none stays float.
    skip_padding : bool
        Do not compute the positions that the attention mask hides, and give zeros for them. Without it, they are
        skipped only where no result depends on them.
    inplace : bool
        Change the model itself, and free each plain weight as it is packed. Otherwise the model is left alone, and
        later changes to it do not reach the copy.

    Returns
    -------
    torch.nn.Module
        In evaluation mode, with the model's methods, attributes and parameters. It takes any batch size and length.
    """
    check_model(model)
    check_quantize(quantize, names_of(model))
    with torch.inference_mode(False), torch.no_grad():
        fast = model if inplace else independent_copy(model)
        fast.eval()
        for weight in fast.parameters():
            weight.requires_grad = False
        for module in fast.modules():
            if isinstance(module, Converted):
                module.__class__ = original_class(module)
            _convert_layer(module)
        pack_weights(fast, quantize)
        for module in fast.modules():
            _make_a_block(module)
            vars(module).pop(SKIPS_PADDING, None)
            Runner.forget(module)
        for whole in (fast, *_pooled_by_the_mask(fast)) if skip_padding else ():
            vars(whole)[SKIPS_PADDING] = True
    return fast


@rebuilds("layer")
def new_layer(original: Any) -> Any:
    kind = torch_class(object.__new__(original))
    return object.__new__(mixed(PaddedEncoder if kind is nn.TransformerEncoder else OURS[kind], original))


@rebuilds("converted block")
def new_converted_block(original: Any) -> Any:
    return object.__new__(mixed(Converted, original))


@rebuilds("optimized block")
def new_optimized_block(original: Any) -> Any:
    return object.__new__(mixed(Block, original))


@rebuilds("optimized layer")
def new_optimized_layer(original: Any) -> Any:
    return object.__new__(_around_a_layer(new_layer(original)))
