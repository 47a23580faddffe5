"""Conv and ConvTranspose."""

from typing import Any

import numpy as np

import fastnorm
from fastnorm.onnx._operator import Outputs, are_floats, require
from fastnorm.onnx._weights import WeightedOperator
from fastnorm.onnx._windows import Axis, auto_padded, padded_to, spatial_axes


def _axes(x: np.ndarray, weight: np.ndarray, attributes: dict[str, Any]) -> list[Axis]:
    if x.ndim < 3 or weight.ndim != x.ndim:
        raise ValueError(f"X has shape {x.shape} and W {weight.shape}, expected as many axes in each, and at least 3")
    return spatial_axes(x.shape[2:], weight.shape[2:], attributes)


def _with_margins(y: np.ndarray, bias: np.ndarray | None, margins: list[tuple[int, int]]) -> np.ndarray:
    """Add positions that no tap reaches, and so hold the bias alone."""
    if not any(map(any, margins)):
        return y
    spans = [(before, before + size, after) for size, (before, after) in zip(y.shape[2:], margins, strict=True)]
    larger = np.empty((*y.shape[:2], *(stop + after for _, stop, after in spans)), y.dtype)
    larger[...] = 0 if bias is None else bias.reshape(-1, *[1] * len(spans))
    larger[:, :, *(slice(start, stop) for start, stop, _ in spans)] = y
    return larger


class _Convolution(WeightedOperator):
    def _convolve(self, x: Any, weight: Any, bias: Any, axes: list[Axis], groups: int, transposed: bool) -> np.ndarray:
        _, _, stride, dilation, padding, extra = zip(*axes, strict=True)
        options: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        weight = self.packed(weight, fastnorm.pack_filter, groups=groups, transposed=transposed)
        if transposed:
            by_rank = fastnorm.conv_transpose1d, fastnorm.conv_transpose2d, fastnorm.conv_transpose3d
            return by_rank[len(axes) - 1](x, weight, bias, output_padding=extra, **options)
        return (fastnorm.conv1d, fastnorm.conv2d, fastnorm.conv3d)[len(axes) - 1](x, weight, bias, **options)


class Conv(_Convolution):
    def _run(self, x: Any, weight: Any, bias: Any = None, **attributes: Any) -> Outputs:
        axes = [auto_padded(axis, attributes["auto_pad"]) for axis in _axes(x, weight, attributes)]
        require(len(axes) <= 3 and are_floats(x, weight, bias))
        return (self._convolve(x, weight, bias, axes, attributes["group"], transposed=False),)


class ConvTranspose(_Convolution):
    def _run(self, x: Any, weight: Any, bias: Any = None, **attributes: Any) -> Outputs:
        axes, auto_pad, sizes = _axes(x, weight, attributes), attributes["auto_pad"], attributes["output_shape"]
        if sizes and len(sizes) not in (len(axes), x.ndim):  # some exporters include the batch and the channels
            raise ValueError(f"output_shape is {sizes}, expected {len(axes)} integers")
        if sizes or auto_pad.startswith("SAME"):
            sizes = sizes[-len(axes) :] if sizes else [axis.size * axis.stride for axis in axes]
            axes = [padded_to(axis, size, auto_pad) for axis, size in zip(axes, sizes, strict=True)]
        margins = [(max(-axis.padding[0], 0), max(-axis.padding[1], 0)) for axis in axes]
        axes = [axis._replace(padding=(max(axis.padding[0], 0), max(axis.padding[1], 0))) for axis in axes]
        if len(axes) > 3 or not are_floats(x, weight, bias):
            y = self._by_group(x, weight, bias, axes, attributes["group"])
        else:
            y = self._convolve(x, weight, bias, axes, attributes["group"], transposed=True)
        return (_with_margins(y, bias, margins),)

    def _by_group(self, x: Any, weight: Any, bias: Any, axes: list[Axis], groups: int) -> np.ndarray:
        """Fall back one group at a time: with several, ONNX's own code picks the wrong weights and biases."""
        _, _, strides, dilations, padding, extra = zip(*axes, strict=True)
        pads = [pair[end] for end in (0, 1) for pair in padding]
        options = {"strides": strides, "dilations": dilations, "pads": pads, "output_padding": extra, "group": 1}
        biases = [None] * groups if bias is None else np.split(bias, groups)
        parts = zip(np.split(x, groups, axis=1), np.split(weight, groups), biases, strict=True)
        run = self.onnx_own._run
        return np.concatenate([run(*part, **options)[0] for part in parts], axis=1)
