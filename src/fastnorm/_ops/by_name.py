"""The public functions by their names, for the examples, which lie below the package's own namespace."""

import importlib
from collections.abc import Callable
from typing import Any

from fastnorm._ops.families import FAMILIES

_MODULES = [*(f"{family}.api" for family in FAMILIES), "norm.channel_api", "gemm.packed_weight", "conv.packed_filter"]


def function_of(name: str) -> Callable[..., Any]:
    modules = (importlib.import_module(f"fastnorm._ops.{each}") for each in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
