"""Twins of the elementwise operations."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.reference._common import Array, quiet, wide

__all__ = ["erf", "gelu", "gelu_backward", "silu", "silu_backward", "swiglu", "swiglu_backward"]


def _sigmoid(z: Array) -> Array:
    e = np.exp(-np.abs(z))
    return np.asarray(np.where(z < 0, e, 1) / (1 + e))


def _gated(x: Array, gate: Array) -> Array:
    """``x * gate``, with its limit, zero, at -inf."""
    return np.where(gate == 0, -0.0, x * gate)


def _gelu_gate(x: Array, approximate: str) -> Array:
    """The textbook forms, 1 + tanh and 1 + erf, cancel in the negative tail. These are equal to them and do not."""
    if approximate == "tanh":
        return _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return np.asarray(np.vectorize(math.erfc, otypes="d")(-x / math.sqrt(2)) / 2)


@quiet
def erf(x: ArrayLike) -> Array:
    """The error function."""
    return np.asarray(np.vectorize(math.erf, otypes="d")(wide(x)))


@quiet
def gelu(x: ArrayLike, *, approximate: str = "none") -> Array:
    """`x` times the normal distribution function of `x`, or times its ``"tanh"`` approximation."""
    return _gated(wide(x), _gelu_gate(wide(x), approximate))


@quiet
def gelu_backward(dy: ArrayLike, x: ArrayLike, *, approximate: str = "none") -> Array:
    """``dy * (gate + x * gate')``, where the gate is what `gelu` multiplies `x` by."""
    x = wide(x)
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        rise = _gated(math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x**2), gate * _gelu_gate(-x, approximate))
    else:
        rise = np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    return wide(dy) * (gate + _gated(x, rise))


@quiet
def silu(x: ArrayLike) -> Array:
    """``x * sigmoid(x)``."""
    return _gated(wide(x), _sigmoid(wide(x)))


@quiet
def silu_backward(dy: ArrayLike, x: ArrayLike) -> Array:
    """``dy * sigmoid(x) * (1 + x * sigmoid(-x))``."""
    x = wide(x)
    return wide(dy) * (_sigmoid(x) + _gated(x, _sigmoid(x) * _sigmoid(-x)))


@quiet
def swiglu(gate: ArrayLike, up: ArrayLike) -> Array:
    """``silu(gate) * up``."""
    return silu(gate) * wide(up)


@quiet
def swiglu_backward(dy: ArrayLike, gate: ArrayLike, up: ArrayLike) -> tuple[Array, Array]:
    """``(dgate, dup)``."""
    return wide(dy) * silu_backward(up, gate), swiglu(gate, dy)
