"""Twins of the elementwise operations."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.reference._common import Array, quiet, wide

__all__ = ["gelu", "silu", "swiglu"]


def _sigmoid(z: Array) -> Array:
    e = np.exp(-np.abs(z))
    return np.asarray(np.where(z < 0, e, 1) / (1 + e))


def _gated(x: Array, gate: Array) -> Array:
    """``x * gate``, with its limit, zero, at -inf."""
    return np.where(gate == 0, -0.0, x * gate)


@quiet
def gelu(x: ArrayLike, *, approximate: str = "none") -> Array:
    """`x` times the normal distribution function of `x`, or times its ``"tanh"`` approximation."""
    x = wide(x)
    # The textbook forms, 1 + tanh and 1 + erf, cancel in the negative tail. These are equal to them and do not.
    if approximate == "tanh":
        return _gated(x, _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))
    return _gated(x, np.vectorize(math.erfc, otypes="d")(-x / math.sqrt(2)) / 2)


@quiet
def silu(x: ArrayLike) -> Array:
    """``x * sigmoid(x)``."""
    return _gated(wide(x), _sigmoid(wide(x)))


@quiet
def swiglu(gate: ArrayLike, up: ArrayLike) -> Array:
    """``silu(gate) * up``."""
    return silu(gate) * wide(up)
