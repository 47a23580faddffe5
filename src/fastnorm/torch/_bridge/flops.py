"""The registered operators' work for ``FlopCounterMode``, which counts products alone. A tensor comes as its shape."""

from collections.abc import Callable
from math import prod
from typing import Any

from torch import Size


def _linear(x: Size, weight: Size, *rest: Any, **results: Any) -> int:
    return 2 * prod(x) * weight[0]


def _linear_backward(dy: Size, kept: list[Size], needs: list[bool], **results: Any) -> int:
    return sum(needs[:2]) * _linear(*kept)


def _window_products(x: Size, weight: Size, y: Size, options: tuple[Any, ...]) -> int:
    *_, output_padding, _ = options
    small_side = x if output_padding else y
    return 2 * prod(small_side) * prod(weight[1:])


def _convolution(x: Size, weight: Size, bias: Any, *options: Any, out_shape: list[Size]) -> int:
    return _window_products(x, weight, out_shape[0], options)


def _convolution_backward(dy: Size, kept: list[Size], needs: list[bool], *options: Any, **results: Any) -> int:
    return sum(needs[:2]) * _window_products(kept[0], kept[1], dy, options)


def _attention(q: Size, k: Size, v: Size, *rest: Any, **results: Any) -> int:
    return 2 * prod(q[:-1]) * k[-2] * (k[-1] + v[-1])


def _attention_backward(dy: Size, kept: list[Size], *rest: Any, **results: Any) -> int:
    """The scores again, and four products for the gradients."""
    q, k, v = kept[:3]
    return 2 * prod(q[:-1]) * k[-2] * (3 * k[-1] + 2 * v[-1])


FLOPS: dict[str, Callable[..., int]] = {
    "linear": _linear,
    "linear_backward": _linear_backward,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "attention": _attention,
    "attention_backward": _attention_backward,
}
