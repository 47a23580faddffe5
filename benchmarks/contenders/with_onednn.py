"""oneDNN's calls, by the operators of `torch.compile`: weights packed for channels-last data, epilogues fused."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..harness.timing import Call
from . import with_torch
from .with_torch import Layer, tensor

if not torch.backends.mkldnn.is_available():
    raise NotImplementedError("this PyTorch was built without oneDNN")

_OPS = torch.ops.mkldnn


def _convolution(
    weight: np.ndarray, bias: np.ndarray, stride: int = 1, padding: int = 0, relu: bool = False, groups: int = 1
) -> Layer:
    geometry, shift = (*([value] * (weight.ndim - 2) for value in (padding, stride, 1)), groups), tensor(bias)
    pack = functools.cache(partial(_OPS._reorder_convolution_weight, tensor(weight), *geometry))  # by input shape
    activation = "relu" if relu else "none", [], ""

    def layer(x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return _OPS._convolution_pointwise.default(x, pack(x.shape), shift, *geometry, *activation)
        return _OPS._convolution_pointwise_.binary(residual, x, pack(x.shape), shift, *geometry, "add", 1, *activation)

    return layer


def _upsampling(
    weight: np.ndarray, bias: np.ndarray, stride: int = 1, padding: int = 0, output_padding: int = 0, groups: int = 1
) -> Layer:
    geometry = *([value] * (weight.ndim - 2) for value in (padding, output_padding, stride, 1)), groups
    pack = functools.cache(partial(_OPS._reorder_convolution_transpose_weight, tensor(weight), *geometry))
    shift = tensor(bias)
    return lambda x: _OPS._convolution_transpose_pointwise.default(x, pack(x.shape), shift, *geometry, "none", [], "")


def _only_float32(x: np.ndarray) -> None:
    if x.dtype != np.float32:
        raise NotImplementedError(f"oneDNN has {x.dtype} kernels on few CPUs")


def _in_layout_of_input(make: Callable[..., Layer], x: np.ndarray, *parameters: np.ndarray, **options: int) -> Call:
    _only_float32(x)
    layer, image = make(*parameters, **options), tensor(x)
    return (lambda: layer(image).contiguous()) if x.flags.c_contiguous else partial(layer, image)


conv2d = conv3d = partial(_in_layout_of_input, _convolution)
conv_transpose3d = partial(_in_layout_of_input, _upsampling)


def linear(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, activation: str | None = None, residual: Any = None
) -> Call:
    _only_float32(x)
    packed, addend = _OPS._reorder_linear_weight(tensor(weight.astype(x.dtype)), len(x)), tensor(residual)
    fused = "none" if activation is None else "swish"
    product = partial(_OPS._linear_pointwise.default, tensor(x), packed, tensor(bias), fused, [], "")
    return product if activation is None else lambda: product().add_(addend)


class _PackedLayers(with_torch.Layers):
    convolution = staticmethod(_convolution)
    upsampling = staticmethod(_upsampling)


unet_stage = partial(with_torch.unet_stage_of, _PackedLayers(channels_last=True))
resnet = partial(with_torch.resnet_of, _PackedLayers(channels_last=True))
