"""Operators that let ONNX's ``ReferenceEvaluator`` run on fastnorm's kernels.

``OPERATORS`` serves matrix products, convolutions, pooling, the norms, Softmax, Gelu, Erf and ReduceMean, and packs
constant weights once. A node that fastnorm does not cover, such as a 4-D convolution, runs on ONNX's own
implementation. ONNX Runtime remains the faster way to run a graph. The manual's page on integrations lists the
operators, and the few results that differ from those of ONNX's evaluator.

Examples
--------
>>> import numpy as np
>>> from onnx.parser import parse_model
>>> from onnx.reference import ReferenceEvaluator
>>> import fastnorm.onnx
>>> model = parse_model('<opset_import: ["": 20]> g (float[2] x) => (float[2] y) { y = Softmax(x) }')
>>> ReferenceEvaluator(model, new_ops=fastnorm.onnx.OPERATORS).run(None, {"x": np.ones(2, np.float32)})
[array([0.5, 0.5], dtype=float32)]
"""

from onnx.reference.op_run import OpRun

from fastnorm.onnx._convolutions import Conv, ConvTranspose
from fastnorm.onnx._elementwise import Add, Div, Erf, Gelu, Mul, Pow, Sub
from fastnorm.onnx._norms import (
    BatchNormalization,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    RMSNormalization,
)
from fastnorm.onnx._plumbing import Concat, Constant, Gather, Reshape, Shape, Transpose, Unsqueeze
from fastnorm.onnx._pooling import AveragePool, GlobalAveragePool, GlobalMaxPool, MaxPool
from fastnorm.onnx._products import Gemm, MatMul
from fastnorm.onnx._reductions import ReduceMean, Softmax

__all__ = ["OPERATORS"]

OPERATORS: list[type[OpRun]] = [
    *(MatMul, Gemm, Conv, ConvTranspose),
    *(MaxPool, AveragePool, GlobalMaxPool, GlobalAveragePool, ReduceMean, Softmax),
    *(LayerNormalization, RMSNormalization, BatchNormalization, InstanceNormalization, GroupNormalization),
    *(Erf, Gelu, Pow, Add, Sub, Mul, Div),
    *(Constant, Concat, Gather, Reshape, Shape, Transpose, Unsqueeze),
]
"""The value for ``ReferenceEvaluator(model, new_ops=...)``."""
