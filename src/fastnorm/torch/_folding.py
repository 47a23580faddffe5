"""Folding a batch norm into the packed convolution before it."""

from typing import Any

import torch
from torch import Tensor

import fastnorm
from fastnorm.torch._convolutions import geometry_of, packed_convolution
from fastnorm.torch._host import arrays, is_channels_last
from fastnorm.torch._layer import weight_and_bias
from fastnorm.torch._packed import filter_of
from fastnorm.torch._routes import is_inference, require


class FoldedConvolution:
    """A layer and the batch norm after it, if any. It reads their tensors at each call, and their options once."""

    def __init__(self, layer: Any) -> None:
        extra = layer.output_padding if layer.transposed else None
        self._geometry = geometry_of(
            layer.kernel_size, layer.stride, layer.padding, extra, layer.dilation, layer.groups
        )
        self.layer = layer
        self.norm: Any = None
        self._folded: Any = None, None, None  # its sources, the filter and the bias

    def __call__(self, x: Tensor, activation: str | None, residual: Any, channels_last: bool | None = None) -> Tensor:
        (weight, bias), norm = weight_and_bias(self.layer), self.norm
        vectors = () if norm is None else (bias, norm.running_mean, norm.running_var, *weight_and_bias(norm))
        require(is_inference(x, weight, bias, residual, *vectors) and self.layer.padding_mode == "zeros")
        require(residual is None or getattr(residual, "dtype", None) is x.dtype)
        packed = filter_of(x, weight, bias).packed()
        require(packed.shape[2:] == self.layer.kernel_size)
        if vectors:
            # `.data` and `.numpy()` bump no version, so only their contents show a change.
            sources = packed, [None if each is None else each.tobytes() for each in arrays.of(*vectors)]
            if (folded := self._folded)[0] != sources:
                folded = self._folded = sources, *self._fold(weight, *vectors)
            _, packed, bias = folded
        if channels_last is None:
            channels_last = is_channels_last(x) or is_channels_last(weight)
        return packed_convolution(x, packed, bias, self._geometry, channels_last, activation, residual)

    def _fold(self, weight: Tensor, bias: Any, mean: Any, var: Any, gain: Any, shift: Any) -> tuple[Any, Tensor]:
        require(all(each is None or each.shape == (self.layer.out_channels,) for each in (mean, var, gain, shift)))
        groups, transposed = self._geometry.groups, self.layer.transposed
        scale = (var.double() + self.norm.eps).rsqrt() * (1 if gain is None else gain)
        bias = ((0 if bias is None else bias) - mean.double()) * scale + (0 if shift is None else shift)
        channels = (groups, 1, -1) if transposed else (groups, -1, 1)
        scaled = weight.double().unflatten(0, (groups, -1)) * scale.view(*channels, *[1] * (weight.dim() - 2))
        wide = torch.promote_types(weight.dtype, torch.float32)
        values = arrays.of(scaled.flatten(0, 1).to(wide))[0]
        return fastnorm.pack_filter(values, groups=groups, transposed=transposed), bias.to(wide)
