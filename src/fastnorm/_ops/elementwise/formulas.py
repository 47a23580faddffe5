"""What each operation computes of one vector. Those that an epilogue applies too are in `_simd/math.py`."""

from fastnorm._simd import math
from fastnorm._simd.value import Value


def swiglu(gate: Value, up: Value) -> Value:
    return math.silu(gate) * up


def gelu_backward(dy: Value, x: Value) -> Value:
    return dy * math.gelu_slope(x)


def gelu_tanh_backward(dy: Value, x: Value) -> Value:
    return dy * math.gelu_tanh_slope(x)


def silu_backward(dy: Value, x: Value) -> Value:
    return dy * math.silu_slope(x)


def swiglu_backward(dy: Value, gate: Value, up: Value) -> tuple[Value, Value]:
    """The two share their exponential. A slope of 0 comes in before dy * up can overflow."""
    return dy * (up * math.silu_slope(gate)), swiglu(gate, dy)
