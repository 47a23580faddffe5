"""GELU, SiLU, SwiGLU and softmax: right to a few ulp, and at NaN and inf."""

import numpy as np
import pytest
from numpy import inf, nan
from support import (
    EVERY_TAIL,
    assert_close,
    assert_exact,
    cast,
    compute_type,
    each_dtype,
    every_value,
    f32,
    f64,
    limits,
    normal,
)

import fastnorm as fn
from fastnorm import reference as ref

each_activation = pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu"])


def activate(module, name, x):
    return module.silu(x) if name == "silu" else module.gelu(x, approximate="tanh" if name == "gelu_tanh" else "none")


def assert_activation(got, name, x):
    """A few ulp of each value itself, in the negative tail too."""
    want, tail = activate(ref, name, x), np.nan_to_num(cast(x, f64)).clip(-40, 0)
    # In the tail GELU is exp(-z) for a z that is itself rounded, which costs about z ulp.
    z = {"silu": 0, "gelu": tail**2 / 2, "gelu_tanh": -1.6 * (tail + 0.045 * tail**3)}[name]
    eps, tiny, _ = limits(compute_type(x.dtype))
    underflow = np.where(tail < -8, 256 * tiny, tiny) / eps  # the exponential may vanish just before the product does
    assert_close(got, want, x.dtype, size=np.abs(want) * (1 + z / 2) + underflow, ulps=4, note=(name, x.shape))


def whole_range(dtype):
    if np.dtype(dtype).itemsize == 2:
        return every_value(dtype)
    _, tiny, largest = limits(dtype)
    sizes = np.concatenate(
        [np.linspace(0, 12, 40_001), np.linspace(12, 800, 8000), np.geomspace(tiny, largest / 2, 4000)]
    )
    return cast(np.concatenate([sizes, -sizes, [largest, -largest]]), dtype)


@pytest.mark.every_kernel
@each_activation
@each_dtype
def test_accuracy_over_the_whole_range(name, dtype):
    x = whole_range(dtype)
    assert_activation(activate(fn, name, x), name, x)


@each_activation
@pytest.mark.parametrize("dtype", [f32, f64])
def test_accuracy_when_fused_into_linear(name, dtype):
    x = whole_range(dtype)[::7, None]
    assert_activation(fn.linear(x, fn.pack_weight(np.ones((1, 1), dtype)), activation=name), name, x)


@each_activation
@each_dtype
def test_limits_and_signed_zeros(name, dtype):
    y = activate(fn, name, cast([nan, inf, -inf, -0.0, 0.0], dtype))
    assert_exact(y, [nan, inf, 0, 0, 0], dtype)
    assert np.signbit(y[2:]).tolist() == [True, True, False]


@each_activation
@each_dtype
def test_every_length(rng, name, dtype):
    for shape in [(), 0, *EVERY_TAIL, (3, 5, 7)]:
        x = normal(rng, shape, dtype)
        assert_activation(activate(fn, name, x), name, x)


@pytest.mark.every_kernel
@each_dtype
def test_swiglu_on_the_halves_of_one_projection(rng, dtype):
    for width in [0, *EVERY_TAIL, 30_001]:
        gate, up = np.split(normal(rng, (3, 2 * width), dtype), 2, axis=1)
        want = ref.swiglu(gate, up)
        for arguments in (gate, up), (gate.copy(), up.copy()):
            assert_close(fn.swiglu(*arguments), want, dtype, size=np.abs(want), ulps=5, note=width)


@each_dtype
def test_swiglu_at_nan_and_inf(dtype):
    gate, up = cast([[nan, 1, inf, -inf, 0, -inf], [1, nan, -2, 2, inf, inf]], dtype)
    assert_exact(fn.swiglu(gate, up), [nan, nan, -inf, 0, nan, nan], dtype)


def check_softmax(x, axis=-1):
    want = ref.softmax(x, axis)
    eps, tiny, _ = limits(compute_type(x.dtype))
    # Subtracting the maximum rounds, and the exponential magnifies that by the size of the difference.
    size = want * (1 - np.log(np.maximum(want, tiny)) / 8) + tiny / eps
    assert_close(fn.softmax(x, axis), want, x.dtype, size=size, note=(x.shape, axis))


@pytest.mark.every_kernel
@each_dtype
def test_softmax_at_every_length(rng, dtype):
    for n in [*EVERY_TAIL, 1023, 1025, 4099]:
        check_softmax(cast(4 * rng.standard_normal((1 + n % 9, n)), dtype))
        check_softmax(cast(4 * rng.standard_normal((2, 5, n)), dtype), 1)


@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (300_001,), (20_001, 3), (0, 3), (3, 0)])
def test_softmax_along_every_axis(rng, shape):
    x = normal(rng, shape)
    for axis in range(-1, x.ndim):
        check_softmax(x, axis)


@each_dtype
@pytest.mark.parametrize("width", [1, 3, 37, 1100])
def test_softmax_of_hard_rows(rng, dtype, width):
    largest = limits(dtype)[2]
    x = rng.standard_normal((12, width))
    x[0] += 10_000
    x[1] -= 10_000  # spare lanes that held zeros would win the maximum
    x[2] *= 100
    x[3] = largest * rng.uniform(-1, 1, width)
    x[4] = -largest
    x[5:8] = -inf
    x[6, -1], x[7, -1], x[8, 0], x[9, -1], x[10, ::2] = 5, nan, nan, inf, -inf
    check_softmax(cast(x, dtype))
    check_softmax(cast(x.T.copy(), dtype), 0)
