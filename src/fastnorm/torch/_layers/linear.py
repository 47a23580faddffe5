"""Linear layers."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

import fastnorm
from fastnorm.torch._bridge.host import shape_only
from fastnorm.torch._bridge.operator import Needs, Operator, Tensors
from fastnorm.torch._bridge.packed import PackedTensor, matrix_of, multiply, traceable
from fastnorm.torch._bridge.routes import REFUSALS, factors, is_inference, is_small, mirrors, require
from fastnorm.torch._layers.layer import Layer, Smallest, weight_and_bias


class _Linear(Operator):
    tensors, gradients = "Tensor input, Tensor weight, Tensor? bias", 3

    def result(self, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        return x.new_empty((*x.shape[:-1], weight.shape[0]))

    def forward(self, y: Any, x: Any, weight: Any, bias: Any) -> Tensors:
        fastnorm.linear(x, weight, bias, out=y)
        return ()

    def keep(self, needs: Needs, tensors: Tensors, y: Tensor, statistics: Tensors) -> Tensors:
        x, weight, bias = tensors
        return x if needs[1] else shape_only(x), weight, bias

    def backward(self, out: Any, needs: Needs, dy: Any, x: Any, weight: Any, bias: Any) -> None:
        fastnorm.linear_backward(dy, x, weight, needs=needs, out=out)

    in_pytorch = staticmethod(F.linear)


_linear = _Linear("linear")


def _packed_linear(x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    """Inference on a packed weight, which goes round PyTorch's dispatcher."""
    require(is_inference(x, weight, bias))
    return multiply(x, matrix_of(x, weight, bias).packed(), bias)


@mirrors(F.linear)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute ``input @ weight.T + bias``, as ``torch.nn.functional.linear`` does."""
    if type(weight) is PackedTensor:
        return _packed_linear(input, weight, bias)
    input, weight, bias = factors(input, weight, bias)
    require(weight.dim() == 2 and weight.dtype == input.dtype)
    require(bias is None or (bias.dim() == 1 and bias.shape[0] == weight.shape[0] and bias.dtype == input.dtype))
    return _linear(input, weight, bias)[0]


class Linear(Layer, nn.Linear):
    """``torch.nn.Linear`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        if type(weight) is PackedTensor:
            try:
                return _packed_linear(input, weight, bias)
            except REFUSALS:
                return linear(input, traceable(weight), bias)
        return (F.linear if is_small(input, Smallest.LINEAR, self.out_features) else linear)(input, weight, bias)
