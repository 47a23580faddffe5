"""Calls of the convolutions, for warm-up, the demo and the tests."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from fastnorm._ops.common.example import Demo, Example, WarmUpOnly, data, weights
from fastnorm._ops.conv.packed_filter import pack_filter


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


def _last(array: Any) -> Any:
    """The same values, channels last. Anything but an array of C order stays as it is."""
    if not isinstance(array, np.ndarray) or not array.flags.c_contiguous:
        return array
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def _layer(
    kind: type[Example], name: str, shape: tuple[int, ...], c_out: int, kernel: int, **options: Any
) -> Iterator[Example]:
    """A convolution that keeps its size or divides it by the stride, then its adjoint and both gradients."""
    (n, c_in, *size), groups, rank = shape, options.get("groups", 1), len(shape) - 2
    x, y = data(*shape), data(n, c_out, *(side // options.get("stride", 1) for side in size))
    w = weights(c_out, c_in // groups, *[kernel] * rank)
    if options.pop("last", False):
        x, y = x.through(_last), y.through(_last)
    filters = [w.through(partial(pack_filter, groups=groups, transposed=flag)) for flag in (False, True)]
    forward, adjoint = filters if options.pop("packed", False) else (w, w)
    fused: dict[str, Any] = {"batch": [0]}
    if options.pop("fused", False):
        fused = {"activation": "leaky_relu", "residual": y, "batch": [0, "residual"]}
    options |= {"padding": "same", "warms": kind is WarmUpOnly}
    yield kind(f"conv{rank}d", name, x, forward, weights(c_out), **options, **fused)
    yield kind(f"conv_transpose{rank}d", name, y, adjoint, weights(c_in), **options, batch=[0])
    if forward is w:
        yield kind(f"conv{rank}d_backward", name, y, x, w, **options, batch=[0, 1])
        yield kind(f"conv_transpose{rank}d_backward", name, x, y, w, **options, batch=[0, 1])


def _layers() -> Iterator[Example]:
    yield from _layer(Example, "narrow", (2, 3, 70), 5, 4, stride=2, fused=True)
    yield from _layer(Example, "winograd", (2, 35, 41), 37, 3, packed=True)
    yield from _layer(Example, "large", (3, 41, 702), 35, 5, stride=3)
    yield from _layer(Example, "first layer", (2, 3, 14, 18), 35, 5, stride=2, last=True)
    yield from _layer(Example, "pointwise", (2, 67, 5, 7), 37, 1, packed=True, last=True, fused=True)
    yield from _layer(Example, "whole vectors", (2, 3, 10, 14), 48, 3, stride=2, packed=True, last=True)
    yield from _layer(Example, "small squares", (2, 35, 7, 9), 37, 3, fused=True)
    yield from _layer(Example, "large squares", (2, 35, 19, 23), 37, 3, packed=True, last=True, fused=True)
    yield from _layer(Example, "depthwise", (2, 19, 10, 12), 19, 3, groups=19, stride=2, last=True)
    yield from _layer(Example, "planes", (2, 3, 18, 38), 3, 3, groups=3, stride=2, fused=True)
    yield from _layer(Example, "large", (3, 66, 14, 18), 70, 3, groups=2, stride=2, last=True)
    yield Example("pack_filter", "tails", weights(6, 5, 3, 2), groups=2, warms=False)
    yield Example("pack_filter", "large", weights(67, 65, 3, 3), transposed=True)
    for size in (300,), (18, 18), (7, 7, 7):
        yield from _layer(WarmUpOnly, "positions", (1, 2, *size), 2, 2, dilation=3)
        yield from _layer(WarmUpOnly, "phases without taps", (1, 1, *[6] * len(size)), 1, 1, stride=3)
        yield from _layer(WarmUpOnly, "depthwise", (1, 64, *size), 64, 3, groups=64, last=True)
        yield from _layer(WarmUpOnly, "planes", (1, 2, *(2, 16, 64)[-len(size) :]), 2, 2, groups=2)
        yield from _layer(WarmUpOnly, "channels", (1, 64, *size), 64, 3, last=True)
        yield from _layer(WarmUpOnly, "packed", (1, 64, *size), 64, 3, last=True, packed=True)
        rank = len(size)
        for op in f"conv{rank}d", f"conv_transpose{rank}d":
            yield WarmUpOnly(
                op,
                "no sums",
                data(1, 0, *size),
                weights(*(0, 1)[:: 1 if "_" in op else -1], *[1] * rank),
                activation="relu",
            )


def _phases(fine: np.ndarray) -> Iterator[np.ndarray]:
    """The views of one sample that each tap of a kernel of 2 reaches, at a stride of 2."""
    for tap in np.ndindex(*[2] * (fine.ndim - 2)):
        yield fine[0][(slice(None), *(slice(first, None, 2) for first in tap))]


def _upsample(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """With kernel and stride both 2, a transposed convolution is one product and a shuffle."""
    inputs, outputs = weight.shape[:2]
    blocks = (weight.reshape(inputs, -1).T @ x.reshape(inputs, -1)).reshape(outputs, -1, *x.shape[2:])
    y = np.empty((1, outputs, *(2 * side for side in x.shape[2:])), x.dtype)
    for tap, phase in enumerate(_phases(y)):
        phase[...] = blocks[:, tap]
    return y


def _upsample_backward(dy: np.ndarray, x: np.ndarray, weight: np.ndarray) -> tuple[Any, ...]:
    inputs, outputs = weight.shape[:2]
    blocks = np.stack(list(_phases(dy)), 1).reshape(weight[0].size, -1)
    dx, dweight = weight.reshape(inputs, -1) @ blocks, x.reshape(inputs, -1) @ blocks.T
    return dx.reshape(x.shape), dweight.reshape(weight.shape), dy.reshape(outputs, -1).sum(1)


def _shifted(x: np.ndarray) -> list[np.ndarray]:
    """What each tap of a kernel of 3 sees of one padded sample: views, each with one long row for a channel."""
    padded = np.pad(x[0], [(0, 0)] + [(1, 1)] * (x.ndim - 2))
    starts = [np.ravel_multi_index(tap, padded.shape[1:]) for tap in np.ndindex(*[3] * (x.ndim - 2))]
    rows = padded.reshape(len(padded), -1)
    return [rows[:, start : start + rows.shape[1] - starts[-1]] for start in starts]


def _conv(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """One product for each tap, which is quicker than building the patch matrix."""
    views, taps = _shifted(x), np.moveaxis(weight.reshape(*weight.shape[:2], -1), -1, 0).copy()
    y = np.zeros((1, len(weight), *(side + 2 for side in x.shape[2:])), x.dtype)
    sums = y.reshape(len(weight), -1)[:, : views[0].shape[1]]
    for tap, view in zip(taps, views, strict=True):
        sums += tap @ view
    return y[tuple(map(slice, (*y.shape[:2], *x.shape[2:])))]


def _conv_backward(dy: np.ndarray, x: np.ndarray, weight: np.ndarray) -> tuple[Any, ...]:
    dx = _conv(dy, np.flip(weight, tuple(range(2, x.ndim))).swapaxes(0, 1))
    views = _shifted(x)
    centred = _shifted(dy)[len(views) // 2]
    dweight = np.stack([centred @ view.T for view in views], -1)
    return dx, dweight.reshape(weight.shape), dy.reshape(len(weight), -1).sum(1)


def _demos() -> Iterator[Demo]:
    for rank, side in (1, 4096), (2, 56), (3, 12):  # a U-Net's decoder stage
        coarse, fine = data(1, 64, *[side] * rank), data(1, 32, *[2 * side] * rank)
        power = f"^{rank}" * (rank > 1)
        title, weight = f"64 x {side}{power} to 32 x {2 * side}{power}", weights(64, 32, *[2] * rank)
        yield Demo(f"conv_transpose{rank}d", title, coarse, weight, stride=2, numpy=_upsample)
        yield Demo(f"conv_transpose{rank}d_backward", title, fine, coarse, weight, stride=2, numpy=_upsample_backward)
        title, weight = f"32 x {2 * side}{power}, kernel 3", weights(32, 32, *[3] * rank)
        yield Demo(f"conv{rank}d", title, fine, weight, padding=1, numpy=_conv)
        yield Demo(f"conv{rank}d_backward", title, fine, fine, weight, padding=1, numpy=_conv_backward)


EXAMPLES = [*_paths(), *_layers(), *_demos()]
