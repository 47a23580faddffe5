"""MaxPool, AveragePool and their global forms."""

from collections.abc import Callable
from typing import Any

import numpy as np

import fastnorm
from fastnorm.onnx._operator import Operator, Outputs, are_floats, require
from fastnorm.onnx._windows import Axis, auto_padded, spatial_axes


def _covered_axes(x: np.ndarray, attributes: dict[str, Any]) -> list[Axis]:
    kernel, auto_pad = attributes["kernel_shape"], attributes["auto_pad"]
    require(are_floats(x) and x.size and 1 <= len(kernel) == x.ndim - 2 <= 3)
    require(auto_pad == "NOTSET" or not attributes["ceil_mode"])  # on which implementations disagree
    axes = [auto_padded(axis, auto_pad) for axis in spatial_axes(x.shape[2:], kernel, attributes)]
    for axis in axes:
        require(axis.dilation == 1 and min(axis.padding) >= 0)
        require(max(axis.padding) < axis.reach <= axis.size + sum(axis.padding))  # each window holds some of x
    return axes


def _kernels_can_pad(axes: list[Axis]) -> bool:
    return all(axis.padding[0] == axis.padding[1] <= axis.reach // 2 for axis in axes)


def _pool(
    pool: Callable[..., np.ndarray], x: np.ndarray, axes: list[Axis], fill: float, ceil_mode: int, **options: bool
) -> np.ndarray:
    """Pool `x`, or a copy padded with `fill` if the kernels cannot pad it."""
    _, size, stride, _, padding, _ = zip(*axes, strict=True)
    if _kernels_can_pad(axes):
        return pool(x, size, stride, [before for before, _ in padding], ceil_mode=bool(ceil_mode), **options)
    padded = np.pad(x, [(0, 0), (0, 0), *padding], constant_values=fill)
    y = pool(padded, size, stride, ceil_mode=bool(ceil_mode), **options)
    # `ceil_mode` may have added a window that starts beyond x.
    return y[:, :, *(slice((axis.padding[0] + axis.size - 1) // axis.stride + 1) for axis in axes)]


class MaxPool(Operator):
    def _run(self, x: Any, **attributes: Any) -> Outputs:
        require(not any(self.output[1:]))  # Indices
        return (_pool(fastnorm.max_pool, x, _covered_axes(x, attributes), -np.inf, attributes["ceil_mode"]),)


class AveragePool(Operator):
    def _run(self, x: Any, **attributes: Any) -> Outputs:
        axes, ceil_mode = _covered_axes(x, attributes), attributes["ceil_mode"]
        counts_padding = bool(attributes["count_include_pad"])
        y = _pool(fastnorm.avg_pool, x, axes, 0, ceil_mode, count_include_pad=counts_padding)
        if not counts_padding and not _kernels_can_pad(axes):
            # The copy's zeros were counted, so divide by the share of each window that lies in x.
            ones = np.ones((1, 1, *x.shape[2:]), np.promote_types(x.dtype, np.float32))
            y /= _pool(fastnorm.avg_pool, ones, axes, 0, ceil_mode)
        return (y,)


class GlobalMaxPool(Operator):
    def _run(self, x: Any) -> Outputs:
        require(are_floats(x) and x.size and 3 <= x.ndim <= 5)
        return (fastnorm.max_pool(x, x.shape[2:]),)


class GlobalAveragePool(Operator):
    def _run(self, x: Any) -> Outputs:
        require(are_floats(x) and x.ndim >= 3)
        return (np.asarray(fastnorm.mean(x, tuple(range(2, x.ndim)), keepdims=True)),)
