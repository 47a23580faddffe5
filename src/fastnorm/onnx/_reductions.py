"""ReduceMean and Softmax."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import fastnorm
from fastnorm.onnx._operator import Operator, Outputs, are_floats, require


class ReduceMean(Operator):
    def _run(self, x: Any, axes_input: Any = None, **attributes: Any) -> Outputs:
        axes = attributes.get("axes") if axes_input is None else axes_input.ravel().tolist()  # an input from opset 18
        require(are_floats(x) and (axes or not attributes["noop_with_empty_axes"]))
        return (np.asarray(fastnorm.mean(x, tuple(axes) if axes else None, keepdims=bool(attributes["keepdims"]))),)


class Softmax(Operator):
    def _run(self, x: Any, axis: Any) -> Outputs:
        if self.opset < 13:  # until then the default was 1, and all later axes took part
            is_given = any(attribute.name == "axis" for attribute in self.onnx_node.attribute)
            axis = range(normalize_axis_index(axis if is_given else 1, x.ndim), x.ndim)
        return (fastnorm.softmax(x, axis),)
