"""Calls of the elementwise operations, for warm-up, the demo and the tests."""

from collections.abc import Iterator

import numpy as np

from fastnorm._ops.common.example import Demo, Example, WarmUpOnly, data


def _paths() -> Iterator[Example]:
    for name, shape in {"short": (9, 3), "tails": (7, 67), "long": (3, 9001), "large": (515, 517)}.items():
        x = data(*shape)
        yield Example("gelu", name, x)
        yield Example("silu", name, x)
        yield Example("swiglu", name, x, x)
        yield Example("erf", name, x)
        yield Example("gelu_backward", name, x, x)
        yield Example("silu_backward", name, x, x)
        yield Example("swiglu_backward", name, x, x, x)
    yield Example("gelu", "tanh", data(7, 67), approximate="tanh")
    yield Example("gelu_backward", "tanh", data(7, 67), data(7, 67), approximate="tanh")
    yield WarmUpOnly("swiglu_backward", "dup alone", data(3), data(3), data(3), needs=(False, True))


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def _silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))


def _erf(x: np.ndarray) -> np.ndarray:
    """Formula 7.1.26 of Abramowitz and Stegun, since NumPy has none."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.copysign(1 - series * np.exp(-x * x), x)


def _gelu_backward(dy: np.ndarray, x: np.ndarray) -> np.ndarray:
    return dy * (0.5 + 0.5 * _erf(0.7071067812 * x) + 0.3989422804 * x * np.exp(-0.5 * x * x))


def _silu_backward(dy: np.ndarray, x: np.ndarray) -> np.ndarray:
    sigmoid = 1 / (1 + np.exp(-x))
    return dy * sigmoid * (1 + x * (1 - sigmoid))


def _swiglu_backward(dy: np.ndarray, gate: np.ndarray, up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sigmoid = 1 / (1 + np.exp(-gate))
    gated = dy * sigmoid
    return gated * up * (1 + gate * (1 - sigmoid)), gated * gate


def _demos() -> Iterator[Demo]:
    title, x = "1024 x 768", data(1024, 768)
    yield Demo("gelu", f"{title}, tanh form", x, approximate="tanh", numpy=_gelu_tanh)  # NumPy has no erf
    yield Demo("silu", title, x, numpy=_silu)
    yield Demo("swiglu", title, x, x, numpy=lambda gate, up: _silu(gate) * up)
    yield Demo("erf", title, x, numpy=_erf)
    yield Demo("gelu_backward", title, x, x, numpy=_gelu_backward)
    yield Demo("silu_backward", title, x, x, numpy=_silu_backward)
    yield Demo("swiglu_backward", title, x, x, x, numpy=_swiglu_backward)


EXAMPLES = [*_paths(), *_demos()]
