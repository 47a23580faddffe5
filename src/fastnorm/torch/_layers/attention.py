"""Scaled dot-product attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastnorm
from fastnorm.torch._bridge.operator import Needs, Operator, Tensors
from fastnorm.torch._bridge.routes import factors, mirrors, require
from fastnorm.torch._layers.dropout import kept_scale, new_seed


def _keywords(mask: Any, seed: Any, causal: bool, scale: float | None, p: float) -> dict[str, Any]:
    return {"mask": mask, "causal": causal, "scale": scale, "dropout": p, "rng": int(seed) if p else None}


class _Attention(Operator):
    tensors, gradients = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed", 3
    options = "bool causal, float? scale, float dropout"

    def result(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        # Laid out as the queries, so that joining the heads needs no copy.
        is_alike = v.shape[-1] == q.shape[-1] and q.stride(-1) == 1
        return torch.empty_like(q) if is_alike else q.new_empty((*q.shape[:-1], v.shape[-1]))

    def statistics(self, q: Tensor, *rest: Any) -> list[Tensor]:
        return [q.new_empty(q.shape[:-1], dtype=torch.float64)]

    def forward(self, y: Any, q: Any, k: Any, v: Any, *rest: Any) -> Any:
        return fastnorm.attention(q, k, v, **_keywords(*rest), return_stats=True, out=y)[1:]

    def keep(self, needs: Needs, tensors: Tensors, y: Tensor, statistics: Tensors) -> Tensors:
        return *tensors, y, *statistics

    def backward(self, out: Any, needs: Needs, dy: Any, q: Any, k: Any, v: Any, *rest: Any) -> None:
        mask, seed, y, logsumexp, *options = rest
        keywords = _keywords(mask, seed, *options)
        fastnorm.attention_backward(dy, q, k, v, y=y, logsumexp=logsumexp, **keywords, needs=needs, out=out)

    def in_pytorch(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, seed: Any, *options: Any) -> Tensor:
        causal, scale, p = options
        # With these as values, attention gives its weights.
        identity = torch.eye(k.shape[-2], dtype=q.dtype, device="cpu").expand(*k.shape[:-1], -1)
        with sdpa_kernel(SDPBackend.MATH):
            weights = F.scaled_dot_product_attention(q, k, identity, mask, 0, causal, scale=scale, enable_gqa=True)
        if p:
            dropped = self._registered(torch.zeros_like(q), torch.zeros_like(k), identity, None, seed, False, None, p)[
                0
            ]
            weights = weights * (dropped != 0) * kept_scale(p)
        return weights @ v.repeat_interleave(q.shape[-3] // v.shape[-3], -3)


_attention = _Attention("attention")


@mirrors(F.scaled_dot_product_attention)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attend to keys and values, as ``torch.nn.functional.scaled_dot_product_attention`` does."""
    q, k, v, mask = factors(query, key, value, attn_mask)
    require(q.is_cpu and not q.is_nested and q.dtype == k.dtype == v.dtype and q.dim() == k.dim() >= 3)
    shape, keys = q.shape, k.shape
    require(shape[:-3] == keys[:-3] and keys[:-1] == v.shape[:-1] and k.numel() > 0)
    require(enable_gqa or keys[-3] == shape[-3] or keys[-3] == 1)
    if mask is not None:
        require(not is_causal and mask.dtype in (torch.bool, torch.float32, q.dtype))
        require(not (mask.requires_grad and torch.is_grad_enabled()))
    if is_causal and keys[-2] != shape[-2]:
        # PyTorch's first query sees one key, where the kernel's last sees them all.
        require(keys[-2] > shape[-2])
        k, v = k[..., : shape[-2], :], v[..., : shape[-2], :]
    return _attention(q, k, v, mask, new_seed() if dropout_p else None, is_causal, scale, float(dropout_p))[0]
