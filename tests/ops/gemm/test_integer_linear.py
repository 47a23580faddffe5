"""The product of bytes with zero points, which is exact for any bytes, and the quantising that feeds it."""

import itertools

import numpy as np
import pytest
import targets
from calls import same_bits
from integer_calls import integer_linear, quantize
from support import EVERY_TAIL, assert_close, assert_exact, f32, normal

import fastnorm as fn
from fastnorm import reference as ref
from fastnorm._ops.common.epilogue import ACTIVATIONS
from fastnorm._ops.gemm.integer.packed_integers import pack_integers
from fastnorm._plan import plan, recipes

i8, u8, i32 = np.int8, np.uint8, np.int32
each_pair_of_types = pytest.mark.parametrize(("x_type", "w_type"), [(u8, i8), (u8, u8), (i8, i8), (i8, u8)])


def any_bytes(rng, shape, dtype):
    return rng.integers(0, 256, shape, u8).view(dtype)


def near(rng, zero, spread, shape):
    """As activations are: about their zero point, with a few outliers."""
    steps = spread * rng.standard_normal(shape) + 300 * rng.standard_normal(shape) * (rng.random(shape) < 0.002)
    return np.clip(int(zero) + steps, np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max).astype(zero.dtype)


def exact(x, x_zero, w, zero):
    """Through float64, which holds every sum and multiplies quickly."""
    return ((x - np.float64(x_zero)) @ (w - np.float64(zero).reshape(-1, 1)).T).astype(np.int64).astype(i32)


def check(x, x_zero, w, zero):
    got = integer_linear(x, x_zero, pack_integers(w, zero))
    assert_exact(got, exact(x, x_zero, w, zero), i32, (x.shape, w.shape, x_zero))


def check_shape(rng, m, k, n, x_type=u8, w_type=i8):
    x_zero = any_bytes(rng, 1, x_type)[0]
    check(near(rng, x_zero, 2 ** (m % 7), (m, k)), x_zero, any_bytes(rng, (n, k), w_type), any_bytes(rng, n, w_type))


def check_extremes(x_type, w_type, depth):
    x_ends, w_ends = (np.array([np.iinfo(each).min, np.iinfo(each).max], each) for each in (x_type, w_type))
    for x_zero, zero in itertools.product([*x_ends, x_type(0)], [*w_ends, w_type(0)]):
        check(np.resize(x_ends, (7, 1)).repeat(depth, 1), x_zero, np.resize(w_ends, (3, 1)).repeat(depth, 1), zero)


@pytest.mark.every_kernel
def test_every_tile_height_width_and_depth(rng):
    for m, n in [*itertools.product(range(1, 15), [1, 70]), *((1 + n % 7, n) for n in EVERY_TAIL)]:
        check_shape(rng, m, 131, n)
    for k in range(70):
        check_shape(rng, 1 + k % 9, k, 37)
    for m, k, n in (1, 300, 1100), (9, 9001, 70), (401, 700, 530):
        check_shape(rng, m, k, n)


@each_pair_of_types
def test_no_sum_saturates(rng, x_type, w_type):
    for depth in 1, 33, 1001:
        check_extremes(x_type, w_type, depth)
    check(any_bytes(rng, (13, 333), x_type), x_type(3), any_bytes(rng, (35, 333), w_type), w_type(5))
    check_shape(rng, 17, 500, 35, x_type, w_type)


def test_a_sum_beyond_int32_wraps():
    check_extremes(u8, i8, 70_001)


@pytest.mark.parametrize("size", [1, 8, 16, 31, 32, 33, 64, 127])
def test_sums_on_either_side_of_16_bits(rng, size):
    """Each row is parallel to a column, where the bound on a leg's sums is tight."""
    signs = rng.choice([-1, 1], 700)
    w = i8(size * np.stack([signs, -signs, np.ones(700), -np.ones(700)]))
    for pattern in signs, np.ones(700), np.resize([1, 0], 700), np.resize([0, 0, -1, -1], 700):
        check(u8(128 + np.arange(-128, 128).clip(-127).repeat(6)[:, None] * pattern), u8(128), w, i8(0))


def test_pairs_on_either_side_of_saturating():
    """With so little energy, only the size of a pair keeps it out of a narrow leg."""
    w, x = np.full((2, 32), 255, u8), np.full((6, 32), 128, u8)
    for x[0, 0], x[0, 1] in itertools.product([0, 1, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255], repeat=2):
        check(x, u8(128), w, u8(0))
    check(np.eye(6, 32, dtype=u8) * u8(200), u8(0), w, u8(0))


@pytest.mark.parametrize("lowering", targets.BYTE_DOTS)
def test_every_lowering_of_the_byte_dot_is_exact(rng, monkeypatch, lowering):
    targets.use_byte_dot(monkeypatch, lowering)
    try:
        for m in range(1, 8):
            check_shape(rng, m, 131, 70, u8, (i8, u8)[m % 2])
        check_extremes(u8, i8, 961)
        check_extremes(i8, u8, 33)
        check_float_x(normal(rng, (7, 75)), any_bytes(rng, (21, 75), i8))
    finally:
        recipes.forget()


def test_any_strides_and_empty_arrays(rng):
    w, x = any_bytes(rng, (19, 45), i8), any_bytes(rng, (4, 6, 90), u8)
    for view in x[..., ::2], x[::-1, 1:4, 44::-1], x[0, 0, :45], x[:0, :, :45], np.broadcast_to(x[..., :1], (4, 6, 45)):
        check(view, u8(7), w, i8(1))
    check(np.asfortranarray(x[..., :45]), u8(7), w[:0], i8(1))
    check(np.asfortranarray(x[..., :45]), u8(7), np.asfortranarray(w), i8(1))


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_a_float_result_is_scaled_and_finished(rng, activation):
    x, w = any_bytes(rng, (3, 11, 100), u8), any_bytes(rng, (300, 100), i8)
    scale, bias, residual = normal(rng, 300) / 100, normal(rng, 300), normal(rng, (11, 300))
    packed, sums = pack_integers(w, i8(2)), f32(exact(x, 99, w, 2))
    assert_exact(integer_linear(x, u8(99), packed, f32, scale), sums * scale, f32)
    scaled = sums * (f32(0.003) * scale) + bias
    assert_exact(integer_linear(x, u8(99), packed, f32, scale, f32(0.003), bias), scaled, f32)
    got = integer_linear(x, u8(99), packed, f32, scale, f32(0.003), bias, activation, residual)
    assert_close(got, ref.linear(scaled, np.eye(300), activation=activation, residual=residual), f32)


def test_the_threads_change_no_bit_and_a_new_shape_needs_no_kernel(rng, monkeypatch):
    x, packed = near(rng, u8(90), 10, (200, 300)), pack_integers(any_bytes(rng, (500, 300), i8), i8(0))
    scale, floats = normal(rng, 500), normal(rng, 300_000)

    def results():
        return [integer_linear(x, u8(90), packed, f32, scale, activation="gelu"), *quantize(floats)]

    with fn.num_threads(1):
        expected = results()
    with fn.num_threads(5):
        assert same_bits(results(), expected)
    asked, address = set(), plan.kernel_address
    monkeypatch.setattr(plan, "kernel_address", lambda *variant: asked.add(found := address(*variant)) or found)
    recipes.forget()
    for rows in 1, 2, 13, 50, 200:
        assert same_bits(
            [integer_linear(x[:rows], u8(90), packed, f32, scale, activation="gelu")], [expected[0][:rows]]
        )
    assert len(asked) == 2


@pytest.mark.parametrize("dtype", [i8, u8])
def test_a_packed_weight_keeps_its_bytes_and_about_its_size(rng, dtype):
    for shape in (0, 5), (5, 0), (1, 1), (37, 45), (512, 1024):
        w = any_bytes(rng, shape, dtype)
        for each in w, np.asfortranarray(w), w[::-1, ::-1]:
            packed = pack_integers(each, dtype(1))
            assert_exact(packed.unpack(), each, dtype)
    assert sum(array.nbytes for array in packed.arrays) < 1.02 * w.nbytes


def test_a_wrong_weight_is_refused():
    with pytest.raises(TypeError, match="weight has type int16"):
        pack_integers(np.zeros((2, 2), np.int16), i8(0))
    with pytest.raises(ValueError, match=r"weight has shape \(2,\)"):
        pack_integers(np.zeros(2, i8), i8(0))
    with pytest.raises(ValueError, match=r"zero has shape \(3,\)"):
        pack_integers(np.zeros((2, 3), i8), np.zeros(3, i8))


def check_quantized(x):
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / f32(255) if high > low else f32(1)
    zero = np.rint(np.clip(-low / scale, 0, 255))
    got = quantize(x)
    assert got[1:] == (scale, zero)
    assert_exact(got[0], np.clip(np.rint(x / scale) + zero, 0, 255), u8)


def check_float_x(x, w):
    (codes, scale, zero), packed = quantize(x), pack_integers(w, i8(-3))
    for each in x, codes:
        assert_exact(integer_linear(each, zero, packed, x_scale=scale), exact(codes, zero, w, -3), i32)


@pytest.mark.every_kernel
def test_dynamic_quantising_follows_its_formula(rng):
    for size in 0, *EVERY_TAIL, 4097, 200_003:
        x = normal(rng, size)
        for each in x, abs(x), -abs(x), 0 * x, x * f32(1e-30), x * f32(1e30):
            check_quantized(each)
    check_quantized(normal(rng, (30, 40, 5)).T[::2])
    check_quantized(np.array(-2, f32))
    for step in 1, 0.1, 3.3:  # every tie, and the floats beside it
        ties = np.arange(-100.5, 155, 0.5, f32) * f32(step)
        check_quantized(np.stack([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)]))


def test_dynamic_quantising_agrees_with_onnx_runtime(rng):
    helper, runtime = pytest.importorskip("onnx.helper"), pytest.importorskip("onnxruntime")
    names = ["y", "scale", "zero"]
    graph = helper.make_graph(
        [helper.make_node("DynamicQuantizeLinear", ["x"], names)],
        "quantise",
        [helper.make_tensor_value_info("x", 1, None)],
        [helper.make_empty_tensor_value_info(name) for name in names],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    session = runtime.InferenceSession(model.SerializeToString())
    for x in np.zeros(5, f32), *(normal(rng, 5000) * f32(1.7**n) + f32(n) for n in range(-20, 20)):
        for got, want in zip(quantize(x), session.run(None, {"x": x}), strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_shows_in_the_scale(bad):
    np.testing.assert_array_equal(quantize(f32([1, bad, -1]))[1], abs(bad))


@pytest.mark.every_kernel
def test_a_float_x_stands_for_its_bytes(rng):
    for m, k in (1, 1), (13, 384), (8, 77):
        check_float_x(normal(rng, (m, k)) ** 3, any_bytes(rng, (21, k), i8))
    check_float_x(normal(rng, (40, 30)).T, any_bytes(rng, (21, 40), i8))
