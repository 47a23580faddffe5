"""Sums, means, broadcasting and their gradients."""

import itertools

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from support import (
    EVERY_TAIL,
    assert_close,
    assert_exact,
    assert_within,
    bf16,
    cast,
    each_dtype,
    f16,
    f32,
    f64,
    integers,
    limits,
)

import fastnorm as fn
from fastnorm import reference as ref

each_reduction = pytest.mark.parametrize("name", ["sum", "mean"])


def check(rng, shape, axis, dtype, keepdims=False):
    x, note = integers(rng, shape, dtype), (shape, axis)
    total = fn.sum(x, axis, keepdims=keepdims)
    assert_exact(total, ref.sum(x, axis, keepdims=keepdims), dtype, note)
    assert_close(fn.mean(x, axis, keepdims=keepdims), ref.mean(x, axis, keepdims=keepdims), dtype, ulps=2, note=note)
    dy = integers(rng, total.shape, dtype)
    assert_exact(fn.sum_backward(dy, shape, axis), ref.sum_backward(dy, shape, axis), dtype, note)
    assert_close(fn.mean_backward(dy, shape, axis), ref.mean_backward(dy, shape, axis), dtype, ulps=2, note=note)


@pytest.mark.every_kernel
@each_dtype
def test_each_path(rng, dtype):
    for shape, axis in itertools.product([(3, 37, 67), (5, 1100, 3), (2, 3, 20_001)], [None, 0, 1, 2, (0, 2), (0, 1)]):
        check(rng, shape, axis, dtype)


@each_dtype
def test_every_length(rng, dtype):
    for n in [*EVERY_TAIL, 255, 257, 1023, 1024, 1025, 4097]:
        for shape, axis in ((5, n), 1), ((5, n), 0), ((n, 3), 0), ((3, 4, n), (0, 2)), ((2, 70, n % 140 + 1), 1):
            check(rng, shape, axis, dtype)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("shape", [(), (3, 2, 5, 4, 7), (4, 1, 3, 1, 18)])
def test_every_set_of_axes(rng, shape, keepdims):
    for count in range(len(shape) + 1):
        for axes in itertools.combinations(range(len(shape)), count):
            check(rng, shape, axes, f32, keepdims)


@each_reduction
@pytest.mark.parametrize(
    ("shape", "axes"), [((2, 3, 4), [2]), ((2, 3, 4), [2, 1]), ((2, 3, 4), [2, 1, 0]), ((2, 3, 1, 5, 6), [1, 2, 4])]
)
def test_list_of_axes(rng, name, shape, axes):
    x = rng.random(shape, f32)
    dy = rng.random(ref.sum(x, axes).shape, f32)
    results, expected = (
        [getattr(m, name)(x, axes), getattr(m, f"{name}_backward")(dy, shape, axes)] for m in (fn, ref)
    )
    assert_within(results, expected, f32, 1e-6, 0)


@pytest.mark.parametrize(
    ("small", "large"),
    [((3, 1), (2, 3, 4)), ((1,), (2, 3, 4, 5)), ((1, 1, 3, 1), (9, 8, 3, 7)), ((), (4,)), ((2,), (2,)), ((1,), (0,))],
)
def test_broadcast_and_its_gradient(rng, small, large):
    x, dy = rng.random(small, f32), rng.random(large, f32)
    results, expected = ([m.broadcast_to(x, large), m.broadcast_to_backward(dy, small)] for m in (fn, ref))
    assert_within(results, expected, f32, 1e-6, 0)


def test_broadcast_is_a_read_only_view():
    x = np.ones(3, f32)
    y = fn.broadcast_to(x, (4, 3))
    assert np.shares_memory(x, y)
    assert not y.flags.writeable


def test_small_terms_survive_a_large_one():
    x = np.ones((1001, 2), f32)
    x[0] = 2**24
    for total in fn.sum(x, 0), fn.sum(x.T.copy(), 1), fn.sum(x[::-1], 0), fn.broadcast_to_backward(x, (2,)):
        assert_allclose(total, 2**24 + 1000, rtol=2e-6)
    assert fn.sum(np.full(1000, 0.5, bf16)) == 500


@each_dtype
@pytest.mark.parametrize(
    ("shape", "axis"), [((2**21,), 0), ((2**19, 3), 0), ((2**15, 67), 0), ((2**16, 2, 5), (0, 2)), ((2, 2**19), 1)]
)
def test_long_sums_do_not_drift(dtype, shape, axis):
    x = np.full(shape, 0.01, dtype)
    total = fn.sum(x, axis)
    value = np.full(total.shape, float(x.flat[0]))
    ulps = 2**14 if dtype == f64 else 16  # float64 has no wider type to sum in
    assert_close(total, value * (x.size // total.size), dtype, ulps=ulps)
    assert_close(fn.mean(x, axis), value, dtype, ulps=ulps)


@pytest.mark.parametrize("dtype", [f32, f16, bf16])
@pytest.mark.parametrize("shape", [(2,), (1001,), (70, 3), (70, 67)])
def test_mean_whose_sum_overflows(rng, dtype, shape):
    x = cast(limits(dtype)[2] * rng.uniform(0.6, 0.9, shape), dtype)
    assert_close(fn.mean(x, 0), ref.mean(x, 0), dtype)
    assert_exact(fn.sum(x, 0), np.full(shape[1:], inf), dtype)


@each_dtype
def test_every_count_of_few_long_rows(rng, dtype):
    for rows in range(2, 27):
        x = integers(rng, (2, rows, 1030 + rows), dtype)
        assert_exact(fn.sum(x, 1), ref.sum(x, 1), dtype)
        x[1, :, -1] = 0.9 * limits(dtype)[2]
        expected = ref.mean(cast(x, f64) / 32, 1) * 32
        assert_close(fn.mean(x, 1), expected, dtype, size=abs(expected))


def test_edges():
    assert_allclose(fn.mean(f32([2e38, 3e38])), 2.5e38, rtol=1e-6)
    assert_exact(fn.sum(f32([[1, 2]]), ()), [[1, 2]], f32)
    assert_exact(fn.sum(np.ones((0, 2), f32), 0), [0, 0], f32)
    assert_exact(fn.sum(np.ones((0, 2), f32), 1), [], f32)
    assert_exact(fn.mean_backward(np.ones(2, f32), (0, 2), 0), np.ones((0, 2)), f32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_mean_of_nothing():
    assert_exact(fn.mean(np.ones((0, 2), f32), 0), [nan, nan], f32)


def test_mean_gradient_counts_beyond_float16():
    assert_exact(fn.mean_backward(f16(1024), (2**17,)), np.full(2**17, 2.0**-7), f16)


@each_dtype
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("width", [3, 37])
def test_bad_values_reach_only_their_own_sums(rng, dtype, axis, width):
    x = integers(rng, (70, width), dtype)
    x[0, 0], x[5, 1], x[69, -1], x[5, -1] = nan, inf, inf, -inf
    assert_exact(fn.sum(x, axis), ref.sum(x, axis), dtype)


@each_reduction
@each_dtype
def test_full_reduction_is_a_scalar(name, dtype):
    assert type(getattr(fn, name)(np.ones((2, 3), dtype))) is dtype


@each_reduction
@pytest.mark.parametrize("kind", [bool, np.int8, np.uint64, np.complex64, object])
def test_other_types_go_to_numpy(name, kind):
    x = np.arange(6).reshape(2, 3).astype(kind)
    assert_array_equal(getattr(fn, name)(x, [1]), getattr(np, name)(x, 1), strict=True)


@each_reduction
def test_masked_arrays_go_to_numpy(name):
    x = np.ma.masked_greater(f32([1, 3, 100]), 50)
    assert getattr(fn, name)(x) == getattr(np, name)(x)


@each_reduction
def test_numpy_keywords_and_casts_go_to_numpy(rng, name):
    x = integers(rng, (4, 5))
    for keywords in {"dtype": f64}, {"where": np.arange(5) > 1}:
        assert_array_equal(getattr(fn, name)(x, 1, **keywords), getattr(np, name)(x, 1, **keywords), strict=True)
    out = np.empty(4, f64)
    assert getattr(fn, name)(x, 1, out=out) is out
    assert_array_equal(out, getattr(np, name)(x, 1, out=np.empty(4, f64)))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_an_integer_matrix_goes_to_numpy_without_keepdims():
    assert fn.sum(np.matrix([[1, 2]])) == 3


@pytest.mark.parametrize("length", range(2, 27))
def test_tiny_rows_of_every_length(length, rng):
    x = rng.integers(-9, 10, (11, length + 3)).astype(np.float32)[:, :length]
    x[5, :2] = 3e38  # whose sum overflows, but not their mean
    np.testing.assert_allclose(fn.mean(x, 1), x.astype(np.float64).mean(1), rtol=1e-6)
