"""`layer_norm`, `rms_norm`, `softmax` and `matmul` inside a user's `@njit` function.

They take float32 and float64 arrays, work on the last axis or on 2-D operands, and run on the calling thread.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload, register_jitable

from fastnorm._ops.gemm.api import matmul
from fastnorm._ops.njit import serial
from fastnorm._ops.norm.api import layer_norm, rms_norm
from fastnorm._ops.softmax.api import softmax


def _require_floats(ndim: int | None = None, **arrays: Any) -> None:
    for name, array in arrays.items():
        is_float = isinstance(array, types.Array) and array.dtype in (types.float32, types.float64)
        if not is_float or array.ndim == 0 or ndim not in (None, array.ndim):
            raise TypingError(f"{name} is {array}, expected a float32 or float64 array of {ndim or '1 or more'} axes")


def _is_absent(argument: Any) -> bool:
    return argument is None or isinstance(argument, (types.NoneType, types.Omitted))


def _parameter(parameter: Any, x: Any) -> Any:
    """A weight or a bias, contiguous and of x's type; or None."""


@overload(_parameter)
def _parameter_for(parameter: Any, x: Any) -> Any:
    def absent(parameter: Any, x: Any) -> Any:
        return None

    def converted(parameter: Any, x: Any) -> Any:
        if parameter.size != x.shape[-1]:
            raise ValueError("weight or bias has another size than the last axis of x, expected the same")
        return np.ascontiguousarray(np.asarray(parameter, x.dtype))

    if _is_absent(parameter):
        return absent
    _require_floats(1, weight_or_bias=parameter)
    return converted


@register_jitable
def _rows_of(x: Any, axis: int) -> tuple[Any, Any, int]:
    """A contiguous x, room for the result, and the number of rows."""
    if axis != -1 and axis != x.ndim - 1:
        raise ValueError("axis is not the last one, which alone is served in compiled code")
    return np.ascontiguousarray(x), np.empty(x.shape, x.dtype), x.size // max(x.shape[-1], 1)


def _norm_overload(rows_kernel: Any) -> Any:
    def typer(x: Any, weight: Any = None, bias: Any = None, axis: Any = -1, eps: Any = 1e-5) -> Any:
        def run(x: Any, weight: Any = None, bias: Any = None, axis: Any = -1, eps: Any = 1e-5) -> Any:
            if not 0 <= eps < np.inf:
                raise ValueError("eps is negative or not finite, expected a finite number of at least 0")
            dense, y, rows = _rows_of(x, axis)
            rows_kernel(dense, _parameter(weight, x), _parameter(bias, x), y, rows, x.shape[-1], np.float64(eps))
            return y

        _require_floats(x=x)
        return run

    return typer


overload(layer_norm)(_norm_overload(serial.layer_norm_rows))
overload(rms_norm)(_norm_overload(serial.rms_norm_rows))


@overload(softmax)
def _softmax(x: Any, axis: Any = -1) -> Any:
    def run(x: Any, axis: Any = -1) -> Any:
        dense, y, rows = _rows_of(x, axis)
        serial.softmax_rows(dense, y, rows, x.shape[-1])
        return y

    _require_floats(x=x)
    return run


@overload(matmul)
def _matmul(a: Any, b: Any) -> Any:
    _require_floats(2, a=a, b=b)
    dtype = np.float64 if types.float64 in (a.dtype, b.dtype) else np.float32

    def run(a: Any, b: Any) -> Any:
        (rows, depth), columns = a.shape, b.shape[1]
        if depth != b.shape[0]:
            raise ValueError("a has another number of columns than b has rows, expected the same")
        if depth == 0:
            return np.zeros((rows, columns), dtype)
        y = np.empty((rows, columns), dtype)
        serial.multiply_matrices(
            np.ascontiguousarray(np.asarray(a, dtype)),
            np.ascontiguousarray(np.asarray(b, dtype)),
            y,
            rows,
            depth,
            columns,
        )
        return y

    return run
