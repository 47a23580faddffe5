"""GELU, SiLU, SwiGLU, their gradients and erf: right to a few ulp, and at NaN and inf."""

import numpy as np
import pytest
from layouts import at_offset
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


def error_size(name, x, size, factor):
    """What the ulps are of, for a value of this size that is an exponential times no more than `factor`."""
    tail = np.nan_to_num(cast(x, f64)).clip(-40, 0)
    # In the tail GELU is exp(-z) for a z that is itself rounded, which costs about z ulp.
    z = {"silu": 0, "gelu": tail**2 / 2, "gelu_tanh": -1.6 * (tail + 0.045 * tail**3)}[name]
    eps, tiny, _ = limits(compute_type(x.dtype))
    underflow = np.where(tail < -8, factor * tiny, tiny) / eps  # the exponential may vanish before the product does
    return size * (1 + z / 2) + underflow


def assert_activation(got, name, x):
    """A few ulp of each value itself, in the negative tail too."""
    want = activate(ref, name, x)
    assert_close(got, want, x.dtype, size=error_size(name, x, np.abs(want), 256), ulps=4, note=(name, x.shape))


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


@pytest.mark.every_kernel
@each_dtype
def test_erf_over_the_whole_range(dtype):
    x = whole_range(dtype)
    want = ref.erf(x)
    assert_close(fn.erf(x), want, dtype, size=np.abs(want), ulps=2)
    y = fn.erf(cast([nan, inf, -inf, -0.0, 0.0], dtype))
    assert_exact(y, [nan, 1, -1, 0, 0], dtype)
    assert np.signbit(y[3:]).tolist() == [True, False]


def differentiate(module, name, dy, x):
    if name == "silu":
        return module.silu_backward(dy, x)
    return module.gelu_backward(dy, x, approximate="tanh" if name == "gelu_tanh" else "none")


@pytest.mark.every_kernel
@each_activation
@each_dtype
def test_slopes_over_the_whole_range(name, dtype):
    x = whole_range(dtype)
    dy = np.full_like(x, -2)
    want = differentiate(ref, name, dy, x)
    # The slope crosses zero near -1, where its two terms cancel. Everywhere else it is right relative to itself.
    size = np.where(np.abs(np.nan_to_num(cast(x, f64)) + 1) < 1, 1, np.abs(want))
    assert_close(differentiate(fn, name, dy, x), want, dtype, size=error_size(name, x, size, 1024), ulps=4)


@each_activation
@each_dtype
def test_slopes_at_the_limits(name, dtype):
    dy, x = cast([[3, 3, 3, 3, nan, inf, inf], [nan, inf, -inf, 0, 1, 1, -inf]], dtype)
    for module in fn, ref:
        assert_close(cast(differentiate(module, name, dy, x), dtype), [nan, 3, 0, 1.5, nan, inf, nan], dtype)


@pytest.mark.every_kernel
@each_dtype
def test_swiglu_backward_at_every_length(rng, dtype):
    for width in [0, *EVERY_TAIL, 30_001]:
        arrays = np.split(normal(rng, (3, 3 * width), dtype), 3, axis=1)
        both = fn.swiglu_backward(*arrays)
        for index, want in enumerate(ref.swiglu_backward(*arrays)):
            assert_close(both[index], want, dtype, note=width)
            alone = fn.swiglu_backward(*arrays, needs=(index == 0, index == 1))
            assert alone[1 - index] is None
            assert_exact(alone[index], both[index], dtype)


def test_swiglu_backward_of_a_closed_gate_does_not_overflow():
    assert_exact(np.array(fn.swiglu_backward(*f32([[1e30], [-inf], [1e30]]))), [[0], [0]], f32)


@pytest.mark.parametrize("offset", [0, 4])
def test_swiglu_backward_past_the_caches(rng, offset):
    small = normal(rng, (3, 1001))
    dy, gate, up = np.tile(small, 2000)
    dy, up = at_offset(dy, 0), at_offset(up, offset)
    fn.swiglu_backward(dy, gate, up, out=(dy, up))
    for got, want in zip((dy, up), fn.swiglu_backward(*small), strict=True):
        assert (got.reshape(-1, 1001) == want).all()
