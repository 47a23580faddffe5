"""Erf, Gelu and arithmetic."""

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
        return (np.asarray(y),)


class _Arithmetic(Operator):
    """NumPy's function, as in ONNX's own operator, but without the three rounds of checks that follow it there."""

    _function: np.ufunc

    def _run(self, a: Any, b: Any, **attributes: Any) -> Outputs:
        require(are_floats(a, b) and not attributes)  # which set the broadcasting until opset 7
        return (np.asarray(self._function(a, b)),)


class Add(_Arithmetic):
    _function = np.add


class Sub(_Arithmetic):
    _function = np.subtract


class Mul(_Arithmetic):
    _function = np.multiply


class Div(_Arithmetic):
    _function = np.divide
