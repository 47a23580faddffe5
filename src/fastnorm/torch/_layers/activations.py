"""GELU, SiLU and softmax."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fastnorm
from fastnorm.torch._bridge.host import new_contiguous
from fastnorm.torch._bridge.operator import Needs, Operator, Tensors
from fastnorm.torch._bridge.routes import is_small_and_tame, mirrors, require
from fastnorm.torch._layers.layer import Layer, Smallest


class _Activation(Operator):
    tensors = "Tensor input"

    def result(self, x: Tensor, *options: Any) -> Tensor:
        return torch.empty_like(x)


class _GELU(_Activation):
    options = "str approximate"

    def forward(self, y: Any, x: Any, approximate: Any) -> Tensors:
        fastnorm.gelu(x, approximate=approximate, out=y)
        return ()

    def backward(self, out: Any, needs: Needs, dy: Any, x: Any, approximate: Any) -> None:
        fastnorm.gelu_backward(dy, x, approximate=approximate, out=out[0])

    def in_pytorch(self, x: Tensor, approximate: str) -> Tensor:
        return F.gelu(x, approximate=approximate)


class _SiLU(_Activation):
    def forward(self, y: Any, x: Any) -> Tensors:
        fastnorm.silu(x, out=y)
        return ()

    def backward(self, out: Any, needs: Needs, dy: Any, x: Any) -> None:
        fastnorm.silu_backward(dy, x, out=out[0])

    in_pytorch = staticmethod(F.silu)


class _Softmax(Operator):
    tensors, options = "Tensor input", "int dim"

    def result(self, x: Tensor, dim: int) -> Tensor:
        return new_contiguous(x)

    def forward(self, y: Any, x: Any, dim: int) -> Tensors:
        fastnorm.softmax(x, dim, out=y)
        return ()

    def keep(self, needs: Needs, tensors: Tensors, y: Tensor, statistics: Tensors) -> Tensors:
        return (y,)

    def backward(self, out: Any, needs: Needs, dy: Any, y: Any, dim: int) -> None:
        fastnorm.softmax_backward(dy, y, dim, out=out[0])

    def differentiable_gradients(self, dy: Tensor, kept: Tensors, needs: Needs, *options: Any) -> Tensors:
        return [kept[0] * (dy - (dy * kept[0]).sum(options[0], keepdim=True))]

    def in_pytorch(self, x: Tensor, dim: int) -> Tensor:
        y: Tensor = torch.ops.aten._safe_softmax(x, dim)
        return y


_gelu, _silu, _softmax = _GELU("gelu"), _SiLU("silu"), _Softmax("softmax")


@mirrors(F.gelu)
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Apply GELU, as ``torch.nn.functional.gelu`` does."""
    return _gelu(input, approximate)[0]


@mirrors(F.silu)
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """Apply SiLU, as ``torch.nn.functional.silu`` does."""
    require(not inplace)
    return _silu(input)[0]


@mirrors(F.softmax)
def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """Turn scores into probabilities, as ``torch.nn.functional.softmax`` does, but a row of ``-inf`` gives zeros."""
    require(dim is not None and input.dim())
    return _softmax(input if dtype is None else input.to(dtype), dim)[0]


class GELU(Layer, nn.GELU):
    """``torch.nn.GELU`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        function: Any = F.gelu if is_small_and_tame(input, Smallest.GELU) else gelu
        y: Tensor = function(input) if self.approximate == "none" else function(input, approximate=self.approximate)
        return y


class SiLU(Layer, nn.SiLU):
    """``torch.nn.SiLU`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if self.inplace:
            return torch._C._nn.silu_(input)
        return torch._C._nn.silu(input) if is_small_and_tame(input, Smallest.ACTIVATION) else silu(input)


class Softmax(Layer, nn.Softmax):
    """``torch.nn.Softmax`` on fastnorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if self.dim is not None and is_small_and_tame(input, Smallest.ACTIVATION):
            return input.softmax(self.dim)
        return softmax(input, self.dim)
