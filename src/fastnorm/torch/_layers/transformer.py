"""PyTorch's attention and transformer layers, whose own code calls past their sublayers."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastnorm.torch._bridge.packed import PackedTensor, matrix_of, multiply, traceable
from fastnorm.torch._bridge.routes import REFUSALS, is_inference, is_small_and_tame
from fastnorm.torch._layers.activations import gelu
from fastnorm.torch._layers.attention import scaled_dot_product_attention
from fastnorm.torch._layers.layer import Layer, Smallest
from fastnorm.torch._layers.linear import linear


def _is_worth_serving(attention: Any, inputs: tuple[Any, ...], *masks: Tensor | None) -> bool:
    """A masked call always is: PyTorch's fused layers read a float mask as bools, and give NaN for a hidden row."""
    x = inputs[0]
    if isinstance(x, torch.fx.Proxy) or not x.is_cpu or x.is_nested:
        return False
    if PackedTensor in map(type, attention._parameters.values()):
        return True  # PyTorch would unpack it
    others = [each for each in inputs if each is not x]
    return any(mask is not None for mask in masks) or not is_small_and_tame(x, Smallest.ATTENTION, *others)


def _is_mask(mask: Tensor | None, *shapes: tuple[int, ...]) -> bool:
    if mask is None:
        return True
    is_known = any(mask.shape == shape for shape in shapes if len(shape) == mask.dim())
    return is_known and (mask.dtype == torch.bool or mask.is_floating_point())


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """In these layers, true hides a key."""
    return mask if mask.is_floating_point() else torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)


class MultiheadAttention(Layer, nn.MultiheadAttention):
    """``torch.nn.MultiheadAttention`` on fastnorm's kernels, when called with ``need_weights=False``."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        lacks_its_mask = is_causal and attn_mask is None
        if need_weights or lacks_its_mask or not self._serves(query, key, value, key_padding_mask, attn_mask):
            return nn.MultiheadAttention.forward(
                self, query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            )
        if query is key is value and self._qkv_same_embed_dim:
            projections = self._project(query, None).chunk(3, -1)
        else:
            projections = tuple([self._project(x, part) for part, x in enumerate((query, key, value))])
        to_heads, back = ((0, 2, 1, 3),) * 2 if self.batch_first else ((1, 2, 0, 3), (2, 0, 1, 3))
        q, k, v = (x.unflatten(-1, (self.num_heads, -1)).permute(to_heads) for x in projections)

        is_causal, mask = bool(is_causal) and key_padding_mask is None, None
        if attn_mask is not None and not is_causal:
            mask = _additive(attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, q.shape[:2]), query.dtype)
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, query.dtype)[:, None, None]
            mask = padding if mask is None else mask + padding
        y = scaled_dot_product_attention(q, k, v, mask, self.dropout if self.training else 0.0, is_causal)
        return self._project_out(y.permute(back).flatten(2)), None

    def _serves(self, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, mask: Tensor | None) -> bool:
        if (
            not _is_worth_serving(self, (query, key, value), padding, mask)
            or self.bias_k is not None
            or self.add_zero_attn
        ):
            return False
        if not query.dim() == key.dim() == value.dim() == 3 or key.shape[:2] != value.shape[:2]:
            return False
        (batch, queries), (key_batch, keys) = (
            x.shape[:2] if self.batch_first else x.shape[1::-1] for x in (query, key)
        )
        masks = (queries, keys), (batch * self.num_heads, queries, keys)
        return bool(batch == key_batch) and _is_mask(padding, (batch, keys)) and _is_mask(mask, *masks)

    def _project(self, x: Tensor, part: int | None) -> Tensor:
        """To the queries, keys or values, or to all three."""
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if part is None:
            return linear(x, traceable(weight), bias)
        start, stop = part * self.embed_dim, (part + 1) * self.embed_dim
        own_bias = None if bias is None else bias[start:stop]
        if weight is None:
            return linear(x, traceable((self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)[part]), own_bias)
        if type(weight) is PackedTensor and is_inference(x, weight, bias):
            with contextlib.suppress(*REFUSALS):
                return multiply(x, matrix_of(x, weight, bias).rows(start, stop), own_bias)
        return linear(x, traceable(weight)[start:stop], own_bias)

    def _project_out(self, x: Tensor) -> Tensor:
        return linear(x, traceable(self.out_proj.weight), self.out_proj.bias)


def _feed_forward(layer: Any, x: Tensor) -> Any:
    activation = layer.activation
    if activation is F.gelu and not is_small_and_tame(x, Smallest.GELU):
        activation = gelu
    return layer.linear2(layer.dropout(activation(layer.linear1(x))))


class TransformerEncoderLayer(Layer, nn.TransformerEncoderLayer):
    """``torch.nn.TransformerEncoderLayer`` that calls its sublayers in inference too. `convert` replaces those."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        is_served = _is_worth_serving(self.self_attn, (src,), src_mask, src_key_padding_mask)
        if not is_served or (is_causal and src_mask is None):
            return nn.TransformerEncoderLayer.forward(self, src, src_mask, src_key_padding_mask, is_causal)
        if self.norm_first:
            x = src + self._sa_block(self.norm1(src), src_mask, src_key_padding_mask, is_causal)
            return x + self._ff_block(self.norm2(x))
        x = self.norm1(src + self._sa_block(src, src_mask, src_key_padding_mask, is_causal))
        y: Tensor = self.norm2(x + self._ff_block(x))
        return y

    def _ff_block(self, x: Tensor) -> Tensor:
        y: Tensor = self.dropout2(_feed_forward(self, x))
        return y


class TransformerDecoderLayer(Layer, nn.TransformerDecoderLayer):
    """``torch.nn.TransformerDecoderLayer`` with fastnorm's GELU. `convert` replaces its sublayers."""

    def _ff_block(self, x: Tensor) -> Tensor:
        y: Tensor = self.dropout3(_feed_forward(self, x))
        return y


class PaddedEncoder(Layer, nn.TransformerEncoder):
    """In inference, PyTorch's turns a batch that is padded at the end into a nested tensor, and returns zeros there."""

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding, is_inferring = src_key_padding_mask, not (torch.is_grad_enabled() or self.layers[0].training)
        may_nest = (
            is_inferring and getattr(self, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
        )
        if padding is None or src.is_nested or src.dim() != 3 or mask is not None or is_causal:
            return nn.TransformerEncoder.forward(self, src, mask, padding, is_causal)
        hidden = padding != 0
        nests = may_nest and not (self.mask_check and (hidden[:, :-1] & ~hidden[:, 1:]).any())
        if nests:
            padding = hidden = torch.arange(src.shape[1], device=src.device) >= (~hidden).sum(1, keepdim=True)
            src = src.masked_fill(hidden[..., None], 0)
        for layer in self.layers:
            src = layer(src, src_mask=None, is_causal=False, src_key_padding_mask=padding)
        src = src.masked_fill(hidden[..., None], 0) if nests else src
        return src if self.norm is None else self.norm(src)
