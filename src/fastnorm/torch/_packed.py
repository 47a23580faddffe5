"""Weights that will not change, packed for the kernels, and the inference calls on them.

Pickles name this module, its two classes and all their attributes.
"""

import functools
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

import fastnorm
from fastnorm.torch._convolutions import Geometry
from fastnorm.torch._host import arrays, infer, is_channels_last, new_image, on_torch_threads
from fastnorm.torch._routes import is_inference, require


def _array(tensor: Tensor | None) -> Any:
    return arrays.of(tensor)[0]


def _narrowest(weight: Tensor) -> Tensor:
    """Most checkpoints hold 16-bit values even when loaded as float32, and those stream from memory twice as fast."""
    for dtype in (torch.bfloat16, torch.float16) if weight.dtype == torch.float32 else ():
        if torch.equal(weight[:1].to(dtype), weight[:1]) and torch.equal(narrow := weight.to(dtype), weight):
            return narrow
    return weight


def _require_inference(x: Any, residual: Any) -> None:
    if not is_inference(x, residual) or (residual is not None and getattr(residual, "dtype", None) is not x.dtype):
        raise NotImplementedError("a packed weight serves plain inference alone")


class PackedLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, quantize: str | None) -> None:
        quantize = None if weight.dtype == torch.float64 else quantize
        self.weight = fastnorm.pack_weight(_array(weight if quantize else _narrowest(weight)), quantize=quantize)
        self._bias, self._features = None if bias is None else _array(bias).copy(), weight.shape[0]
        self.plain: Any = None

    def __call__(self, x: Tensor, activation: str | None = None, residual: Any = None) -> Tensor:
        _require_inference(x, residual)
        rows, addend = arrays.of(x, residual)
        shape = (*rows.shape[:-1], self._features)
        return infer(
            shape, x.dtype, fastnorm.linear, rows, self.weight, self._bias, activation=activation, residual=addend
        )

    def unpack(self, like: Tensor) -> None:
        """Make `plain` the weight for PyTorch's own code. It is kept from then on."""
        if self.plain is None or (self.plain.dtype, self.plain.device) != (like.dtype, like.device):
            values = self.weight.unpack()
            # A lasting tensor must be a real one, whatever is being traced.
            with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
                weight = torch.from_numpy(values.astype(np.float32) if values.dtype == ml_dtypes.bfloat16 else values)
                self.plain = weight.to(like.device, like.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"plain": None}


class PackedConvolution:
    """Packs at its first call: a convolution that is folded with its batch norm may never be called alone."""

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry, norm: Any = None) -> None:
        self.weight, self.bias, self.geometry, self.norm = weight, bias, geometry, norm

    @functools.cached_property
    def _packed(self) -> tuple[fastnorm.PackedFilter, Tensor | None]:
        weight, bias = (self.weight, self.bias) if self.norm is None else self._folded()
        transposed = bool(self.geometry.output_padding)
        return fastnorm.pack_filter(_array(weight), groups=self.geometry.groups, transposed=transposed), bias

    def _folded(self) -> tuple[Tensor, Tensor]:
        norm, groups, wide = self.norm, self.geometry.groups, torch.promote_types(self.weight.dtype, torch.float32)
        scale = (norm.running_var.double() + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
        bias = ((0 if self.bias is None else self.bias) - norm.running_mean.double()) * scale
        by_group = self.weight.unflatten(0, (groups, -1))
        channels = (groups, 1, -1) if self.geometry.output_padding else (groups, -1, 1)
        weight = (by_group * scale.view(*channels, *[1] * len(self.geometry.stride))).flatten(0, 1)
        return weight.to(wide), (bias if norm.bias is None else bias + norm.bias).to(wide)

    def __call__(
        self, x: Tensor, activation: str | None = None, residual: Any = None, channels_last: bool | None = None
    ) -> Tensor:
        _require_inference(x, residual)
        require(x.dim() == self.weight.dim())
        (weight, bias), shape = self._packed, self.geometry.result_shape(x.shape, self.weight.shape)
        y = new_image(
            x, shape, is_channels_last(x) or is_channels_last(self.weight) if channels_last is None else channels_last
        )
        source, bias, addend, out = arrays.of(x, bias, residual, y)
        on_torch_threads(self.geometry.forward, source, weight, bias, activation=activation, residual=addend, out=out)
        return y

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_packed"}
