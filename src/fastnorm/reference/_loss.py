"""Twins of the losses."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastnorm.reference._common import Array, quiet, wide

__all__ = ["cross_entropy", "cross_entropy_backward"]


def _shifted(logits: ArrayLike, targets: ArrayLike) -> tuple[Array, NDArray[np.bool_]]:
    """The logits less each row's largest, and where the targets are."""
    x = wide(logits)
    return x - x.max(-1, keepdims=True, initial=-np.inf), np.arange(x.shape[-1]) == np.asarray(targets)[..., None]


@quiet
def cross_entropy(logits: ArrayLike, targets: ArrayLike, *, ignore_index: int = -100) -> Array:
    """``-log(softmax(logits)[target])`` for each row, or 0 if it is ignored."""
    x, is_target = _shifted(logits, targets)
    # The sum of the exponentials less 1, in a form that does not cancel when the target is almost certain.
    excess = np.where(is_target, np.expm1(x), np.exp(x)).sum(-1)
    return np.where(np.asarray(targets) == ignore_index, 0.0, np.log1p(excess) - x.sum(-1, where=is_target))


@quiet
def cross_entropy_backward(dy: ArrayLike, logits: ArrayLike, targets: ArrayLike, *, ignore_index: int = -100) -> Array:
    """``dy * (softmax(logits) - one_hot(targets))``, or 0 in an ignored row."""
    x, is_target = _shifted(logits, targets)
    p = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    excess = np.where(is_target, -p.sum(-1, keepdims=True, where=~is_target), p)  # p - 1 would cancel
    return np.where(np.asarray(targets)[..., None] == ignore_index, 0.0, wide(dy)[..., None] * excess)
