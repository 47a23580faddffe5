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
    y = x * x
    y *= 0.7978845608 * 0.044715
    y += 0.7978845608
    y *= x
    np.tanh(y, out=y)
    y += 1
    y *= x
    y *= 0.5
    return y


def _over_one_plus_exp(numerator: np.ndarray | float, x: np.ndarray) -> np.ndarray:
    """``numerator / (1 + exp(-x))``, in one new array."""
    y = -x
    np.exp(y, out=y)
    y += 1
    return np.divide(numerator, y, out=y)


def _silu(x: np.ndarray) -> np.ndarray:
    return _over_one_plus_exp(x, x)


def _swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    y = _silu(gate)
    y *= up
    return y


def _erf_and_bell(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """erf(x), by formula 7.1.26 of Abramowitz and Stegun since NumPy has none, and the exp(-x * x) that it takes."""
    t = np.abs(x)
    t += 1 / 0.3275911
    np.divide(1 / 0.3275911, t, out=t)
    y = -1.061405429 * t
    for coefficient in -1.453152027, 1.421413741, -0.284496736, 0.254829592:
        y -= coefficient
        y *= t
    bell = np.negative(x, out=t)
    bell *= x
    y *= np.exp(bell, out=bell)
    y += 1
    return np.copysign(y, x, out=y), bell


def _gelu_backward(dy: np.ndarray, x: np.ndarray) -> np.ndarray:
    dx, bell = _erf_and_bell(0.7071067812 * x)
    bell *= x
    bell *= 0.7978845608
    dx += bell
    dx += 1
    dx *= 0.5
    dx *= dy
    return dx


def _silu_gradients(dy: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradient of SiLU, and ``dy * sigmoid(x)``."""
    gated = _over_one_plus_exp(1, x)
    dx = 1 - gated
    dx *= x
    dx += 1
    gated *= dy
    dx *= gated
    return dx, gated


def _swiglu_backward(dy: np.ndarray, gate: np.ndarray, up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    dgate, dup = _silu_gradients(dy, gate)
    dgate *= up
    dup *= gate
    return dgate, dup


def _demos() -> Iterator[Demo]:
    title, x = "1024 x 768", data(1024, 768)
    yield Demo("gelu", f"{title}, tanh form", x, approximate="tanh", numpy=_gelu_tanh)  # NumPy has no erf
    yield Demo("silu", title, x, numpy=_silu)
    yield Demo("swiglu", title, x, x, numpy=_swiglu)
    yield Demo("erf", title, x, numpy=lambda x: _erf_and_bell(x)[0])
    yield Demo("gelu_backward", title, x, x, numpy=_gelu_backward)
    yield Demo("silu_backward", title, x, x, numpy=lambda dy, x: _silu_gradients(dy, x)[0])
    yield Demo("swiglu_backward", title, x, x, x, numpy=_swiglu_backward)


EXAMPLES = [*_paths(), *_demos()]
