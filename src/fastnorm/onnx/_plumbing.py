"""Nodes that only move data. They need no kernel, but are so many that the evaluator's checks on them add up."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from fastnorm.onnx._operator import Operator, Outputs, attributes_of, require


class Constant(Operator):
    def _run(self, value: Any = None, **others: Any) -> Outputs:
        require(isinstance(value, np.ndarray) and not others)
        return (value,)


class _Unwrapped(Operator):
    """ONNX's own code for a node of one output, without the logging and the checks around it."""

    @cached_property
    def _compute(self) -> Callable[..., Outputs]:
        return partial(self.onnx_own._run, **attributes_of(self.onnx_own))

    def _run(self, *inputs: Any, **_: Any) -> Outputs:
        require(not self.has_linked_attribute)
        return (np.asarray(self._compute(*inputs)[0]),)


class Concat(_Unwrapped):
    pass


class Gather(_Unwrapped):
    pass


class Reshape(_Unwrapped):
    pass


class Shape(_Unwrapped):
    pass


class Transpose(_Unwrapped):
    pass


class Unsqueeze(_Unwrapped):
    pass
