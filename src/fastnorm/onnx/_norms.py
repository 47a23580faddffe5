"""The five normalisations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

import fastnorm
from fastnorm.onnx._operator import Operator, Outputs, are_floats, require


def _epsilon(attributes: dict[str, Any]) -> float:
    """Return the node's epsilon, if the kernels cover it and the type of its statistics."""
    require(attributes.get("stash_type", TensorProto.FLOAT) == TensorProto.FLOAT)
    require(0 <= attributes["epsilon"] < math.inf)
    return float(attributes["epsilon"])


def _trailing_axes(x: np.ndarray, parameters: Sequence[np.ndarray | None], axis: int) -> tuple[int, ...]:
    """Return the axes from `axis` on, if the parameters have their sizes."""
    require(are_floats(x, *parameters) and -x.ndim <= axis < x.ndim)
    # ONNX also lets the scale broadcast, or vary from row to row.
    require(all(p is None or p.shape == x.shape[axis:] for p in parameters))
    return tuple(range(axis % x.ndim, x.ndim))


def _require_one_for_each_channel(x: np.ndarray, *parameters: np.ndarray) -> None:
    require(are_floats(x) and x.ndim >= 2 and x.size)
    require(all(are_floats(p) and p.shape == x.shape[1:2] for p in parameters))


class LayerNormalization(Operator):
    def _run(self, x: Any, scale: Any, bias: Any = None, **attributes: Any) -> Outputs:
        axes = _trailing_axes(x, (scale, bias), attributes["axis"])
        y, mean, rstd = fastnorm.layer_norm(x, scale, bias, axis=axes, eps=_epsilon(attributes), return_stats=True)
        return y, mean.astype(np.float32), rstd.astype(np.float32)


class RMSNormalization(Operator):
    def _run(self, x: Any, scale: Any, **attributes: Any) -> Outputs:
        axes = _trailing_axes(x, (scale,), attributes["axis"])
        y: Any = fastnorm.rms_norm(x, scale, axis=axes, eps=_epsilon(attributes))
        return (y,)


class BatchNormalization(Operator):
    def _run(self, x: Any, scale: Any, bias: Any, mean: Any, var: Any, **attributes: Any) -> Outputs:
        # Training is asked for by `is_test` until opset 6, by further outputs until 13, and then by `training_mode`.
        require(self.opset >= 7 or attributes.get("is_test"))
        require(not any(self.output[1:]) and not attributes["training_mode"])
        _require_one_for_each_channel(x, scale, bias, mean, var)
        y: Any = fastnorm.batch_norm(x, scale, bias, mean=mean, var=var, eps=_epsilon(attributes))
        return (y,)


class InstanceNormalization(Operator):
    def _run(self, x: Any, scale: Any, bias: Any, **attributes: Any) -> Outputs:
        _require_one_for_each_channel(x, scale, bias)
        y: Any = fastnorm.group_norm(x, x.shape[1], scale, bias, eps=_epsilon(attributes))
        return (y,)


class GroupNormalization(Operator):
    def _run(self, x: Any, scale: Any, bias: Any, **attributes: Any) -> Outputs:
        require(self.opset >= 21)  # until then the scale and the bias had one value for each group
        _require_one_for_each_channel(x, scale, bias)
        y: Any = fastnorm.group_norm(x, attributes["num_groups"], scale, bias, eps=_epsilon(attributes))
        return (y,)
