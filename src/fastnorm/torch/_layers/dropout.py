"""Dropout, which keeps one bit for each element."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastnorm
from fastnorm._plan.arguments import real
from fastnorm.torch._bridge.host import FLOATS
from fastnorm.torch._bridge.operator import Needs, Operator, Tensors
from fastnorm.torch._bridge.routes import is_small, mirrors, require
from fastnorm.torch._layers.layer import Layer, Smallest

_MASK_BLOCK = 16  # bytes, to which a packed mask is padded


def new_seed() -> Tensor:
    """From PyTorch's generator, so that ``torch.manual_seed`` and checkpointing repeat a mask."""
    return torch.randint(2**63 - 1, (), device="cpu")


def kept_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


class _Dropout(Operator):
    tensors, options = "Tensor input, Tensor seed", "float p"

    def result(self, x: Tensor, seed: Tensor, p: float) -> Tensor:
        return torch.empty_like(x)

    def statistics(self, x: Tensor, seed: Tensor, p: float) -> list[Tensor]:
        return [x.new_empty((x.numel() + 8 * _MASK_BLOCK - 1) // (8 * _MASK_BLOCK) * _MASK_BLOCK, dtype=torch.uint8)]

    def forward(self, y: Any, x: Any, seed: Any, p: float) -> Any:
        return fastnorm.dropout(x, p, rng=int(seed), out=y)[1:]

    def keep(self, needs: Needs, tensors: Tensors, y: Tensor, statistics: Tensors) -> Tensors:
        return statistics

    def new_gradients(self, dy: Tensor, kept: Tensors, needs: Needs) -> list[Tensor | None]:
        return [torch.empty_like(dy)]

    def backward(self, out: Any, needs: Needs, dy: Any, mask: Any, p: float) -> None:
        fastnorm.dropout_backward(dy, mask, kept_scale(p), out=out[0])

    def differentiable_gradients(self, dy: Tensor, kept: Tensors, needs: Needs, *options: Any) -> Tensors:
        bits = kept[0][:, None] >> torch.arange(8, dtype=torch.uint8, device="cpu") & 1
        return [dy * bits.flatten()[: dy.numel()].view(dy.shape) * kept_scale(options[0])]

    def in_pytorch(self, x: Tensor, seed: Tensor, p: float) -> Tensor:
        kept: Tensor = self._registered(torch.ones_like(x), seed, p)[0] != 0
        return x * kept * kept_scale(p)


_dropout = _Dropout("dropout")


@mirrors(F.dropout)
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability ``p`` and scale the rest, as ``torch.nn.functional.dropout`` does.

    It follows ``torch.manual_seed``, but the mask is not the one that PyTorch would draw.
    """
    p = real("p", p)
    require(0 <= p <= 1)
    if not training or p == 0:
        return input
    require(input.is_cpu and input.dtype in FLOATS)  # before the generator moves on
    y = _dropout(input, new_seed(), p)[0]
    return input.copy_(y) if inplace else y


class Dropout(Layer, nn.Dropout):
    """``torch.nn.Dropout`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        if not self.inplace and is_small(input, Smallest.DROPOUT):
            return torch.dropout(input, self.p, True)
        return dropout(input, self.p, True, self.inplace)
