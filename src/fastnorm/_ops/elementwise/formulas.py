"""What each operation computes of one vector. Those that an epilogue applies too are in `_simd/math.py`."""

from fastnorm._simd import math
from fastnorm._simd.value import Value


def swiglu(gate: Value, up: Value) -> Value:
    return math.silu(gate) * up
