"""Operators that let ONNX's ``ReferenceEvaluator`` run on fastnorm's kernels.

``OPERATORS`` holds LayerNormalization, RMSNormalization, MatMul, Softmax, Gelu, Conv and ConvTranspose. A node that
fastnorm does not cover, such as a 2-D convolution, runs on ONNX's own implementation. One result differs: a Softmax
row that is all ``-inf`` gives zeros, where ONNX gives NaN.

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

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto
from onnx.reference.op_run import OpRun
from onnx.reference.ops import (
    op_conv,
    op_conv_transpose,
    op_layer_normalization,
    op_matmul,
    op_rms_normalization,
    op_softmax,
)

import fastnorm

__all__ = ["OPERATORS"]

_Outputs = tuple[np.ndarray, ...]


def _norm_axes(x: np.ndarray, parameters: Sequence[np.ndarray | None], attributes: dict[str, Any]) -> tuple[int, ...]:
    """Return the axes to normalise, or none if fastnorm does not cover the node."""
    axis = attributes["axis"]
    if attributes["stash_type"] != TensorProto.FLOAT or not -x.ndim <= axis < x.ndim:
        return ()
    # ONNX also lets the scale broadcast, or vary from row to row.
    if any(p is not None and (p.shape != x.shape[axis:] or p.dtype != x.dtype) for p in parameters):
        return ()
    return tuple(range(axis % x.ndim, x.ndim))


def _conv_options(x: np.ndarray, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return fastnorm's options for a convolution node, or none if fastnorm does not cover it."""
    if x.ndim != 5 or attributes["auto_pad"] not in ("NOTSET", "VALID") or attributes.get("output_shape"):
        return {}
    pads = attributes["pads"] or [0] * 6
    if min(pads) < 0:
        return {}
    return {
        "stride": tuple(attributes["strides"] or [1] * 3),
        "padding": tuple(zip(pads[:3], pads[3:], strict=True)),
        "dilation": tuple(attributes["dilations"] or [1] * 3),
        "groups": attributes["group"],
    }


# The evaluator matches a class to a node by its name. Each class extends ONNX's own, in order to fall back on it.


class LayerNormalization(op_layer_normalization.LayerNormalization):
    def _run(self, x: Any, scale: Any, bias: Any = None, **attributes: Any) -> _Outputs:  # type: ignore[override]
        axes = _norm_axes(x, (scale, bias), attributes)
        if not axes:
            return super()._run(x, scale, bias, **attributes)
        y, mean, rstd = fastnorm.layer_norm(x, scale, bias, axis=axes, eps=attributes["epsilon"], return_stats=True)
        return y, mean.astype(np.float32), rstd.astype(np.float32)


class RMSNormalization(op_rms_normalization.RMSNormalization):
    def _run(self, x: Any, scale: Any, **attributes: Any) -> _Outputs:  # type: ignore[override]
        axes = _norm_axes(x, (scale,), attributes)
        if not axes:
            return super()._run(x, scale, **attributes)
        y: Any = fastnorm.rms_norm(x, scale, axis=axes, eps=attributes["epsilon"])
        return (y,)


class MatMul(op_matmul.MatMul):
    def _run(self, a: Any, b: Any) -> _Outputs:
        return (np.asarray(fastnorm.matmul(a, b)),)


class Softmax(op_softmax.Softmax):
    def _run(self, x: Any, axis: Any = None) -> _Outputs:
        if self.run_params["opsets"][""] < 13:  # before then, the axis had another meaning
            return super()._run(x, axis)
        return (fastnorm.softmax(x, self.axis if axis is None else axis),)  # type: ignore[attr-defined]


class Gelu(OpRun):
    def _run(self, x: Any, approximate: Any = "none") -> _Outputs:
        return (fastnorm.gelu(x, approximate=approximate),)


class Conv(op_conv.Conv):
    def _run(self, x: Any, weight: Any, bias: Any = None, **attributes: Any) -> _Outputs:  # type: ignore[override]
        options = _conv_options(x, attributes)
        if not options:
            return super()._run(x, weight, bias, **attributes)
        return (fastnorm.conv3d(x, weight, bias, **options),)


class ConvTranspose(op_conv_transpose.ConvTranspose):
    def _run(self, x: Any, weight: Any, bias: Any = None, **attributes: Any) -> _Outputs:  # type: ignore[override]
        options = _conv_options(x, attributes)
        if not options:
            return super()._run(x, weight, bias, **attributes)
        extra = tuple(attributes["output_padding"] or [0] * 3)
        return (fastnorm.conv_transpose3d(x, weight, bias, output_padding=extra, **options),)


OPERATORS: list[type[OpRun]] = [LayerNormalization, RMSNormalization, MatMul, Softmax, Gelu, Conv, ConvTranspose]
"""The value for ``ReferenceEvaluator(model, new_ops=...)``."""
