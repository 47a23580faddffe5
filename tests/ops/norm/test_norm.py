"""The norms on ordinary data: every width, axis and type."""

import itertools

import numpy as np
import pytest
from norm_checks import check_norm, each_norm, norm_inputs
from support import (
    EVERY_TAIL,
    assert_all_exact,
    assert_close,
    assert_exact,
    assert_within,
    bf16,
    each_dtype,
    f16,
    f32,
    f64,
    normal,
)

import fastnorm as fn
from fastnorm import reference as ref

each_fused_norm = pytest.mark.parametrize("name", ["add_layer_norm", "add_rms_norm"])
ODD_SHAPES = [(5, 3), (4, 500, 67), (2, 3, 5, 7, 11)]


def check_shape(rng, name, shape, dtype, **options):
    inputs = list(normal(rng, (2 if name == "deep_norm" else 1, *shape), dtype))
    if name == "deep_norm":
        # A narrow row whose two terms cancel is ill-conditioned, so only wide rows get a sum that rounds.
        narrow = np.prod(np.take(shape, options.get("axis", -1))) < 16
        inputs, extra = norm_inputs(name, inputs[0]) if narrow else (inputs, {"alpha": 0.75})
        options |= extra
    check_norm(rng, name, inputs, **options)


@pytest.mark.every_kernel
@each_norm
@each_dtype
def test_each_path(rng, name, dtype):
    for shape in (9, 5), (9, 67), (3, 2500), (1100, 19):
        check_shape(rng, name, shape, dtype)
    for shape in (2, 19, 67), (3, 70, 3):
        check_shape(rng, name, shape, dtype, axis=1)


@each_norm
@each_dtype
def test_every_width(rng, name, dtype):
    for width in EVERY_TAIL:
        check_shape(rng, name, (1 + width % 9, width), dtype)


@each_norm
@each_dtype
def test_every_length_inside_a_channel_axis(rng, name, dtype):
    for inner in [*range(1, 66), 127, 128, 129, 257, 1025]:
        check_shape(rng, name, (2, 3 + inner % 7, inner), dtype, axis=1)


@each_norm
@pytest.mark.parametrize("dtype", [f32, f64])
def test_sizes_around_the_blocks_of_the_sums(rng, name, dtype):
    for n in 255, 256, 257, 1023, 1024, 1025, 2049, 4097, 9001:
        check_shape(rng, name, (3, n), dtype)
        check_shape(rng, name, (n, 5), dtype)
        check_shape(rng, name, (n, 3), dtype, axis=0)


@each_norm
def test_every_row_count(rng, name):
    for rows, width in itertools.product(range(1, 35), [7, 64]):
        check_shape(rng, name, (rows, width), f32)


@each_norm
@pytest.mark.parametrize("axis", [0, 1, -2, 3, (2, 3), (3, 2), [1, 2], (0, 3), (3, -3), (0, 2), (0, 1, 2, 3)], ids=str)
def test_axis_means_exactly_those_axes(rng, name, axis):
    check_shape(rng, name, (3, 4, 5, 6), f32, axis=axis)


@each_norm
@pytest.mark.parametrize(("dtype", "weight_type"), [(f16, f32), (bf16, f32), (f32, bf16), (f32, f64), (f64, f16)])
def test_weight_of_another_type(rng, name, dtype, weight_type):
    check_shape(rng, name, (7, 37), dtype, weight_type=weight_type)


@each_norm
def test_weight_with_extra_axes_and_bias_alone(rng, name):
    (dy, z), (w, b) = normal(rng, (2, 2, 3, 20)), normal(rng, (2, 1, 1, 20))
    inputs, options = norm_inputs(name, z)
    for parameters in (w, b), (w, None), (None, b):
        got, want = (getattr(m, name)(*inputs, *parameters, **options) for m in (fn, ref))
        assert_close(got, want, f32)
    for weight in w, None:
        results, expected = (getattr(m, f"{name}_backward")(dy, *inputs, weight, **options) for m in (fn, ref))
        assert_within(results, expected, f32, 1e-5, 1e-5)


@each_norm
@pytest.mark.parametrize(("shape", "axis"), [((0, 5), -1), ((3, 0), -1), ((2, 5, 0), 1)])
def test_empty(name, shape, axis):
    x = np.ones(shape, f32)
    inputs, options = norm_inputs(name, x)
    assert_exact(getattr(fn, name)(*inputs, axis=axis, **options), x, f32)
    gradients = getattr(fn, f"{name}_backward")(x, *inputs, axis=axis, **options)
    assert_all_exact(gradients, [*inputs, *np.zeros((2, shape[axis]))], f32)


@pytest.mark.parametrize("alpha", [0.3, 1])
def test_deep_norm_at_transformer_width(rng, alpha):
    (dy, x, gx), (w, b) = rng.random((3, 48, 2048), f32), rng.random((2, 2048), f32)
    y, mean, rstd = fn.deep_norm(x, gx, w, b, alpha=alpha, return_stats=True)
    assert_within([y], [ref.deep_norm(x, gx, w, b, alpha=alpha)], f32, 1e-4, 1e-4)
    expected = ref.deep_norm_backward(dy, x, gx, w, alpha=alpha)
    for stats in {}, {"mean": mean, "rstd": rstd}:
        assert_within(fn.deep_norm_backward(dy, x, gx, w, alpha=alpha, **stats), expected, f32, 1e-4, 1e-4)


@pytest.mark.parametrize("shape", [(32, 64), (16, 32, 64)])
def test_rms_norm_with_and_without_bias(rng, shape):
    x, (w, b) = normal(rng, shape), normal(rng, (2, 64))
    for bias in None, b:
        assert_within([fn.rms_norm(x, w, bias)], [ref.rms_norm(x, w, bias)], f32, 1e-5, 1e-5)


@pytest.mark.parametrize("shape", [(8, 16, 32), (16, 32)])
@pytest.mark.parametrize(("dtype", "weight_type"), list(itertools.product([f32, f16, bf16], repeat=2)))
def test_rms_norm_under_a_mean_loss(rng, shape, dtype, weight_type):
    x, w = normal(rng, shape, dtype), normal(rng, 32, weight_type)
    dx, dweight, _ = fn.rms_norm_backward(fn.mean_backward(np.ones((), dtype), shape), x, w)
    expected = ref.rms_norm_backward(np.full(shape, 1 / x.size), x, w)
    assert_within([dx], expected[:1], dtype, 1e-4, 1e-4)
    assert_within([dweight], expected[1:2], weight_type, 1e-4, 1e-4)


@pytest.mark.parametrize("shape", ODD_SHAPES)
def test_layer_norm_returns_its_statistics(rng, shape):
    x, (w, b) = rng.random(shape, f32), rng.random((2, shape[-1]), f32)
    y, mean, rstd = fn.layer_norm(x, w, b, eps=0.01, return_stats=True)
    true_y, true_mean, true_rstd = ref.layer_norm(x, w, b, eps=0.01, return_stats=True)
    assert_within([y], [true_y], f32, 1e-7, 1e-6)
    assert_within([mean, rstd**-2 - 0.01], [true_mean, true_rstd**-2 - 0.01], f64, 1e-7, 1e-6)


@pytest.mark.parametrize("shape", ODD_SHAPES)
def test_layer_norm_backward_believes_unrelated_statistics(rng, shape):
    (dy, x), w = rng.random((2, *shape), f32), rng.random(shape[-1], f32)
    mean, variance = rng.random((2, *shape[:-1], 1), f32)
    stats = {"mean": mean, "rstd": (variance + f32(0.01)) ** -0.5}
    results, expected = (m.layer_norm_backward(dy, x, w, **stats) for m in (fn, ref))
    assert_within(results, expected, f32, 1e-4, 1e-4)


@each_norm
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("stats_type", [f64, f16, bf16])
def test_given_statistics_of_any_type(rng, name, axis, stats_type):
    dy, z = normal(rng, (2, 3, 21, 21))
    inputs, options = norm_inputs(name, z)
    mean, rstd = np.expand_dims(rng.uniform(0.5, 1.5, (2, 3, 21)).astype(stats_type), axis + 1)
    options |= {"axis": axis, "rstd": rstd} | ({} if name == "rms_norm" else {"mean": mean})
    results, expected = (getattr(m, f"{name}_backward")(dy, *inputs, **options) for m in (fn, ref))
    assert_within(results, expected, f32, 1e-4, 1e-4)


@pytest.mark.parametrize("shape", [(5, 3), (4, 5, 6), (2, 256, 768)])
def test_layer_norm_with_almost_no_eps(rng, shape):
    x, dy, w = rng.standard_normal(shape, f32), np.ones(shape, f32), np.ones(shape[-1], f32)
    assert_within([fn.layer_norm(x, w, 0 * w, eps=1e-12)], [ref.layer_norm(x, eps=1e-12)], f32, 1e-7, 1e-6)
    results, expected = (m.layer_norm_backward(dy, x, w, eps=1e-12) for m in (fn, ref))
    assert_within(results, expected, f32, 1e-6, 1e-4)


@pytest.mark.every_kernel
@each_fused_norm
@each_dtype
def test_fused_add_normalises_the_rounded_sum(rng, name, dtype):
    for width in [*EVERY_TAIL, 1025, 2500]:
        (x, residual), (w, b) = normal(rng, (2, 5, width), dtype), normal(rng, (2, width), dtype)
        (y, total), (true_y, true_total) = (getattr(m, name)(x, residual, w, b, eps=0.01) for m in (fn, ref))
        assert_exact(total, true_total, dtype, width)
        assert_close(y, true_y, dtype, ulps=16, note=width)


@each_fused_norm
def test_fused_add_updates_the_residual_stream_in_place(rng, name):
    x, residual = normal(rng, (2, 3, 40, 70))
    expected = getattr(fn, name)(x, residual)
    getattr(fn, name)(x, residual, out=(x, residual))
    assert_all_exact([x, residual], expected, f32)


@pytest.mark.every_kernel
@each_dtype
def test_group_norm(rng, dtype):
    cases = [((2, 6, n), 3) for n in EVERY_TAIL]
    cases += [((3, 40), 4), ((2, 6, 5, 7), 1), ((2, 6, 3, 5, 7), 6), ((1, 4, 41, 43), 2), ((1, 2, 70001), 1)]
    for shape, groups in cases:
        x, (w, b) = normal(rng, shape, dtype), normal(rng, (2, shape[1]), dtype)
        for parameters in (w, b), (w, None), (None, b), ():
            got, want = (m.group_norm(x, groups, *parameters, eps=0.01) for m in (fn, ref))
            assert_close(got, want, dtype, ulps=16, note=(shape, groups))


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_group_norm_of_nothing(shape):
    assert_exact(fn.group_norm(np.ones(shape, f32), 2), np.ones(shape), f32)


@each_dtype
@pytest.mark.parametrize("name", ["add_layer_norm_backward", "add_rms_norm_backward"])
def test_gradient_of_a_norm_that_adds(rng, name, dtype):
    for shape in (9, 5), (2, 3, 67), (5, 1001):
        (dy, dsum, total), w = normal(rng, (3, *shape), dtype), normal(rng, shape[-1], dtype)
        for given in dsum, None:
            results, expected = (getattr(m, name)(dy, given, total, w) for m in (fn, ref))
            for got, want in zip(results, expected, strict=True):
                assert_close(got, want, dtype, ulps=16, note=shape)
