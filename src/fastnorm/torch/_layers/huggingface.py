"""Attention inside ``transformers`` models, through that library's registry of attention functions.

Models choose their masks by the implementation's name, so it stays "sdpa". Where the registry holds the stock function
under that name, it gets one that serves the marked layers and passes every other call on.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastnorm
from fastnorm.torch._bridge.host import arrays, infer
from fastnorm.torch._bridge.pickles import rebuilds, stored
from fastnorm.torch._bridge.routes import REFUSALS, is_inference, is_small_and_tame, is_transformed, require
from fastnorm.torch._layers.attention import scaled_dot_product_attention
from fastnorm.torch._layers.layer import Smallest, original_class

_MARK = "_fastnorm_attention"  # stored models hold this attribute
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"


def _with_heads_last(*arguments: Any, out: Any, **keywords: Any) -> None:
    fastnorm.attention(*arguments, out=out.swapaxes(1, 2), **keywords)


def _inferred(query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, scale: float | None) -> Tensor:
    q, k, v, mask = arrays.of(query, key, value, mask)
    batch, heads, length, _ = q.shape
    require(not is_causal or length == k.shape[2])
    shape = batch, length, heads, v.shape[-1]
    return infer(shape, query.dtype, _with_heads_last, q, k, v, mask=mask, causal=is_causal, scale=scale)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> Tensor | None:
    """None for a call that is the stock function's."""
    is_usual = options.get("position_bias") is options.get("softcap") is None and not options.get("output_attentions")
    is_patched = F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention
    if is_transformed() or not is_usual or is_patched:
        return None
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    is_causal = bool(is_causal and mask is None and query.shape[2] > 1)  # one new token sees every key
    try:
        if not dropout and is_inference(query, key, value, mask):
            return _inferred(query, key, value, mask, is_causal, scale)
    except REFUSALS:
        pass
    if not query.is_cpu or is_small_and_tame(query, Smallest.ATTENTION, key, value):
        return None
    grouped = bool(key.shape[1] != query.shape[1])
    y = scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=grouped)
    return y.transpose(1, 2).contiguous()


@functools.cache
def _in_place_of(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def sdpa(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *rest: Any, **options: Any) -> Any:
        is_ours = is_marked(module) and not rest
        y = _attend(module, query, key, value, attention_mask, options) if is_ours else None
        return stock(module, query, key, value, attention_mask, *rest, **options) if y is None else (y, None)

    return sdpa


def _is_defined_in(namespace: dict[str, Any], function: Any) -> bool:
    """A wrapper may copy a function's name, but not its globals."""
    return getattr(function, "__globals__", None) is namespace


@rebuilds("attention mark")
class KernelMark:
    """Held by each attention layer that the kernel is to serve. Making or loading one prepares the registry."""

    def __init__(self) -> None:
        from transformers import AttentionInterface
        from transformers.integrations import sdpa_attention

        if _is_defined_in(vars(sdpa_attention), registered := AttentionInterface()["sdpa"]):
            AttentionInterface.register("sdpa", _in_place_of(registered))

    def __reduce__(self) -> tuple[Any, ...]:
        return stored("attention mark")


def _registry_of(module: nn.Module) -> Any:
    forward = inspect.unwrap(inspect.getattr_static(original_class(module), "forward"))
    is_asked = inspect.isfunction(forward) and _REGISTRY in forward.__code__.co_names
    return forward.__globals__.get(_REGISTRY) if is_asked else None


def asks_the_registry(module: nn.Module) -> bool:
    return "config" in vars(module) and _registry_of(module) is not None


def redirect_attention(module: nn.Module) -> None:
    vars(module)[_MARK] = KernelMark()


def is_marked(module: Any) -> bool:
    return hasattr(module, _MARK)


def attention_objection(module: Any) -> str | None:
    """Why a layer that asks the registry does not reach the kernel."""
    if not is_marked(module):
        return "it has not been converted"
    if "position_bias" in inspect.signature(module.forward).parameters:
        return "its attention adds a position bias"
    if (chosen := module.config._attn_implementation) != "sdpa":
        return f"its attention implementation is {chosen!r}, not 'sdpa'"
    return (
        None if _is_defined_in(globals(), _registry_of(module)["sdpa"]) else "another function is registered as 'sdpa'"
    )
