"""The operations as a user of NumPy or `jax.numpy` writes them. `xp` is that module."""

from typing import Any

Array = Any
EPS = 1e-5


def _widen(x: Array) -> Array:
    return x.astype("float32") if x.dtype.itemsize == 2 else x


def _narrow(y: Array, like: Array) -> Array:
    return y if y.dtype == like.dtype else y.astype(like.dtype)


def _standardise(xp: Any, x: Array, axis: int, eps: float) -> Array:
    centred = x - x.mean(axis, keepdims=True)
    return centred * (1 / xp.sqrt((centred * centred).mean(axis, keepdims=True) + eps))


def layer_norm(xp: Any, x: Array, weight: Array, bias: Array, axis: int = -1, eps: float = EPS) -> Array:
    shape = (-1,) + (1,) * (x.ndim - 1 - axis % x.ndim)
    y = _standardise(xp, _widen(x), axis, eps)
    return _narrow(y * _widen(weight).reshape(shape) + _widen(bias).reshape(shape), x)


def rms_norm(xp: Any, x: Array, weight: Array) -> Array:
    wide = _widen(x)
    return _narrow(wide * (1 / xp.sqrt((wide * wide).mean(-1, keepdims=True) + EPS)) * _widen(weight), x)


def deep_norm(xp: Any, x: Array, gx: Array, weight: Array, bias: Array, alpha: float, eps: float) -> Array:
    return layer_norm(xp, alpha * x + gx, weight, bias, eps=eps)


def add_layer_norm(xp: Any, x: Array, residual: Array, weight: Array, bias: Array) -> Array:
    total = x + residual
    return layer_norm(xp, total, weight, bias), total


def add_rms_norm(xp: Any, x: Array, residual: Array, weight: Array) -> Array:
    total = x + residual
    return rms_norm(xp, total, weight), total


def group_norm(xp: Any, x: Array, groups: int, weight: Array, bias: Array) -> Array:
    y = _standardise(xp, x.reshape(len(x), groups, -1), -1, EPS).reshape(len(x), len(weight), -1)
    return (y * weight[:, None] + bias[:, None]).reshape(x.shape)


def dropout_backward(xp: Any, dy: Array, keep: Array, scale: float) -> Array:
    return _narrow(_widen(dy) * keep * scale, dy)


def sum(xp: Any, x: Array, axis: tuple[int, ...]) -> Array:
    return x.sum(axis)


def mean(xp: Any, x: Array, axis: tuple[int, ...]) -> Array:
    return x.mean(axis)


def sum_backward(xp: Any, dy: Array, shape: tuple[int, ...], axis: int) -> Array:
    return xp.broadcast_to(dy, shape).copy()


def mean_backward(xp: Any, dy: Array, shape: tuple[int, ...], axis: int) -> Array:
    return sum_backward(xp, dy / shape[axis], shape, axis)


def broadcast_to_backward(xp: Any, dy: Array, shape: tuple[int, ...]) -> Array:
    return dy.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def matmul(xp: Any, a: Array, b: Array) -> Array:
    return a @ b


def matmul_backward(xp: Any, dy: Array, a: Array, b: Array) -> Array:
    return dy @ b.mT, a.mT @ dy


def linear(
    xp: Any, x: Array, weight: Array, bias: Array, activation: str | None = None, residual: Array = None
) -> Array:
    y = x @ weight.T + bias
    return y if activation is None else silu(xp, y) + residual


def linear_backward(xp: Any, dy: Array, x: Array, weight: Array) -> Array:
    return dy @ weight, dy.T @ x, dy.sum(0)


def softmax(xp: Any, x: Array) -> Array:
    powers = xp.exp(x - x.max(-1, keepdims=True))
    return powers * (1 / powers.sum(-1, keepdims=True))


def softmax_backward(xp: Any, dy: Array, y: Array) -> Array:
    return y * (dy - (dy * y).sum(-1, keepdims=True))


def silu(xp: Any, x: Array) -> Array:
    return x / (1 + xp.exp(-x))


def swiglu(xp: Any, gate: Array, up: Array) -> Array:
    return silu(xp, gate) * up


def swiglu_backward(xp: Any, dy: Array, gate: Array, up: Array) -> Array:
    wide = _widen(gate)
    sigmoid = 1 / (1 + xp.exp(-wide))
    gated = _widen(dy) * sigmoid
    return _narrow(gated * _widen(up) * (1 + wide * (1 - sigmoid)), gate), _narrow(gated * wide, up)


def rope(xp: Any, x: Array, cos: Array, sin: Array) -> Array:
    first, second = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return xp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)


def attention(xp: Any, q: Array, k: Array, v: Array, causal: bool = False) -> Array:
    *_, queries, width = q.shape
    keys = k.shape[-2]
    # The query heads that share a key head become more rows of one product, so that no key is repeated.
    scores = (q * width**-0.5).reshape(*k.shape[:-2], -1, width) @ k.mT
    if causal and queries > 1:
        visible = xp.tri(queries, keys, keys - queries, dtype=bool)
        scores = xp.where(visible, scores.reshape(-1, queries, keys), -xp.inf).reshape(scores.shape)
    return (softmax(xp, scores) @ v).reshape(q.shape)
