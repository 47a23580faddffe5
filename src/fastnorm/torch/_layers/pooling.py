"""Pooling over 1 to 3 axes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastnorm
from fastnorm.torch._bridge.host import is_channels_last, new_image
from fastnorm.torch._bridge.operator import Needs, Operator, Tensors
from fastnorm.torch._bridge.routes import is_small, is_small_and_tame, mirrors, require
from fastnorm.torch._layers.layer import Layer, Smallest
from fastnorm.torch._layers.windows import Sizes, for_each_axis

_Ints = Sequence[int]


def _batched(rank: int, *arrays: Any) -> list[Any]:
    return [each if each.ndim == rank + 2 else each[None] for each in arrays]


class _Pool(Operator):
    tensors = "Tensor input"

    def result(self, x: Tensor, size: _Ints, stride: _Ints, padding: _Ints, ceil_mode: bool, *rest: Any) -> Tensor:
        rank, counts = len(size), []
        for length, window, step, margin in zip(x.shape[-rank:], size, stride, padding, strict=True):
            last = (length + 2 * margin - window + (step - 1) * ceil_mode) // step
            require(last >= 0)
            counts.append(torch.sym_min(last, (length + margin - 1) // step) + 1)  # none starts in the padding
        keeps_layout = x.dim() == rank + 2 and (rank == 2 or isinstance(self, _MaxPool))  # as PyTorch's do
        return new_image(x, (*x.shape[:-rank], *counts), keeps_layout and is_channels_last(x))


class _MaxPool(_Pool):
    options = "int[] size, int[] stride, int[] padding, bool ceil_mode"

    def forward(self, y: Any, x: Any, size: _Ints, stride: _Ints, padding: _Ints, ceil_mode: bool) -> Tensors:
        x, y = _batched(len(size), x, y)
        fastnorm.max_pool(x, size, stride, padding, ceil_mode=ceil_mode, out=y)
        return ()

    def backward(self, out: Any, needs: Needs, dy: Any, x: Any, size: _Ints, *rest: Any) -> None:
        (dy, x, dx), (stride, padding, ceil_mode) = _batched(len(size), dy, x, *out), rest
        fastnorm.max_pool_backward(dy, x, size, stride, padding, ceil_mode=ceil_mode, out=dx)

    def in_pytorch(self, x: Tensor, size: _Ints, stride: _Ints, padding: _Ints, ceil_mode: bool) -> Any:
        return getattr(F, f"max_pool{len(size)}d")(x, size, stride, padding, ceil_mode=ceil_mode)


class _AvgPool(_Pool):
    options = "int[] size, int[] stride, int[] padding, bool ceil_mode, bool count_include_pad"

    def forward(self, y: Any, x: Any, size: _Ints, *rest: Any) -> Tensors:
        (x, y), (stride, padding, ceil_mode, counts_padding) = _batched(len(size), x, y), rest
        fastnorm.avg_pool(x, size, stride, padding, ceil_mode=ceil_mode, count_include_pad=counts_padding, out=y)
        return ()

    def backward(self, out: Any, needs: Needs, dy: Any, x: Any, size: _Ints, *rest: Any) -> None:
        (dy, dx), (stride, padding, ceil_mode, counts_padding) = _batched(len(size), dy, *out), rest
        fastnorm.avg_pool_backward(
            dy, dx.shape, size, stride, padding, ceil_mode=ceil_mode, count_include_pad=counts_padding, out=dx
        )

    def in_pytorch(self, x: Tensor, size: _Ints, *rest: Any) -> Any:
        return getattr(F, f"avg_pool{len(size)}d")(x, size, *rest)


_max_pool, _avg_pool = _MaxPool("max_pool"), _AvgPool("avg_pool")


def _windows(rank: int, x: Tensor, size: Sizes, stride: Sizes | None, padding: Sizes) -> tuple[_Ints, _Ints, _Ints]:
    require(x.dim() in (rank + 1, rank + 2) and x.numel() > 0)
    require(rank < 3 or x.dtype.itemsize > 2 or not torch.is_autocast_enabled("cpu"))  # which widens these
    size, padding = for_each_axis("kernel_size", size, rank, 1), for_each_axis("padding", padding, rank, 0)
    require(all(2 * margin <= window for margin, window in zip(padding, size, strict=True)))
    return size, size if stride in (None, (), []) else for_each_axis("stride", stride or 0, rank, 1), padding


def _take_maxima(
    rank: int,
    x: Tensor,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    return_indices: bool,
) -> Tensor:
    require(not return_indices and max(for_each_axis("dilation", dilation, rank, 1)) == 1)
    return _max_pool(x, *_windows(rank, x, size, stride, padding), ceil_mode)[0]


def _max_pool_layer(layer: Any, x: Tensor, theirs: Any, ours: Any) -> Any:
    options = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode
    if not layer.return_indices and is_small_and_tame(x, Smallest.POOL):
        return theirs(x, *options)
    return ours(x, *options, layer.return_indices)


@mirrors(F.max_pool1d)
def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """Take each window's maximum, as ``torch.nn.functional.max_pool1d`` does."""
    return _take_maxima(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@mirrors(F.max_pool2d)
def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """Take each window's maximum, as ``torch.nn.functional.max_pool2d`` does."""
    return _take_maxima(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@mirrors(F.max_pool3d)
def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """Take each window's maximum, as ``torch.nn.functional.max_pool3d`` does."""
    return _take_maxima(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@mirrors(F.avg_pool1d)
def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Take each window's mean, as ``torch.nn.functional.avg_pool1d`` does."""
    return _avg_pool(input, *_windows(1, input, kernel_size, stride, padding), ceil_mode, count_include_pad)[0]


@mirrors(F.avg_pool2d)
def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Take each window's mean, as ``torch.nn.functional.avg_pool2d`` does."""
    require(divisor_override is None)
    return _avg_pool(input, *_windows(2, input, kernel_size, stride, padding), ceil_mode, count_include_pad)[0]


@mirrors(F.avg_pool3d)
def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Take each window's mean, as ``torch.nn.functional.avg_pool3d`` does."""
    require(divisor_override is None)
    return _avg_pool(input, *_windows(3, input, kernel_size, stride, padding), ceil_mode, count_include_pad)[0]


class MaxPool1d(Layer, nn.MaxPool1d):
    """``torch.nn.MaxPool1d`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return _max_pool_layer(self, input, torch.max_pool1d, max_pool1d)


class MaxPool2d(Layer, nn.MaxPool2d):
    """``torch.nn.MaxPool2d`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return _max_pool_layer(self, input, torch.max_pool2d, max_pool2d)


class MaxPool3d(Layer, nn.MaxPool3d):
    """``torch.nn.MaxPool3d`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return _max_pool_layer(self, input, torch.max_pool3d, max_pool3d)


class AvgPool1d(Layer, nn.AvgPool1d):
    """``torch.nn.AvgPool1d`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        function = F.avg_pool1d if is_small(input, Smallest.POOL) else avg_pool1d
        return function(input, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad)


class AvgPool2d(Layer, nn.AvgPool2d):
    """``torch.nn.AvgPool2d`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        function = F.avg_pool2d if is_small(input, Smallest.POOL) else avg_pool2d
        return function(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            self.divisor_override,
        )


class AvgPool3d(Layer, nn.AvgPool3d):
    """``torch.nn.AvgPool3d`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        function = F.avg_pool3d if is_small(input, Smallest.POOL) else avg_pool3d
        return function(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            self.divisor_override,
        )
