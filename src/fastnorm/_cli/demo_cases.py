"""What ``python -m fastnorm`` runs: a realistic case of each operation, and the plain NumPy code to time beside it.

``fastnorm.reference`` would be an unfair rival, since it computes in float64. The code here stays in float32.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import fastnorm

Array = np.ndarray
Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Case:
    """One row of the command's table."""

    title: str
    arguments: Callable[[], Arguments]
    numpy: Callable[..., Any]
    """Takes the arguments, and has the options built in."""
    options: dict[str, Any] = field(default_factory=dict)
    prepare: Callable[..., Arguments] = lambda *arguments: arguments
    """Turns the arguments into fastnorm's, outside the timing."""
    compare: Callable[..., tuple[Any, Any]] = lambda result, twin, arguments: (result, twin(*arguments))
    """Gives the result and the value it should have, from the reference twin."""


def _normal(*shapes: tuple[int, ...], then: Arguments = ()) -> Callable[[], Arguments]:
    def draw() -> Arguments:
        rng = np.random.default_rng(0)
        return *(rng.standard_normal(shape, dtype=np.float32) for shape in shapes), *then

    return draw


def _standardise(x: Array, centre: bool = True, eps: float = 1e-5) -> tuple[Array, Array]:
    if centre:
        x = x - x.mean(-1, keepdims=True)
    rstd = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    return x * rstd, rstd


def _norm(x: Array, weight: Array, bias: Array, centre: bool = True, eps: float = 1e-5) -> Array:
    return _standardise(x, centre, eps)[0] * weight + bias


def _norm_backward(dy: Array, x: Array, weight: Array, centre: bool = True, eps: float = 1e-5) -> Arguments:
    h, rstd = _standardise(x, centre, eps)
    g = dy * weight
    t = rstd * (g - h * (g * h).mean(-1, keepdims=True))
    return t - t.mean(-1, keepdims=True) if centre else t, (dy * h).sum(0), dy.sum(0)


def _deep_norm_backward(dy: Array, x: Array, gx: Array, weight: Array) -> Arguments:
    dgx, dweight, dbias = _norm_backward(dy, 2 * x + gx, weight, eps=1e-6)
    return 2 * dgx, dgx, dweight, dbias


def _add_norm(x: Array, residual: Array, weight: Array, bias: Array, centre: bool = True) -> Arguments:
    total = x + residual
    return _norm(total, weight, bias, centre), total


def _upsample(x: Array, weight: Array) -> Array:
    """With kernel and stride both 2, a transposed convolution is one product and a shuffle."""
    n, _, d, h, w = x.shape
    return np.tensordot(x, weight, (1, 0)).transpose(0, 4, 1, 5, 2, 6, 3, 7).reshape(n, -1, 2 * d, 2 * h, 2 * w)


def _upsample_backward(dy: Array, x: Array, weight: Array) -> Arguments:
    n, _, d, h, w = x.shape
    blocks = dy.reshape(n, -1, d, 2, h, 2, w, 2)
    dx = np.tensordot(weight, blocks, ((1, 2, 3, 4), (1, 3, 5, 7))).swapaxes(0, 1)
    return dx, np.tensordot(x, blocks, ((0, 2, 3, 4), (0, 2, 4, 6))), dy.sum((0, 2, 3, 4))


def _windows(x: Array) -> Array:
    return sliding_window_view(np.pad(x, [(0, 0)] * 2 + [(1, 1)] * 3), (3, 3, 3), (2, 3, 4))


def _conv(x: Array, weight: Array) -> Array:
    return np.tensordot(weight, _windows(x), ((1, 2, 3, 4), (1, 5, 6, 7))).swapaxes(0, 1)


def _conv_backward(dy: Array, x: Array, weight: Array) -> Arguments:
    dx = _conv(dy, np.flip(weight, (2, 3, 4)).swapaxes(0, 1))
    return dx, np.tensordot(dy, _windows(x), ((0, 2, 3, 4), (0, 2, 3, 4))), dy.sum((0, 2, 3, 4))


def _dropout(x: Array, p: float) -> Arguments:
    keep = np.random.default_rng(0).random(x.shape, dtype=np.float32) >= p
    return x * keep * (1 / (1 - p)), keep


def _compare_dropout(result: Arguments, twin: Callable[..., Any], arguments: Arguments) -> tuple[Any, Any]:
    """Any fair mask is right, so check the values against the mask that came with them, and its share against p."""
    (y, mask), (x, p) = result, arguments
    keep = _unpack(mask, x.shape)
    is_fair = abs(keep.mean() - (1 - p)) < 0.01
    return (y, is_fair), (x.astype(np.float64) * keep / (1 - p), 1.0)


def _dropout_gradient() -> Arguments:
    dy, noise = _normal(_TOKENS, _TOKENS)()
    return dy, np.packbits(noise > 0, bitorder="little"), 2.0


def _unpack(mask: Array, shape: tuple[int, ...]) -> Array:
    return np.unpackbits(mask, bitorder="little").reshape(shape)


def _softmax(x: Array) -> Array:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _rope(x: Array, cos: Array, sin: Array) -> Array:
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


_TOKENS, _WIDTH = (1024, 768), (768,)  # activations of BERT-base
_HEADS = (12, 256, 64)
_COARSE, _UP, _FINE = (1, 64, 12, 12, 12), (64, 32, 2, 2, 2), (1, 32, 24, 24, 24)  # a U-Net's decoder stage
_KERNEL = (32, 32, 3, 3, 3)
_ROWS = "1024 x 768"

CASES = {
    "layer_norm": Case(_ROWS, _normal(_TOKENS, _WIDTH, _WIDTH), _norm),
    "layer_norm_backward": Case(_ROWS, _normal(_TOKENS, _TOKENS, _WIDTH), _norm_backward),
    "rms_norm": Case(_ROWS, _normal(_TOKENS, _WIDTH), lambda x, w: _standardise(x, centre=False)[0] * w),
    "rms_norm_backward": Case(_ROWS, _normal(_TOKENS, _TOKENS, _WIDTH), partial(_norm_backward, centre=False)),
    "deep_norm": Case(
        _ROWS,
        _normal(_TOKENS, _TOKENS, _WIDTH, _WIDTH),
        lambda x, gx, w, b: _norm(2 * x + gx, w, b, eps=1e-6),
        {"alpha": 2.0},
    ),
    "deep_norm_backward": Case(_ROWS, _normal(_TOKENS, _TOKENS, _TOKENS, _WIDTH), _deep_norm_backward, {"alpha": 2.0}),
    "add_layer_norm": Case(_ROWS, _normal(_TOKENS, _TOKENS, _WIDTH, _WIDTH), _add_norm),
    "add_rms_norm": Case(_ROWS, _normal(_TOKENS, _TOKENS, _WIDTH, _WIDTH), partial(_add_norm, centre=False)),
    "group_norm": Case(
        "32 x 24^3, 8 groups",
        _normal(_FINE, then=(8,)),
        lambda x, groups: _standardise(x.reshape(groups, -1))[0].reshape(x.shape),
    ),
    "matmul": Case("12 x (256 x 64 @ 64 x 256)", _normal(_HEADS, (12, 64, 256)), np.matmul),
    "matmul_backward": Case(
        "12 x (256 x 64 @ 64 x 256)",
        _normal((12, 256, 256), _HEADS, (12, 64, 256)),
        lambda dy, a, b: (dy @ b.mT, a.mT @ dy),
    ),
    "linear": Case(
        "16 x 768 to 3072, packed",
        _normal((16, 768), (3072, 768), (3072,)),
        lambda x, w, b: x @ w.T + b,
        prepare=lambda x, w, b: (x, fastnorm.pack_weight(w), b),
    ),
    "conv_transpose3d": Case("64 x 12^3 to 32 x 24^3", _normal(_COARSE, _UP), _upsample, {"stride": 2}),
    "conv_transpose3d_backward": Case(
        "64 x 12^3 to 32 x 24^3", _normal(_FINE, _COARSE, _UP), _upsample_backward, {"stride": 2}
    ),
    "conv3d": Case("32 x 24^3, kernel 3", _normal(_FINE, _KERNEL), _conv, {"padding": 1}),
    "conv3d_backward": Case("32 x 24^3, kernel 3", _normal(_FINE, _FINE, _KERNEL), _conv_backward, {"padding": 1}),
    "dropout": Case(_ROWS, _normal(_TOKENS, then=(0.1,)), _dropout, {"rng": 0}, compare=_compare_dropout),
    "dropout_backward": Case(_ROWS, _dropout_gradient, lambda dy, mask, scale: dy * _unpack(mask, dy.shape) * scale),
    "sum": Case(f"{_ROWS}, down columns", _normal(_TOKENS, then=(0,)), np.sum),
    "mean": Case(f"{_ROWS}, along rows", _normal(_TOKENS, then=(1,)), np.mean),
    "sum_backward": Case(
        f"{_ROWS}, down columns",
        _normal(_WIDTH, then=(_TOKENS, 0)),
        lambda dy, shape, axis: np.broadcast_to(dy, shape).copy(),
    ),
    "mean_backward": Case(
        f"{_ROWS}, along rows",
        _normal((1024, 1), then=(_TOKENS, 1)),
        lambda dy, shape, axis: np.broadcast_to(dy / shape[axis], shape).copy(),
    ),
    "broadcast_to_backward": Case(f"{_ROWS} to 768", _normal(_TOKENS, then=(_WIDTH,)), lambda dy, shape: dy.sum(0)),
    "softmax": Case("12 x 256 x 256", _normal((12, 256, 256)), _softmax),
    "gelu": Case(
        f"{_ROWS}, tanh form",  # NumPy has no erf
        _normal(_TOKENS),
        lambda x: 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x))),
        {"approximate": "tanh"},
    ),
    "silu": Case(_ROWS, _normal(_TOKENS), lambda x: x / (1 + np.exp(-x))),
    "swiglu": Case(_ROWS, _normal(_TOKENS, _TOKENS), lambda gate, up: gate / (1 + np.exp(-gate)) * up),
    "rope": Case("12 heads, 256 x 64", _normal(_HEADS, (256, 32), (256, 32)), _rope),
    "attention": Case(
        "12 heads, 256 x 64", _normal(_HEADS, _HEADS, _HEADS), lambda q, k, v: _softmax(q @ k.mT / 8) @ v
    ),
}
