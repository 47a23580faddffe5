"""ONNX files as native programs. ``import fastnorm.onnx as onnxruntime`` is all that a usual script needs.

``OPERATORS`` is the value for ``new_ops`` that puts ONNX's own ``ReferenceEvaluator`` on the same kernels, a node at a
time.
"""

from typing import Any

from fastnorm.onnx._interface import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from fastnorm.onnx._session import InferenceSession

__all__ = [
    "OPERATORS",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]


def __getattr__(name: str) -> Any:
    """Import the evaluator only for those who use it."""
    if name != "OPERATORS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fastnorm.onnx._evaluator import OPERATORS

    return OPERATORS
