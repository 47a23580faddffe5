"""MatMul and Gemm."""

from typing import Any

import numpy as np

import fastnorm
from fastnorm.onnx._operator import Outputs, are_floats, require
from fastnorm.onnx._weights import WeightedOperator


class MatMul(WeightedOperator):
    def _run(self, a: Any, b: Any) -> Outputs:
        require(are_floats(a, b))
        if b.ndim == 2 and a.shape[-1:] == b.shape[:1]:
            weight = self.packed(b.T, fastnorm.pack_weight)
            if isinstance(weight, fastnorm.PackedWeight):
                return (fastnorm.linear(a, weight),)
        return (np.asarray(fastnorm.matmul(a, b)),)


class Gemm(WeightedOperator):
    def _run(self, a: Any, b: Any, c: Any = None, **attributes: Any) -> Outputs:
        require(self.opset >= 7)  # until then an attribute said whether C broadcasts
        require(are_floats(a, b, c) and a.ndim == b.ndim == 2)
        x, weight = a.T if attributes["transA"] else a, b if attributes["transB"] else b.T
        weight = self.packed(weight, fastnorm.pack_weight)
        alpha, beta = attributes["alpha"], attributes["beta"]
        c = None if beta == 0 else c
        if alpha == 1 and (c is None or beta == 1):
            is_bias = c is None or c.shape == weight.shape[:1]
            return (fastnorm.linear(x, weight, c) if is_bias else fastnorm.linear(x, weight, residual=c),)
        # In 16 bits, the product could overflow before it is scaled.
        y = fastnorm.linear(x.astype(np.promote_types(x.dtype, np.float32), copy=False), weight)
        y *= alpha
        if c is not None:
            y += c.astype(y.dtype, copy=False) * beta
        return (y.astype(a.dtype, copy=False),)
