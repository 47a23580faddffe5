"""fastnorm's calls. An operation that is not named here needs no preparation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fastnorm

from ..harness.timing import Call


def __getattr__(op: str) -> Callable[..., Call]:
    return partial(partial, getattr(fastnorm, op))


def _with_saved_stats(norm: str, stats: tuple[str, ...], dy: np.ndarray, *inputs: Any, **options: Any) -> Call:
    """Give the backward pass the forward pass's statistics, as autograd does for PyTorch."""
    forward_options = {key: value for key, value in options.items() if key != "needs"}
    _, *saved = getattr(fastnorm, norm)(*inputs, return_stats=True, **forward_options)
    return partial(
        getattr(fastnorm, f"{norm}_backward"), dy, *inputs, **dict(zip(stats, saved, strict=True)), **options
    )


layer_norm_backward = partial(_with_saved_stats, "layer_norm", ("mean", "rstd"))
rms_norm_backward = partial(_with_saved_stats, "rms_norm", ("rstd",))
deep_norm_backward = partial(_with_saved_stats, "deep_norm", ("mean", "rstd"))
group_norm_backward = partial(_with_saved_stats, "group_norm", ("mean", "rstd"))
batch_norm_backward = partial(_with_saved_stats, "batch_norm", ("mean", "var"))


def attention_backward(dy: np.ndarray, *qkv: np.ndarray, causal: bool) -> Call:
    y, logsumexp = fastnorm.attention(*qkv, causal=causal, return_stats=True)
    return partial(fastnorm.attention_backward, dy, *qkv, y=y, logsumexp=logsumexp, causal=causal)


def dropout_backward(dy: np.ndarray, keep: np.ndarray, scale: float) -> Call:
    return partial(fastnorm.dropout_backward, dy, fastnorm.pack_mask(keep), scale)


def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, **options: Any) -> Call:
    return partial(fastnorm.linear, x, fastnorm.pack_weight(weight), bias, **options)


def linear_in_place(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, residual: np.ndarray) -> Call:
    total = residual.copy()
    return linear(x, weight, bias, residual=total, out=total)


def quantized_linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, quantize: str) -> Call:
    return partial(fastnorm.linear, x, fastnorm.pack_weight(weight, quantize=quantize), bias)


def conv2d(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, groups: int = 1, **options: Any) -> Call:
    packed = fastnorm.pack_filter(weight, groups=groups)
    return partial(fastnorm.conv2d, x, packed, bias, groups=groups, order="K", **options)
