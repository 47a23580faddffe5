"""Erf, Gelu and Pow."""

from typing import Any

import numpy as np

import fastnorm
from fastnorm.onnx._operator import Operator, Outputs, are_floats, require


class Erf(Operator):
    def _run(self, x: Any) -> Outputs:
        require(are_floats(x))
        return (fastnorm.erf(x),)


class Gelu(Operator):
    def _run(self, x: Any, approximate: Any = "none") -> Outputs:
        return (fastnorm.gelu(x, approximate=approximate),)


class Pow(Operator):
    """Squares and cubes, as in a norm or a GELU that is spelled out in nodes. Multiplying is faster than ``pow``."""

    def _run(self, x: Any, exponent: Any, **attributes: Any) -> Outputs:
        require(are_floats(x) and x.itemsize > 2)  # a 16-bit cube would be rounded twice
        require(not attributes and exponent.size == 1 and exponent.ndim <= x.ndim and exponent.item() in (2, 3))
        with np.errstate(all="ignore"):  # ONNX's own is silent too
            y = np.square(x)
            if exponent.item() == 3:
                y *= x
        return (y,)
