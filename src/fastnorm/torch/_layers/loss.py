"""The cross-entropy."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastnorm
from fastnorm.torch._bridge.operator import Needs, Operator, Tensors
from fastnorm.torch._bridge.routes import is_small_and_tame, mirrors, require
from fastnorm.torch._layers.layer import Layer, Smallest


class _CrossEntropy(Operator):
    tensors, options = "Tensor input, Tensor target", "int ignore_index"

    def result(self, logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
        return logits.new_empty(logits.shape[:-1])

    def forward(self, y: Any, logits: Any, targets: Any, ignored: int) -> Tensors:
        fastnorm.cross_entropy(logits, targets, ignore_index=ignored, out=y)
        return ()

    def backward(self, out: Any, needs: Needs, dy: Any, logits: Any, targets: Any, ignored: int) -> None:
        fastnorm.cross_entropy_backward(dy, logits, targets, ignore_index=ignored, out=out[0])

    def in_pytorch(self, logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
        return F.cross_entropy(logits, targets, ignore_index=ignored, reduction="none")


_cross_entropy = _CrossEntropy("cross_entropy")


@mirrors(F.cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Score logits against their classes, as ``torch.nn.functional.cross_entropy`` does."""
    require(weight is None and size_average is None and reduce is None and not label_smoothing)
    require(reduction in ("none", "sum", "mean") and target.dtype == torch.int64)
    require(input.dim() == 2 and target.shape == input.shape[:1])
    wide = torch.promote_types(input.dtype, torch.float32)
    logits = input.to(wide) if torch.is_autocast_enabled("cpu") else input
    losses = _cross_entropy(logits, target, ignore_index)[0]
    if reduction == "none":
        return losses
    total = losses.sum(dtype=wide)
    return (total if reduction == "sum" else total / (target != ignore_index).sum()).to(logits.dtype)


class CrossEntropyLoss(Layer, nn.CrossEntropyLoss):
    """``torch.nn.CrossEntropyLoss`` on fastnorm's kernels."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return (F.cross_entropy if is_small_and_tame(input, Smallest.LOSS) else cross_entropy)(
            input, target, self.weight, None, self.ignore_index, None, self.reduction, self.label_smoothing
        )
