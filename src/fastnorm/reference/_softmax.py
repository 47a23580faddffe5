"""The twins of softmax and its gradient."""

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.reference._common import Array, quiet, wide

__all__ = ["softmax", "softmax_backward"]


@quiet
def softmax(x: ArrayLike, axis: int = -1) -> Array:
    """``exp(x) / sum(exp(x))``. A row that is all -inf gives zeros; one with NaN or +inf gives NaN."""
    top = wide(x).max(axis, keepdims=True, initial=-np.inf)
    e = np.exp(wide(x) - top)
    return np.where(top == -np.inf, 0.0, e / e.sum(axis, keepdims=True))


@quiet
def softmax_backward(dy: ArrayLike, y: ArrayLike, axis: int = -1) -> Array:
    """``y * (dy - sum(dy * y))``, where `y` is the forward's result."""
    dy, y = wide(dy), wide(y)
    return np.asarray(y * (dy - (dy * y).sum(axis, keepdims=True)))
