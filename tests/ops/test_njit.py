"""The functions that work inside a user's ``@njit`` function."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from numpy.testing import assert_allclose
from processes import run_alone

import fastnorm as fn
from fastnorm import reference as ref

each_type = pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])


@numba.njit
def norms(x, weight, bias):
    return fn.layer_norm(x, weight, bias, eps=1e-3), fn.rms_norm(x), fn.softmax(x, axis=-1)


@numba.njit
def product(a, b):
    return fn.matmul(a, b)


@each_type
def test_norms_and_softmax(rng, dtype, tolerance):
    for shape in (2, 3, 1), (1, 5, 67), (2, 1, 1000), (0, 2, 4):
        x, (weight, bias) = (10 + rng.standard_normal(shape)).astype(dtype), rng.standard_normal((2, shape[-1]))
        wants = ref.layer_norm(x, weight, bias, eps=1e-3), ref.rms_norm(x), ref.softmax(x)
        for got, want in zip(norms(x, weight, bias), wants, strict=True):
            assert (got.dtype, got.shape) == (dtype, shape)
            assert_allclose(got, want, rtol=tolerance, atol=tolerance)


@each_type
def test_matmul(rng, dtype, tolerance):
    for rows, depth, columns in (1, 1, 1), (7, 600, 70), (3, 0, 2), (0, 2, 3):
        a, b = rng.standard_normal((rows, depth)).astype(dtype), rng.standard_normal((depth, columns)).astype(dtype)
        assert_allclose(product(a, b), ref.matmul(a, b), rtol=tolerance, atol=20 * tolerance)


def in_a_prange():
    @numba.njit(parallel=True)
    def blocks(x, weight):
        y = np.empty_like(x)
        for index in numba.prange(len(x)):
            y[index] = fn.softmax(fn.matmul(fn.rms_norm(x[index]), weight))
        return y

    x = np.random.default_rng(0).standard_normal((8, 40, 40), np.float32)
    print(np.allclose(blocks(x, x[0]), ref.softmax(ref.matmul(ref.rms_norm(x), x[0])), atol=1e-5))


def test_inside_a_prange():
    assert run_alone(in_a_prange) == "True\n"


def test_bad_arguments_are_refused():
    x = np.ones((2, 3, 4), np.float32)
    with pytest.raises(ValueError, match="weight"):
        norms(x, np.ones(3), np.ones(4))
    with pytest.raises(ValueError, match="columns"):
        product(x[0], x[0])
    with pytest.raises(TypingError, match="expected a float32 or float64 array"):
        product(x, x)
    with pytest.raises(ValueError, match="axis"):
        numba.njit(lambda x: fn.softmax(x, 0))(x)
