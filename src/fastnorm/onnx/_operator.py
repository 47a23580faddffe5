"""What the operators share: a node that the kernels do not cover goes to ONNX's own implementation."""

from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

Outputs = tuple[np.ndarray, ...]

_FLOATS = frozenset(map(np.dtype, [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]))


class _NotCoveredError(Exception):
    pass


def require(is_covered: object) -> None:
    """Leave this run of the node to ONNX's own implementation, unless the kernels cover it."""
    if not is_covered:
        raise _NotCoveredError


def are_floats(x: Any, *others: Any) -> bool:
    """Return whether the inputs are dense, and of one type that the kernels compute in. None is an absent input."""
    if not isinstance(x, np.ndarray) or x.dtype not in _FLOATS:
        return False
    return all(other is None or (isinstance(other, np.ndarray) and other.dtype == x.dtype) for other in others)


def attributes_of(operator: OpRun) -> dict[str, Any]:
    """Return the attributes that the operator's ``_run`` takes, with their defaults."""
    return {name: getattr(operator, name) for name in operator.attributes_names_}


class Operator(OpRun):
    """The evaluator matches a subclass to a node by its name, whatever the opset, and makes one instance a node."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.opset: int = self.run_params["opsets"][""]
        self._attributes = attributes_of(self)

    # The evaluator reads these several times a run, which is slow from the protobuf message.

    @cached_property
    def input(self) -> list[str]:
        return list(self.onnx_node.input)

    @cached_property
    def output(self) -> list[str]:
        return list(self.onnx_node.output)

    @cached_property
    def onnx_own(self) -> OpRun:
        """What a plain evaluator would run. It alone knows which class or function body serves this opset."""
        node, opsets = self.onnx_node, [helper.make_opsetid("", self.opset)]
        function = helper.make_function("", node.op_type, node.input, node.output, [node], opsets)
        return ReferenceEvaluator(function).rt_nodes_[0]

    def run(self, *inputs: Any, **options: Any) -> Outputs:
        try:
            if self.has_linked_attribute:
                return super().run(*inputs, **options)
            return self._run(*inputs, **self._attributes)  # ONNX's checks around this take longer than a small kernel
        except _NotCoveredError:
            pass  # so that an error of ONNX's is not chained to this one
        return self.onnx_own.run(*inputs, **options)
