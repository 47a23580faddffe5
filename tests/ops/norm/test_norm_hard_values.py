"""Rows on which a careless norm fails, in every norm, type and width, forward and backward."""

import numpy as np
import pytest
from norm_checks import check_norm, each_kind, each_norm, hard_rows, norm_inputs
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_close, assert_exact, bf16, cast, each_16_bit_dtype, each_dtype, f16, f32, f64, normal

import fastnorm as fn
from fastnorm import reference as ref


def check_kind(rng, name, kind, widths, dtype):
    for width in widths:
        z, eps = hard_rows(rng, kind, width, dtype)
        for layout, axis in (z, -1), (np.stack([z.T, z.T[::-1]]).copy(), 1):
            inputs, options = norm_inputs(name, layout)
            check_norm(rng, name, inputs, axis=axis, eps=eps, **options)


@each_norm
@each_dtype
@each_kind
def test_hard_rows(rng, name, dtype, kind):
    check_kind(rng, name, kind, [1, 3, 16, 67, 1001, 2100], dtype)


@pytest.mark.every_kernel
@each_norm
@each_dtype
def test_rescaled_rows(rng, name, dtype):
    for kind in "sums overflow", "squares vanish":
        check_kind(rng, name, kind, [37], dtype)


@each_dtype
@each_kind
def test_hard_rows_in_the_inference_norms(rng, dtype, kind):
    for width in 1, 6, 67, 2100:
        z, eps = hard_rows(rng, kind, width, dtype)
        half = cast(cast(z, f64) / 2, dtype)
        grouped = z.reshape(11, 1 if width % 2 else 2, -1)
        for name, arguments in ("add_layer_norm", (half, half)), ("add_rms_norm", (half, half)):
            got, want = (getattr(m, name)(*arguments, eps=eps)[0] for m in (fn, ref))
            assert_close(got, want, dtype, size=1 + np.abs(want), ulps=16, note=(name, width))
        got, want = (m.group_norm(grouped, 1, eps=eps) for m in (fn, ref))
        assert_close(got, want, dtype, size=1 + np.abs(want), ulps=16, note=("group_norm", width))


def test_known_values_far_from_zero():
    x, dy = f32([0, 0.25, 1]) + f32(3e6), f32([1, 0, 0])
    y, mean, rstd = fn.layer_norm(x, return_stats=True)
    assert_allclose(y, ref.layer_norm([0, 0.25, 1]), rtol=1e-5)
    expected = ref.layer_norm_backward(dy, [0, 0.25, 1])[0]
    assert_allclose(fn.layer_norm_backward(dy, x)[0], expected, rtol=1e-4)
    assert_allclose(fn.layer_norm_backward(dy, x, mean=mean, rstd=rstd)[0], expected, rtol=1e-4)


@each_dtype
@pytest.mark.parametrize("name", ["layer_norm", "deep_norm"])
@pytest.mark.parametrize("width", [1, 7, 768, 1001])
def test_constant_row_gives_exactly_the_bias(name, dtype, width):
    for shape, axis in ((width,), -1), ((1, width, 19), 1):
        inputs, options = norm_inputs(name, np.full(shape, 777.7, dtype))
        w, b = np.full(width, 2, dtype), np.full(width, 0.5, dtype)
        assert_exact(getattr(fn, name)(*inputs, w, b, axis=axis, **options), np.full(shape, 0.5), dtype)
        gradients = getattr(fn, f"{name}_backward")(np.full(shape, 2, dtype), *inputs, w, axis=axis, **options)
        assert_exact(gradients[-2], np.zeros(width), dtype)


def test_gradient_at_a_zero_row_is_set_by_eps():
    dy, x = f32([1, 2, 6]), np.zeros(3, f32)
    assert_allclose(fn.rms_norm_backward(dy, x, eps=1e-4)[0], 100 * dy, rtol=1e-6)
    assert_allclose(fn.layer_norm_backward(dy, x, eps=1e-4)[0], 100 * (dy - 3), rtol=1e-6)


@pytest.mark.parametrize(("dtype", "unit"), [(f16, 100), (f32, 1e20)])
def test_known_values_whose_squares_overflow(dtype, unit):
    row = np.array([3.0, -4, 0, 12])
    assert_allclose(fn.rms_norm(cast(row * unit, dtype)), row / 6.5, rtol=1e-3)


@each_16_bit_dtype
def test_deep_norm_keeps_its_sum_in_float32(rng, dtype):
    x, gx = np.full((3, 67), 4096, dtype), cast(rng.integers(-8, 9, (3, 67)) / 8, dtype)
    check_norm(rng, "deep_norm", [x, gx], alpha=1.5)


@each_norm
@each_dtype
@pytest.mark.parametrize("bad", [nan, inf, -inf])
@pytest.mark.parametrize("axis", [1, 0])
def test_bad_value_stays_in_its_row(rng, name, dtype, bad, axis):
    dy, z = normal(rng, (2, 9, 37), dtype)

    def run(module):
        inputs, options = norm_inputs(name, z.swapaxes(1, axis).copy())
        y = getattr(module, name)(*inputs, axis=axis, **options)
        dx = getattr(module, f"{name}_backward")(dy.swapaxes(1, axis).copy(), *inputs, axis=axis, **options)[0]
        return cast([y.swapaxes(1, axis), dx.swapaxes(1, axis)], f64)

    expected = run(fn)
    z[4, 36] = bad
    expected[:, 4] = run(ref)[:, 4]
    assert np.isnan(expected[:, 4, 36]).all()
    assert_array_equal(run(fn), expected)


@each_norm
@pytest.mark.parametrize(("dtype", "rows", "value"), [(bf16, 4096, 1), (f16, 4096, 1), (f32, 100_000, 0.1)])
def test_parameter_gradients_over_many_rows(rng, name, dtype, rows, value):
    for z, axis in (normal(rng, (rows, 8), dtype), 1), (normal(rng, (8, rows), dtype), 0):
        inputs, options = norm_inputs(name, z)
        dy = np.broadcast_to(dtype(value), z.shape)
        dbias = getattr(fn, f"{name}_backward")(dy, *inputs, np.ones(8, dtype), axis=axis, **options)[-1]
        assert_allclose(cast(dbias, f64), rows * value, rtol=2e-6)


@each_norm
def test_weight_gradient_of_many_equal_rows(rng, name):
    row, dy = normal(rng, 8), np.full((100_000, 8), 0.1, f32)
    inputs, options = norm_inputs(name, np.tile(row, (len(dy), 1)))
    got, want = (getattr(m, f"{name}_backward")(dy, *inputs, **options)[-2] for m in (fn, ref))
    assert_close(got, want, f32, ulps=16)


@each_norm
@pytest.mark.parametrize(("shape", "axis"), [((1, 1_000_003), 1), ((200_003, 3), 0)])
def test_long_rows(rng, name, shape, axis):
    inputs, options = norm_inputs(name, rng.random(shape, f32) + f32(0.1))
    check_norm(rng, name, inputs, axis=axis, **options)


@each_norm
@pytest.mark.parametrize("target", [0, 1])
def test_gradient_written_over_an_input(rng, name, target):
    dy, z = normal(rng, (2, 40, 70))
    inputs, options = norm_inputs(name, z)
    backward, out = getattr(fn, f"{name}_backward"), [dy, *inputs][target]
    expected = backward(dy, *inputs, **options)
    results = backward(dy, *inputs, out=(out, *[None] * (len(expected) - 1)), **options)
    assert results[0] is out
    for got, want in zip(results, expected, strict=True):
        assert_array_equal(got, want)
