"""The planners for quantised files as functions of arrays, since they have no public one."""

import numpy as np

from fastnorm._ops.gemm.integer import plan as planners
from fastnorm._plan.operation import operation
from fastnorm._plan.roles import OptionalWords, Words
from fastnorm._simd.element import BYTE, ELEMENTS, FLOAT32


@operation
def _integer_linear(
    plan,
    x: Words,
    x_zero: Words,
    panels: Words,
    columns: Words,
    limits: Words,
    scale: OptionalWords,
    x_scale: OptionalWords,
    bias: OptionalWords,
    residual: OptionalWords,
    *,
    layout,
    dtype,
    activation,
):
    out = plan.result("out", None, (*x.shape[:-1], layout.features), ELEMENTS[np.dtype(dtype)])
    arrays = panels, columns, limits
    planners.integer_linear(plan, x, x_zero, arrays, layout, out, scale, x_scale, bias, activation, residual)
    return out


def integer_linear(
    x, x_zero, weight, dtype=np.int32, scale=None, x_scale=None, bias=None, activation=None, residual=None
):
    return _integer_linear(
        (weight.layout, dtype, activation), x, x_zero, *weight.arrays, scale, x_scale, bias, residual
    )


@operation
def _quantize(plan, x: Words):
    parameters, out = plan.result("parameters", None, (2,), FLOAT32), plan.result("out", None, x.shape, BYTE)
    planners.dynamic_range(plan, x, parameters)
    planners.quantize_bytes(plan, x, parameters, out)
    return out, parameters


def quantize(x):
    """The bytes, the scale and the zero point."""
    out, (scale, zero) = _quantize((), x)
    return out, scale, zero
