"""The table from ONNX's operators to the IR. An entry takes the node's `Site` and its inputs, and returns its outputs.

An operator that the standard defines by others needs no entry: the importer writes that definition out.
"""

from collections.abc import Callable
from typing import Any

from fastnorm.onnx._operators import (
    elementwise,
    indexing,
    layers,
    microsoft,
    quantized,
    recurrent,
    reductions,
    requantized,
    resize,
    shapes,
    windows,
)

_STANDARD = elementwise, indexing, layers, quantized, recurrent, reductions, resize, shapes, windows
OPERATORS: dict[str, Callable[..., Any]] = {
    name: translate for family in (*_STANDARD, microsoft, requantized) for name, translate in family.OPERATORS.items()
}
