"""The norms over the last axes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastnorm
from fastnorm._plan.arguments import real
from fastnorm.torch._bridge.host import arrays, infer, new_contiguous
from fastnorm.torch._bridge.operator import Needs, Operator
from fastnorm.torch._bridge.routes import REFUSALS, is_inference, is_small_and_tame, mirrors, require, suit_a_norm
from fastnorm.torch._layers.layer import Layer, Smallest, weight_and_bias

_Sizes = int | Sequence[int]


def _last_axes(count: int) -> Any:
    return -1 if count == 1 else tuple(range(-count, 0))


class _RowNorm(Operator):
    options = "int axes, float eps"
    kept_statistics = 2

    def result(self, x: Tensor, *rest: Any) -> Tensor:
        return new_contiguous(x)

    def statistics(self, x: Tensor, *rest: Any) -> list[Tensor]:
        shape = *x.shape[: -rest[-2]], *[1] * rest[-2]
        return [x.new_empty(shape, dtype=torch.float64) for _ in range(self.kept_statistics)]


class _LayerNorm(_RowNorm):
    tensors, gradients = "Tensor input, Tensor? weight, Tensor? bias", 3

    def forward(self, y: Any, x: Any, weight: Any, bias: Any, axes: int, eps: float) -> Any:
        return fastnorm.layer_norm(x, weight, bias, axis=_last_axes(axes), eps=eps, return_stats=True, out=y)[1:]

    def backward(self, out: Any, needs: Needs, dy: Any, x: Any, weight: Any, bias: Any, *rest: Any) -> None:
        mean, rstd, axes, eps = rest
        axis = _last_axes(axes)
        fastnorm.layer_norm_backward(dy, x, weight, mean=mean, rstd=rstd, axis=axis, eps=eps, needs=needs, out=out)

    def in_pytorch(self, x: Tensor, weight: Any, bias: Any, axes: int, eps: float) -> Tensor:
        return _affine(F.layer_norm(x, x.shape[-axes:], eps=eps), weight, bias)


class _RMSNorm(_RowNorm):
    tensors, gradients, kept_statistics = "Tensor input, Tensor? weight", 2, 1

    def forward(self, y: Any, x: Any, weight: Any, axes: int, eps: float) -> Any:
        return fastnorm.rms_norm(x, weight, axis=_last_axes(axes), eps=eps, return_stats=True, out=y)[1:]

    def backward(self, out: Any, needs: Needs, dy: Any, x: Any, weight: Any, rstd: Any, axes: int, eps: float) -> None:
        axis, needs = _last_axes(axes), (*needs, False)
        fastnorm.rms_norm_backward(dy, x, weight, rstd=rstd, axis=axis, eps=eps, needs=needs, out=(*out, None))

    def in_pytorch(self, x: Tensor, weight: Any, axes: int, eps: float) -> Tensor:
        return _affine(F.rms_norm(x, x.shape[-axes:], eps=eps), weight, None)


class _DeepNorm(_RowNorm):
    tensors, gradients = "Tensor x, Tensor gx, Tensor? weight, Tensor? bias", 4
    options = "float alpha, int axes, float eps"

    def forward(self, y: Any, x: Any, gx: Any, weight: Any, bias: Any, alpha: float, axes: int, eps: float) -> Any:
        axis = _last_axes(axes)
        return fastnorm.deep_norm(x, gx, weight, bias, alpha=alpha, axis=axis, eps=eps, return_stats=True, out=y)[1:]

    def backward(self, out: Any, needs: Needs, dy: Any, x: Any, gx: Any, weight: Any, bias: Any, *rest: Any) -> None:
        mean, rstd, alpha, axes, eps = rest
        fastnorm.deep_norm_backward(
            dy, x, gx, weight, alpha=alpha, mean=mean, rstd=rstd, axis=_last_axes(axes), eps=eps, needs=needs, out=out
        )

    def in_pytorch(self, x: Tensor, gx: Tensor, weight: Any, bias: Any, alpha: float, axes: int, eps: float) -> Tensor:
        return _affine(F.layer_norm(alpha * x + gx, x.shape[-axes:], eps=eps), weight, bias)


_layer_norm, _rms_norm, _deep_norm = _LayerNorm("layer_norm"), _RMSNorm("rms_norm"), _DeepNorm("deep_norm")


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """With weights of any float type, which PyTorch's norms do not take."""
    scaled = y if weight is None else y * weight
    return (scaled if bias is None else scaled + bias).to(y.dtype)


def _count_axes(x: Tensor, normalized_shape: _Sizes) -> int:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    require(not x.is_nested)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape is {shape}; expected the last sizes of the input's shape {tuple(x.shape)}")
    return len(shape)


@mirrors(F.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: _Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise the last axes to mean 0 and variance 1, as ``torch.nn.functional.layer_norm`` does."""
    require(suit_a_norm(input, weight, bias))
    return _layer_norm(input, weight, bias, _count_axes(input, normalized_shape), real("eps", eps))[0]


@mirrors(F.rms_norm)
def rms_norm(input: Tensor, normalized_shape: _Sizes, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Divide the last axes by their root mean square, as ``torch.nn.functional.rms_norm`` does.

    The default ``eps`` is PyTorch's: the machine epsilon of float64 for float64 input, and otherwise of float32.
    """
    require(weight is None or weight.is_floating_point())
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return _rms_norm(input, weight, _count_axes(input, normalized_shape), real("eps", eps))[0]


@mirrors(_deep_norm.in_pytorch)
def _weighted_sum_norm(x: Tensor, gx: Tensor, weight: Any, bias: Any, alpha: float, axes: int, eps: float) -> Tensor:
    require(all(each is None or each.is_floating_point() for each in (gx, weight, bias)))
    return _deep_norm(x, gx, weight, bias, real("alpha", alpha), axes, real("eps", eps))[0]


def inferred(kernel: Any, x: Any, weight: Any, bias: Any, eps: Any, shape: Any = None) -> Tensor | None:
    """The short way to a norm of the last axis, if no gradient is wanted and the kernel takes the call."""
    try:
        if is_inference(x, weight, bias) and suit_a_norm(x, weight, bias):
            rows, *affine = arrays.of(x, weight, bias)
            if shape is None or (len(shape) == 1 and rows.shape[-1:] == shape):
                return infer(rows.shape, x.dtype, kernel, rows, *affine, eps=eps)
    except REFUSALS:
        pass
    return None


class LayerNorm(Layer, nn.LayerNorm):
    """``torch.nn.LayerNorm`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        if not torch.is_grad_enabled():
            y = inferred(fastnorm.layer_norm, input, weight, bias, self.eps, self.normalized_shape)
            if y is not None:
                return y
        if (
            is_small_and_tame(input, Smallest.LAYER_NORM) and input.itemsize > 2
        ):  # PyTorch rounds 16-bit types more often
            return torch.layer_norm(input, self.normalized_shape, weight, bias, self.eps)
        return layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class RMSNorm(Layer, nn.RMSNorm):
    """``torch.nn.RMSNorm`` on fastnorm's kernels."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if is_small_and_tame(x, Smallest.RMS_NORM) and (weight is None or weight.dtype is x.dtype):
            return torch.rms_norm(x, self.normalized_shape, weight, self.eps)
        return rms_norm(x, self.normalized_shape, weight, self.eps)


class DeepNorm(nn.LayerNorm):
    """``LayerNorm(alpha * x + gx)`` in one pass, called as ``module(x, gx)``.

    It loads the state dict of a ``torch.nn.LayerNorm``, and passes further keywords on to that class.
    """

    def __init__(
        self, normalized_shape: int | list[int] | torch.Size, *, alpha: float, eps: float = 1e-6, **kwargs: Any
    ):
        super().__init__(normalized_shape, eps, **kwargs)
        self.alpha = alpha

    def forward(self, x: Tensor, gx: Tensor) -> Tensor:  # type: ignore[override]
        has_shape = isinstance(x, Tensor) and not x.is_nested
        axes = _count_axes(x, self.normalized_shape) if has_shape else len(self.normalized_shape)
        return _weighted_sum_norm(x, gx, self.weight, self.bias, self.alpha, axes, self.eps)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, alpha={self.alpha}"
