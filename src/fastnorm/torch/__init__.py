"""PyTorch functions and modules that run fastnorm's kernels, forward and backward.

The functions have the signatures of ``torch.nn.functional``, and the modules load the state dicts of their ``torch.nn``
namesakes. Tensors must be on the CPU, and are read where they lie. Gradients are of the first order only.

Examples
--------
>>> import torch
>>> import fastnorm.torch
>>> norm = fastnorm.torch.LayerNorm(2)
>>> norm.load_state_dict(torch.nn.LayerNorm(2).state_dict())
<All keys matched successfully>
>>> norm(torch.tensor([[1.0, 5.0]])).sum().backward()
>>> norm.bias.grad
tensor([1., 1.])
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import fastnorm
from fastnorm._plan.arguments import integers, plain_array, real
from fastnorm._runtime.openmp import runtime_of
from fastnorm._runtime.threads import borrowed_team, on_team

__all__ = [
    "ConvTranspose3d",
    "DeepNorm",
    "LayerNorm",
    "RMSNorm",
    "conv3d",
    "conv_transpose3d",
    "dropout",
    "layer_norm",
    "rms_norm",
]

_Sizes = int | Sequence[int]


@functools.cache
def _openmp() -> int:
    return runtime_of(torch._C.__file__) if torch.backends.openmp.is_available() else 0


def _on_torch_threads(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """PyTorch's workers spin after each of its operations, so ours would have to fight them for the cores."""
    return on_team(borrowed_team(_openmp(), torch.get_num_threads()), function, *arguments, **keywords)


def _array(tensor: Tensor | None) -> Any:
    """Return a NumPy view of the tensor's memory; ``None`` stays ``None``."""
    if tensor is None:
        return None
    if not tensor.is_cpu:
        raise ValueError(f"fastnorm runs on the CPU, but got a tensor on {tensor.device}; move it with .cpu()")
    return plain_array("an argument", tensor)


def _empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """Return room for a result. PyTorch allocates it, since a tensor on NumPy's memory can never be resized."""
    return torch.empty(shape, dtype=like.dtype if like.is_floating_point() else torch.float64, device="cpu")


class _Gradients(torch.autograd.Function):
    """A backward pass that refuses to be differentiated.

    ``once_differentiable`` refuses only if `dy` has a graph, and so would let a gradient penalty vanish unnoticed.
    """

    @staticmethod
    def forward(ctx: Any, gradients: Callable[..., Any], *tensors: Any) -> tuple[Tensor | None, ...]:
        return tuple(_on_torch_threads(gradients, *tensors))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError("fastnorm cannot differentiate twice; use torch.nn.functional for second derivatives")


class _Forward(NamedTuple):
    """What the forward pass of a norm or a convolution leaves."""

    y: Tensor
    bias_shape: Sequence[int]
    statistics: dict[str, np.ndarray]


class _Differentiable(torch.autograd.Function):
    """A norm or a convolution under autograd. Its last tensor is the bias, which no backward function reads."""

    @staticmethod
    def forward(
        ctx: Any, forward: Callable[..., _Forward], backward: Callable[..., Any], options: dict[str, Any], *tensors: Any
    ) -> Tensor:
        y, ctx.bias_shape, statistics = _on_torch_threads(forward, *map(_array, tensors), **options)
        ctx.gradients = functools.partial(backward, **options, **statistics)
        ctx.save_for_backward(*tensors[:-1])
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        def gradients(dy: Tensor, *inputs: Any) -> list[Tensor | None]:
            needs, x, weight = ctx.needs_input_grad[3:], inputs[0], inputs[-1]
            results = [_empty(like.shape, like) if need else None for like, need in zip(inputs, needs, strict=False)]
            results.append(_empty(ctx.bias_shape, x if weight is None else weight) if needs[-1] else None)
            ctx.gradients(_array(dy), *map(_array, inputs), needs=needs, out=tuple(map(_array, results)))
            return results

        return None, None, None, *_Gradients.apply(gradients, dy, *ctx.saved_tensors)


class _Dropout(torch.autograd.Function):
    """Dropout under autograd, which keeps one bit for each element."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> Tensor:
        seed, y = int(torch.randint(2**63 - 1, (), device="cpu")), _empty(x.shape, x)
        _, ctx.mask = _on_torch_threads(fastnorm.dropout, _array(x), p, rng=seed, out=_array(y))
        ctx.scale = 1 / (1 - p) if p < 1 else 0.0
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        def gradient(dy: Tensor) -> list[Tensor]:
            dx = _empty(dy.shape, dy)
            fastnorm.dropout_backward(_array(dy), ctx.mask, ctx.scale, out=_array(dx))
            return [dx]

        return _Gradients.apply(gradient, dy)[0], None


def _norm(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    tensors: tuple[Any, ...],
    normalized_shape: _Sizes,
    **options: float,
) -> Tensor:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    x_shape = tuple(tensors[0].shape)
    if not shape or x_shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape is {shape}; expected the last sizes of the input's shape {x_shape}")

    def keeping_statistics(*arrays: Any, **keywords: Any) -> _Forward:
        y, weight = _empty(x_shape, tensors[0]), arrays[-2]
        _, *statistics = forward(*arrays, return_stats=True, out=_array(y), **keywords)
        named = dict(zip(("mean", "rstd")[-len(statistics) :], statistics, strict=True))
        return _Forward(y, shape if weight is None else weight.shape, named)

    axis = tuple(range(-len(shape), 0))
    options = {name: real(name, value) for name, value in options.items()}  # a tensor could change before backward
    return _Differentiable.apply(keeping_statistics, backward, {"axis": axis, **options}, *tensors)


def _autocast(tensor: Tensor | None) -> Tensor | None:
    """Within ``torch.autocast``, PyTorch lowers a convolution's floats, all but float64."""
    if tensor is None or not torch.is_autocast_enabled("cpu"):
        return tensor
    is_lowered = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype("cpu")) if is_lowered else tensor


def _convolved_shape(forward: Callable[..., Any], x: np.ndarray, *arrays: Any, **options: Any) -> tuple[int, ...]:
    """Return the result's shape, which an empty batch shows at no cost."""
    with contextlib.suppress(ValueError):  # the real call raises it again, and names the real shape
        return x.shape[:-4] + forward(np.empty((0, *x.shape[-4:]), x.dtype), *arrays, **options).shape[1:]
    return ()


def _convolution(
    forward: Callable[..., Any], backward: Callable[..., Any], tensors: tuple[Any, ...], **options: Any
) -> Tensor:
    def keeping_nothing(x: np.ndarray, *arrays: Any, **keywords: Any) -> _Forward:
        y = _empty(_convolved_shape(forward, x, *arrays, **keywords), tensors[0])
        forward(x, *arrays, out=_array(y), **keywords)
        return _Forward(y, y.shape[-4:-3], {})

    for name, value in options.items():
        value = value if isinstance(value, str) else integers(name, value)
        # PyTorch lets a sequence of one size stand for all three.
        options[name] = value[0] if isinstance(value, tuple) and len(value) == 1 else value
    tensors = tuple(map(_autocast, tensors))
    return _Differentiable.apply(keeping_nothing, backward, options, *tensors)


def layer_norm(
    input: Tensor,
    normalized_shape: _Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise the last axes to mean 0 and variance 1, as ``torch.nn.functional.layer_norm`` does."""
    return _norm(fastnorm.layer_norm, fastnorm.layer_norm_backward, (input, weight, bias), normalized_shape, eps=eps)


def rms_norm(input: Tensor, normalized_shape: _Sizes, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Divide the last axes by their root mean square, as ``torch.nn.functional.rms_norm`` does.

    The default ``eps`` is PyTorch's: the machine epsilon of float64 for float64 input, and otherwise of float32.
    """
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return _norm(fastnorm.rms_norm, fastnorm.rms_norm_backward, (input, weight, None), normalized_shape, eps=eps)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes | str = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Apply a 3-D convolution, as ``torch.nn.functional.conv3d`` does."""
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _convolution(fastnorm.conv3d, fastnorm.conv3d_backward, (input, weight, bias), **options)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    output_padding: _Sizes = 0,
    groups: int = 1,
    dilation: _Sizes = 1,
) -> Tensor:
    """Apply a transposed 3-D convolution, as ``torch.nn.functional.conv_transpose3d`` does."""
    return _convolution(
        fastnorm.conv_transpose3d,
        fastnorm.conv_transpose3d_backward,
        (input, weight, bias),
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        groups=groups,
        dilation=dilation,
    )


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability ``p`` and scale the rest, as ``torch.nn.functional.dropout`` does.

    The seed comes from PyTorch's generator, so ``torch.manual_seed`` and checkpointing repeat a mask. It is not the
    mask that PyTorch would draw.
    """
    p = real("p", p)
    if not 0 <= p <= 1:
        raise ValueError(f"p is {p}; expected a probability from 0 to 1")
    if not training or p == 0:
        return input
    y = _Dropout.apply(input, p)
    return input.copy_(y) if inplace else y


class LayerNorm(torch.nn.LayerNorm):
    """``torch.nn.LayerNorm`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """``torch.nn.RMSNorm`` on fastnorm's kernels."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class DeepNorm(torch.nn.LayerNorm):
    """``LayerNorm(alpha * x + gx)`` in one pass, called as ``module(x, gx)``.

    It loads the state dict of a ``torch.nn.LayerNorm``, and passes further keywords on to that class.
    """

    def __init__(
        self, normalized_shape: int | list[int] | torch.Size, *, alpha: float, eps: float = 1e-6, **kwargs: Any
    ):
        super().__init__(normalized_shape, eps, **kwargs)
        self.alpha = alpha

    def forward(self, x: Tensor, gx: Tensor) -> Tensor:  # type: ignore[override]
        tensors, options = (x, gx, self.weight, self.bias), {"alpha": self.alpha, "eps": self.eps}
        return _norm(fastnorm.deep_norm, fastnorm.deep_norm_backward, tensors, self.normalized_shape, **options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, alpha={self.alpha}"


class ConvTranspose3d(torch.nn.ConvTranspose3d):
    """``torch.nn.ConvTranspose3d`` on fastnorm's kernels."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        sizes: list[Any] = [self.stride, self.padding, self.kernel_size, self.dilation]
        stride, padding, kernel_size, dilation = sizes  # PyTorch annotates these tuples as lists or strings
        extra = self._output_padding(input, output_size, stride, padding, kernel_size, 3, dilation)
        return conv_transpose3d(input, self.weight, self.bias, stride, padding, extra, self.groups, dilation)
