"""Attention inside ``transformers`` models, through that library's registry of attention functions."""

import inspect
import sys
from typing import Any

from torch import Tensor, nn

import fastnorm
from fastnorm.torch._attention import scaled_dot_product_attention
from fastnorm.torch._host import arrays, infer
from fastnorm.torch._layer import Smallest
from fastnorm.torch._routes import REFUSALS, is_inference, is_small, is_transformed, require

_NAME = "fastnorm"


def _with_heads_last(*arguments: Any, out: Any, **keywords: Any) -> None:
    fastnorm.attention(*arguments, out=out.swapaxes(1, 2), **keywords)


def _inferred(query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, scale: float | None) -> Tensor:
    q, k, v, mask = arrays.of(query, key, value, mask)
    batch, heads, length, _ = q.shape
    require(not is_causal or length == k.shape[2])
    shape = batch, length, heads, v.shape[-1]
    return infer(shape, query.dtype, _with_heads_last, q, k, v, mask=mask, causal=is_causal, scale=scale)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    mask, dropout, scale = attention_mask, options.get("dropout", 0.0), options.get("scaling")
    is_usual = options.get("position_bias") is options.get("softcap") is None and not options.get("output_attentions")
    if is_usual and not is_transformed():
        is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        is_causal = bool(is_causal and mask is None and query.shape[2] > 1)  # one new token sees every key
        try:
            if not dropout and is_inference(query, key, value, mask):
                return _inferred(query, key, value, mask, is_causal, scale), None
        except REFUSALS:
            pass
        if query.is_cpu and not is_small(query, Smallest.ATTENTION):
            grouped = bool(key.shape[1] != query.shape[1])
            y = scaled_dot_product_attention(
                query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=grouped
            )
            return y.transpose(1, 2).contiguous(), None
    theirs = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"]
    return theirs(module, query, key, value, mask, **options)


class AttentionConfig:
    """The model's configuration as one attention layer sees it: where that says "sdpa", this names our function.

    The model goes on making masks for "sdpa", and a later change of implementation still reaches the layer.
    Pickles name this class and its module.
    """

    _config: Any

    def __init__(self, config: Any) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_NAME, _attend)
        vars(self)["_config"] = config

    @property
    def _attn_implementation(self) -> Any:
        chosen = self._config._attn_implementation
        return _NAME if chosen == "sdpa" else chosen

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return AttentionConfig, (self._config,)


def asks_the_registry(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return bool(code and "ALL_ATTENTION_FUNCTIONS" in code.co_names and "config" in vars(module))


def redirect_attention(module: Any) -> None:
    if not isinstance(module.config, AttentionConfig):
        module.config = AttentionConfig(module.config)
