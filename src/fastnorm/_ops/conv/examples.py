"""Calls of the convolutions, for warm-up, the demo and the tests."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastnorm._ops.common.example import Demo, Example, data, weights


def _paths() -> Iterator[Example]:
    cases = {  # batch, channels in and out, volume, kernel, stride, padding, dilation, groups
        "dense": (2, 5, 19, (4, 5, 7), 3, 1, 1, 1, 1),
        "pointwise": (2, 19, 7, (3, 4, 5), 1, 1, 0, 1, 1),
        "kernel as stride": (3, 12, 9, (4, 6, 10), 2, 2, 0, 1, 1),
        "strided": (2, 7, 17, (5, 7, 9), 3, 2, 1, 1, 1),
        "stride over kernel": (2, 3, 5, (5, 5, 8), 2, 3, 0, 1, 1),
        "dilated": (2, 4, 6, (5, 6, 7), 3, 1, 1, 2, 1),
        "grouped": (2, 6, 10, (4, 5, 7), 3, 1, 1, 1, 2),
        "depthwise": (2, 5, 5, (3, 4, 21), 3, 1, 1, 1, 5),
        "strided depthwise": (2, 5, 5, (4, 4, 38), 4, 2, 1, 1, 5),
        "one input": (2, 1, 18, (3, 4, 19), 3, 1, 1, 1, 1),
        "one output": (2, 18, 1, (3, 4, 19), 3, 1, 1, 1, 1),
        "winograd": (2, 16, 17, (6, 7, 9), 3, 1, 1, 1, 1),
        "large": (2, 17, 19, (9, 11, 13), 3, 1, 1, 1, 1),
        "large strided": (1, 33, 35, (12, 14, 18), 4, 2, 1, 1, 1),
    }
    for name, (n, c_in, c_out, volume, kernel, stride, padding, dilation, groups) in cases.items():
        # Every volume is tiled exactly, so the transposed convolution maps y's shape back to x's.
        reduced = [(size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1 for size in volume]
        x, y = data(n, c_in, *volume), data(n, c_out, *reduced)
        w = weights(c_out, c_in // groups, kernel, kernel, kernel)
        options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        options["warms"] = name in ("pointwise", "winograd")  # the rest differ from these only at run time
        yield Example("conv3d", name, x, w, weights(c_out), **options, batch=[0])
        yield Example("conv3d_backward", name, y, x, w, **options, batch=[0, 1])
        yield Example("conv_transpose3d", name, y, w, weights(c_in), **options, batch=[0])
        yield Example("conv_transpose3d_backward", name, x, y, w, **options, batch=[0, 1])
    yield Example("conv3d", "same", data(3, 4, 5, 6), weights(7, 3, 2, 3, 4), padding="same", warms=False)
    x, w = data(3, 2, 3, 5), weights(3, 7, 1, 2, 3)
    yield Example("conv_transpose3d", "output padding", x, w, stride=2, output_padding=1, warms=False)


def _upsample(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """With kernel and stride both 2, a transposed convolution is one product and a shuffle."""
    n, _, d, h, w = x.shape
    return np.tensordot(x, weight, (1, 0)).transpose(0, 4, 1, 5, 2, 6, 3, 7).reshape(n, -1, 2 * d, 2 * h, 2 * w)


def _upsample_backward(dy: np.ndarray, x: np.ndarray, weight: np.ndarray) -> tuple[Any, ...]:
    n, _, d, h, w = x.shape
    blocks = dy.reshape(n, -1, d, 2, h, 2, w, 2)
    dx = np.tensordot(weight, blocks, ((1, 2, 3, 4), (1, 3, 5, 7))).swapaxes(0, 1)
    return dx, np.tensordot(x, blocks, ((0, 2, 3, 4), (0, 2, 4, 6))), dy.sum((0, 2, 3, 4))


def _windows(x: np.ndarray) -> np.ndarray:
    return sliding_window_view(np.pad(x, [(0, 0)] * 2 + [(1, 1)] * 3), (3, 3, 3), (2, 3, 4))


def _conv(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.tensordot(weight, _windows(x), ((1, 2, 3, 4), (1, 5, 6, 7))).swapaxes(0, 1)


def _conv_backward(dy: np.ndarray, x: np.ndarray, weight: np.ndarray) -> tuple[Any, ...]:
    dx = _conv(dy, np.flip(weight, (2, 3, 4)).swapaxes(0, 1))
    return dx, np.tensordot(dy, _windows(x), ((0, 2, 3, 4), (0, 2, 3, 4))), dy.sum((0, 2, 3, 4))


def _demos() -> Iterator[Demo]:
    coarse, fine = data(1, 64, 12, 12, 12), data(1, 32, 24, 24, 24)  # a U-Net's decoder stage
    title, weight = "64 x 12^3 to 32 x 24^3", weights(64, 32, 2, 2, 2)
    yield Demo("conv_transpose3d", title, coarse, weight, stride=2, numpy=_upsample)
    yield Demo("conv_transpose3d_backward", title, fine, coarse, weight, stride=2, numpy=_upsample_backward)
    title, weight = "32 x 24^3, kernel 3", weights(32, 32, 3, 3, 3)
    yield Demo("conv3d", title, fine, weight, padding=1, numpy=_conv)
    yield Demo("conv3d_backward", title, fine, fine, weight, padding=1, numpy=_conv_backward)


EXAMPLES = [*_paths(), *_demos()]
