"""Calls of the elementwise operations, for warm-up, the demo and the tests."""

from collections.abc import Iterator

import numpy as np

from fastnorm._ops.common.example import Demo, Example, data


def _paths() -> Iterator[Example]:
    for name, shape in {"short": (9, 3), "tails": (7, 67), "long": (3, 9001), "large": (515, 517)}.items():
        x = data(*shape)
        yield Example("gelu", name, x)
        yield Example("silu", name, x)
        yield Example("swiglu", name, x, x)
    yield Example("gelu", "tanh", data(7, 67), approximate="tanh")


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def _silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))


def _demos() -> Iterator[Demo]:
    title, x = "1024 x 768", data(1024, 768)
    yield Demo("gelu", f"{title}, tanh form", x, approximate="tanh", numpy=_gelu_tanh)  # NumPy has no erf
    yield Demo("silu", title, x, numpy=_silu)
    yield Demo("swiglu", title, x, x, numpy=lambda gate, up: _silu(gate) * up)


EXAMPLES = [*_paths(), *_demos()]
