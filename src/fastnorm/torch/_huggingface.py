"""Attention inside ``transformers`` models, through that library's registry of attention functions."""

import inspect
import sys
from typing import Any

from torch import Tensor, nn

from fastnorm.torch._attention import scaled_dot_product_attention
from fastnorm.torch._layer import Smallest
from fastnorm.torch._routes import is_small

_NAME = "fastnorm"
_LEFT_TO_THEM = "position_bias", "softcap", "output_attentions"


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    is_unusual = any(options.get(name) is not None and options[name] is not False for name in _LEFT_TO_THEM)
    is_tiny = is_small(key, Smallest.ATTENTION) and query.requires_grad
    if is_unusual or is_tiny or not query.is_cpu or is_small(key, 0):
        theirs = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"]
        return theirs(module, query, key, value, attention_mask, **options)
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    is_causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)  # one new token sees every key
    dropout, scale, is_grouped = options.get("dropout", 0.0), options.get("scaling"), key.shape[1] != query.shape[1]
    y = scaled_dot_product_attention(
        query, key, value, attention_mask, dropout, is_causal, scale=scale, enable_gqa=is_grouped
    )
    return y.transpose(1, 2).contiguous(), None


class AttentionConfig:
    """The model's configuration as one attention layer sees it: where that says "sdpa", this names our function.

    The model goes on making masks for "sdpa", and a later change of implementation still reaches the layer.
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
