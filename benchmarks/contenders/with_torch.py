"""PyTorch's calls, in eager mode."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..harness.timing import Call, fastest
from . import formulas, rounding
from .formulas import EPS

Layer = Callable[..., Tensor]


def tensor(value: Any) -> Any:
    """Copy an array, with its strides, into PyTorch's aligned memory. Anything else passes through."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype == ml_dtypes.bfloat16:
        return tensor(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value).clone()


def _on_tensors(function: Callable[..., Any]) -> Callable[..., Call]:
    def prepare(*args: Any, **options: Any) -> Call:
        return partial(function, *map(tensor, args), **{key: tensor(value) for key, value in options.items()})

    return prepare


def _native_or_widened(function: Callable[..., Any]) -> Callable[..., Call]:
    """Let 16-bit data take the faster road: on most CPUs, casting to float32 beats PyTorch's own 16-bit kernels."""

    def widened(*tensors: Tensor, **options: Any) -> Any:
        result = function(*(each.float() for each in tensors), **options)
        dtype = tensors[0].dtype
        return result.to(dtype) if isinstance(result, Tensor) else [part.to(dtype) for part in result]

    def prepare(*arrays: np.ndarray, **options: Any) -> Call:
        native = _on_tensors(function)(*arrays, **options)
        return native if arrays[0].itemsize > 2 else fastest(native, _on_tensors(widened)(*arrays, **options))

    return prepare


def _autograd(forward: Callable[..., Tensor], dy: np.ndarray, *arrays: np.ndarray, **options: Any) -> Call:
    inputs = [tensor(array).requires_grad_() for array in arrays]
    return partial(torch.autograd.grad, forward(*inputs, **options), inputs, tensor(dy), retain_graph=True)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, axis: int = -1) -> Tensor:
    if axis == -1:
        return torch.layer_norm(x, weight.shape, weight, bias, EPS)
    return _layer_norm(x.movedim(axis, -1), weight, bias).movedim(-1, axis).contiguous()


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return torch.rms_norm(x, weight.shape, weight, EPS)


def _deep_norm(x: Tensor, gx: Tensor, weight: Tensor, bias: Tensor, alpha: float, eps: float) -> Tensor:
    return torch.layer_norm(gx.add(x, alpha=alpha), weight.shape, weight, bias, eps)


def _add_norm(norm: Callable[..., Tensor], x: Tensor, residual: Tensor, *affine: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return norm(total, *affine), total


def _convolution_backward(
    transposed: bool, dy: Tensor, x: Tensor, weight: Tensor, stride: int = 1, padding: int = 0
) -> Any:
    strides, paddings, ones, zeros = ([value] * (x.ndim - 2) for value in (stride, padding, 1, 0))
    return torch.ops.aten.convolution_backward.default(
        dy, x, weight, dy.shape[1:2], strides, paddings, ones, transposed, zeros, 1, [True] * 3
    )


def _pool(kind: str, x: Tensor, *window: int, order: str) -> Tensor:
    return getattr(functional, f"{kind}_pool{x.ndim - 2}d")(x, *window)


def _attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def layer_norm_backward(dy: np.ndarray, x: np.ndarray, weight: np.ndarray) -> Call:
    """Call the kernel itself, which spares PyTorch the cost of autograd."""
    g, t, w = map(tensor, (dy, x, weight))
    bias = torch.zeros_like(w)
    _, *stats = torch.native_layer_norm(t, w.shape, w, bias, EPS)
    return partial(torch.ops.aten.native_layer_norm_backward.default, g, t, w.shape, *stats, w, bias, [True] * 3)


def rms_norm_backward(dy: np.ndarray, x: np.ndarray, weight: np.ndarray, needs: tuple[bool, ...]) -> Call:
    return _autograd(_rms_norm, dy, x, weight)


def deep_norm_backward(dy: np.ndarray, x: np.ndarray, gx: np.ndarray, weight: np.ndarray, **options: float) -> Call:
    return _autograd(_deep_norm, dy, x, gx, weight, np.zeros_like(weight), **options)


def add_layer_norm_backward(dy: np.ndarray, dsum: np.ndarray, total: np.ndarray, weight: np.ndarray) -> Call:
    gradients, addend = layer_norm_backward(dy, total, weight), tensor(dsum)

    def call() -> tuple[Tensor, ...]:
        dx, *others = gradients()
        return dx.add_(addend), *others

    return call


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, order: str) -> Tensor:
    return functional.batch_norm(x, None, None, weight, bias, training=True)


def batch_norm_backward(dy: np.ndarray, x: np.ndarray, weight: np.ndarray, order: str) -> Call:
    return _autograd(_batch_norm, dy, x, weight, np.zeros_like(weight), order=order)


def group_norm_backward(dy: np.ndarray, x: np.ndarray, groups: int, weight: np.ndarray, order: str) -> Call:
    return _autograd(lambda t, *affine: functional.group_norm(t, groups, *affine), dy, x, weight, np.zeros_like(weight))


def linear(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, activation: str | None = None, residual: Any = None
) -> Call:
    product, addend = _on_tensors(functional.linear)(x, weight.astype(x.dtype), bias), tensor(residual)
    return product if activation is None else lambda: functional.silu(product(), inplace=True).add_(addend)


def linear_in_place(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, residual: np.ndarray) -> Call:
    rows, columns, shift, total = map(tensor, (x, weight.T, bias, residual))
    return lambda: total.addmm_(rows, columns).add_(shift)


def quantized_linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, quantize: str) -> Call:
    """Call the kernel of a dynamically quantised `nn.Linear`, with that module's 7 bits for x."""
    if quantize != "int8":
        raise NotImplementedError(f"PyTorch has no {quantize}")
    scales = tensor(rounding.integers_and_scales(weight, quantize)[1].ravel())
    with warnings.catch_warnings(action="ignore"):  # that quantised tensors are deprecated
        rounded = torch.quantize_per_channel(tensor(weight), scales, torch.zeros(len(scales)).long(), 0, torch.qint8)
        packed = torch.ops.quantized.linear_prepack(rounded, tensor(bias))
    return partial(torch.ops.quantized.linear_dynamic, tensor(x), packed, True)


def linear_backward(dy: np.ndarray, x: np.ndarray, weight: np.ndarray) -> Call:
    return _autograd(functional.linear, dy, x, weight, np.zeros(len(weight), weight.dtype))


def cross_entropy_backward(dy: np.ndarray, logits: np.ndarray, targets: np.ndarray) -> Call:
    """Start from the log-probabilities that autograd has saved, which fastnorm computes again."""
    return _autograd(functional.cross_entropy, dy, logits, target=tensor(targets), reduction="none")


layer_norm = _on_tensors(_layer_norm)
rms_norm = _on_tensors(_rms_norm)
deep_norm = _on_tensors(_deep_norm)
add_layer_norm = _on_tensors(partial(_add_norm, _layer_norm))
add_rms_norm = _on_tensors(partial(_add_norm, _rms_norm))
group_norm = _on_tensors(functional.group_norm)
batch_norm = _on_tensors(_batch_norm)
dropout = _on_tensors(lambda x, p, rng: torch.native_dropout(x, p, True))
dropout_backward = _on_tensors(torch.ops.aten.native_dropout_backward.default)
sum = _on_tensors(torch.sum)
mean = _on_tensors(torch.mean)
sum_backward = _on_tensors(lambda dy, shape, axis: dy.expand(shape).contiguous())
mean_backward = _on_tensors(lambda dy, shape, axis: (dy / shape[axis]).expand(shape).contiguous())
broadcast_to_backward = _on_tensors(Tensor.sum_to_size)
matmul = _native_or_widened(torch.matmul)
matmul_backward = _native_or_widened(partial(formulas.matmul_backward, torch))
conv_transpose3d = _native_or_widened(functional.conv_transpose3d)
conv_transpose3d_backward = _native_or_widened(partial(_convolution_backward, True))
conv2d = _native_or_widened(functional.conv2d)
conv3d = _native_or_widened(functional.conv3d)
conv2d_backward = conv3d_backward = _native_or_widened(partial(_convolution_backward, False))
max_pool = _on_tensors(partial(_pool, "max"))
avg_pool = _on_tensors(partial(_pool, "avg"))
softmax = _on_tensors(partial(torch.softmax, dim=-1))
gelu = _on_tensors(functional.gelu)
silu = _on_tensors(functional.silu)
swiglu = _on_tensors(lambda gate, up: functional.silu(gate).mul_(up))
erf = _on_tensors(torch.erf)
gelu_backward = _on_tensors(torch.ops.aten.gelu_backward.default)
swiglu_backward = partial(_autograd, lambda gate, up: functional.silu(gate) * up)
softmax_backward = _on_tensors(lambda dy, y: torch.ops.aten._softmax_backward_data.default(dy, y, -1, y.dtype))
cross_entropy = _on_tensors(partial(functional.cross_entropy, reduction="none"))
rope = _on_tensors(partial(formulas.rope, torch))
attention = _on_tensors(_attention)
attention_backward = partial(_autograd, _attention)


class Layers:
    """Makes the convolutions of the models below, in one memory format, into which the inputs come for free."""

    def __init__(self, channels_last: bool) -> None:
        self._channels_last = channels_last

    def image(self, array: np.ndarray) -> Tensor:
        last = torch.channels_last if array.ndim == 4 else torch.channels_last_3d
        return tensor(array).contiguous(memory_format=last if self._channels_last else torch.contiguous_format)

    def convolution(self, weight: np.ndarray, bias: np.ndarray, stride: int, padding: int, relu: bool = False) -> Layer:
        """The layer takes an image, and with `relu` perhaps a second one to add first."""
        convolve, parameters = getattr(functional, f"conv{weight.ndim - 2}d"), (self.image(weight), tensor(bias))

        def layer(x: Tensor, residual: Tensor | None = None) -> Tensor:
            y = convolve(x, *parameters, stride, padding)
            return (y if residual is None else y.add_(residual)).relu_() if relu else y

        return layer

    def upsampling(self, weight: np.ndarray, bias: np.ndarray, stride: int) -> Layer:
        return partial(functional.conv_transpose3d, weight=self.image(weight), bias=tensor(bias), stride=stride)


def unet_stage_of(layers: Layers, x: np.ndarray, skip: np.ndarray, stage: Any) -> Call:
    """Run the stage of `examples/unet3d.py`."""
    coarse, fine, up = layers.image(x), layers.image(skip), layers.upsampling(stage.up_weight, stage.up_bias, 2)
    blocks = [(layers.convolution(*block[:2], 1, 1), *map(tensor, block[2:])) for block in stage.blocks]

    def call() -> Tensor:
        y = torch.cat([up(coarse), fine], dim=1)
        for convolve, gain, shift in blocks:
            y = functional.silu(functional.group_norm(convolve(y), len(gain), gain, shift), inplace=True)
        return y

    return call


def resnet_of(layers: Layers, images: np.ndarray, stem: Any, blocks: list[Any], classifier: list[np.ndarray]) -> Call:
    """Run the network of `examples/resnet.py`, its batch norms folded too."""
    pixels, head = layers.image(images.transpose(0, 3, 1, 2)), list(map(tensor, classifier))
    first = layers.convolution(*stem, relu=True)
    rest = [[layers.convolution(*layer, relu=index < 3) for index, layer in enumerate(block)] for block in blocks]

    def call() -> Tensor:
        x = functional.max_pool2d(first(pixels), 3, 2, 1)
        for narrow, spatial, widen, *shortcut in rest:
            x = widen(spatial(narrow(x)), shortcut[0](x) if shortcut else x)
        return functional.linear(x.mean((2, 3)), *head)

    return call


def _in_faster_format(model: Callable[..., Call], *args: Any) -> Call:
    return fastest(*(model(Layers(channels_last), *args) for channels_last in (False, True)))


unet_stage = partial(_in_faster_format, unet_stage_of)
resnet = partial(_in_faster_format, resnet_of)
