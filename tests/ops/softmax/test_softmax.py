"""Softmax: right to a few ulp along any axis, and at NaN and inf."""

import numpy as np
import pytest
from numpy import inf, nan
from support import (
    EVERY_TAIL,
    assert_close,
    cast,
    compute_type,
    each_dtype,
    limits,
    normal,
)

import fastnorm as fn
from fastnorm import reference as ref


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


def check_backward(dy, y, axis=-1):
    assert_close(fn.softmax_backward(dy, y, axis), ref.softmax_backward(dy, y, axis), y.dtype, size=4, note=y.shape)


@pytest.mark.every_kernel
@each_dtype
def test_gradient_at_every_length(rng, dtype):
    for n in [0, *EVERY_TAIL, 1023, 4099]:
        for shape, axis in ((1 + n % 9, n), -1), ((2, 5, n), 1):
            check_backward(normal(rng, shape, dtype), cast(ref.softmax(normal(rng, shape), axis), dtype), axis)


@pytest.mark.parametrize("width", [3, 1100])
def test_gradient_keeps_nan_within_its_row(rng, width):
    dy, y = normal(rng, (6, width)), fn.softmax(normal(rng, (6, width)))
    dy[1, 0], y[3, -1], y[4] = nan, nan, 0
    check_backward(dy, y)
    assert not fn.softmax_backward(dy, y)[4].any()
