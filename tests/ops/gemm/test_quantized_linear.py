"""`linear` with a quantised weight: exact on data that 8 bits hold, and within the rounding of `x` on any other."""

import itertools
import pickle

import numpy as np
import pytest
import targets
from calls import same_bits
from numpy.lib.stride_tricks import sliding_window_view
from quantized_cases import FORMATS, each_format, exact_weight, exact_x, from_state
from support import EVERY_TAIL, assert_close, assert_exact, bf16, cast, f16, f32, f64, integers, normal

import fastnorm as fn
from fastnorm import reference as ref
from fastnorm._ops.common.epilogue import ACTIVATIONS
from fastnorm._plan import recipes
from fastnorm._simd import dot

# The pairs that the table of calls compiles anyway.
each_format_and_type = pytest.mark.parametrize(
    ("format", "dtype"), [*((format, f32) for format in FORMATS), ("int8", f16), ("q4_0", bf16)]
)


def check(rng, format, m, k, n, dtype=f32):
    x, w, b = exact_x(rng, m, k, dtype), exact_weight(rng, format, n, k), integers(rng, n)
    if dtype == f16:
        x /= 64  # so that the sums stay in its range
        b = None
    options = {"residual": integers(rng, (m, n), dtype)} if (m + k + n) % 2 else {}
    got = fn.linear(x, fn.pack_weight(w, quantize=format), b, **options)
    assert_exact(got, ref.linear(x, w, b, **options), dtype, (format, m, k, n))


def check_extremes(format, depth, rows):
    """Every product as large as its integers allow, and of one sign. Rounding never makes a weight of -128."""
    if format == "int8":
        stored = [f32(1).astype("<f4").tobytes() + bytes([code]) * depth for code in (0x80, 0x7F)]
    else:
        codes, length = ((0x80, 0x7F), 32) if format == "q8_0" else ((0x00, 0xFF), 16)
        stored = [(f16(1).astype("<f2").tobytes() + bytes([code]) * length) * -(-depth // 32) for code in codes]
    packed = from_state(format, (2, depth), b"".join(stored))
    signs = np.resize([[1], [-1]], (rows, 1))
    want = 127 * depth * signs * ([-8, 7] if format == "q4_0" else [-128, 127])
    got = fn.linear(np.broadcast_to(f32(127 * signs), (rows, depth)), packed)
    assert_close(got, want, f32, ulps=depth // 64, note=(format, depth, rows))  # one rounding for each block


@pytest.mark.every_kernel
@each_format
def test_every_tile_height_and_width(rng, format):
    for m, n in [*itertools.product(range(1, 15), [1, 64, 70]), *((1 + n % 7, n) for n in EVERY_TAIL)]:
        check(rng, format, m, 40, n)


@pytest.mark.every_kernel
@each_format_and_type
def test_every_depth_and_several_blocks(rng, format, dtype):
    for k in [*range(131), 191, 192, 193, 576]:
        check(rng, format, 1 + k % 9, k, 37, dtype)
    for m, k, n in (1, 300, 1100), (7, 4097, 70), (2, 8300, 64), (401, 100, 530):
        check(rng, format, m, k, n, dtype)


@pytest.mark.every_kernel
@each_format
def test_no_sum_saturates_or_wraps(format):
    for depth, rows in itertools.product([32, 96, 1000, 270_001], [2, 13]):  # the last passes 2**32 in 8 bits
        check_extremes(format, depth, rows)


@pytest.mark.parametrize("lowering", targets.BYTE_DOTS)
@pytest.mark.parametrize("format", ["int8", "q4_0"])  # q8_0 has the codes of one and the scales of the other
def test_every_lowering_of_the_byte_dot_gives_the_same_bits(rng, monkeypatch, format, lowering):
    x, w = f32(rng.uniform(1, 2, (13, 200)) * np.resize([1, -1], 200)), normal(rng, (70, 200))  # no pair sets a scale
    expected = fn.linear(x, fn.pack_weight(w, quantize=format))
    targets.use_byte_dot(monkeypatch, lowering)
    try:
        assert same_bits([fn.linear(x, fn.pack_weight(w, quantize=format))], [expected])
        for m in range(1, 8):
            check(rng, format, m, 131, 70)
        check_extremes(format, 960, 7)
    finally:
        recipes.forget()


@each_format_and_type
def test_x_is_rounded_to_half_a_step_of_its_neighbours(rng, format, dtype):
    x = cast(normal(rng, (9, 1000)) * np.geomspace(1e-3, 30, 1000), dtype)
    # The identity shows x as it was rounded. 127 is on the grid of every format's scale but that of 4 bits.
    unit = -8 if format == "q4_0" else 127
    got = fn.linear(x, fn.pack_weight(f32(unit * np.eye(1000)), quantize=format))
    x, reach = cast(x, f64), 95 if format == "int8" else 31
    sizes = abs(x)
    if format == "int8" and dot.can_limit_pairs():
        sizes = np.maximum(sizes, abs(x[:, ::2] + x[:, 1::2]).repeat(2, axis=1) * 254 / 252)
    peaks = sliding_window_view(np.pad(sizes, [(0, 0), (reach, reach)]), 2 * reach + 1, axis=1).max(-1)
    assert_close(got, unit * x, dtype, size=abs(unit) * peaks / 254 * 2**23, ulps=1.001)


@each_format
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_follow_the_whole_sum(rng, format, activation):
    x, w = exact_x(rng, 7, 4200) / 2**15, exact_weight(rng, format, 21, 4200)
    b, options = normal(rng, 21), {"activation": activation, "residual": normal(rng, (7, 21))}
    assert_close(fn.linear(x, fn.pack_weight(w, quantize=format), b, **options), ref.linear(x, w, b, **options), f32)


@each_format
@pytest.mark.parametrize("batch", [(), (5,), (2, 3, 4), (0,), (2, 0)])
def test_any_batch_with_any_of_the_extras(rng, format, batch):
    x, w = exact_x(rng, int(np.prod(batch)), 11).reshape(*batch, 11), exact_weight(rng, format, 64, 11)
    residuals = [None, integers(rng, (*batch, 64)), integers(rng, 64, f64), f32(2)]
    for b, residual in itertools.product([None, integers(rng, 64), 3], residuals):
        got = fn.linear(x, fn.pack_weight(w, quantize=format), b, residual=residual)
        assert_exact(got, ref.linear(x, w, residual=residual) + (0 if b is None else b), f32)


@each_format
def test_a_row_keeps_its_bits_in_any_batch_and_after_pickling(rng, format):
    x = normal(rng, (29, 4200)) * f32(10) ** rng.integers(-9, 9, (29, 1)).astype(f32)
    packed, b = fn.pack_weight(normal(rng, (70, 4200)), quantize=format), normal(rng, 70)
    whole = fn.linear(x, packed, b)
    assert same_bits([fn.linear(row, packed, b) for row in x], list(whole))
    assert same_bits([fn.linear(x, pickle.loads(pickle.dumps(packed)), b)], [whole])


@pytest.mark.every_kernel
@each_format_and_type
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf], ids=["NaN", "-NaN", "inf", "-inf"])
def test_nan_or_inf_spoils_its_own_row_and_no_other(rng, format, dtype, bad):
    x, w = normal(rng, (9, 131), dtype), normal(rng, (70, 131))
    w[3] = 0
    packed, spoilt = fn.pack_weight(w, quantize=format), x.copy()
    spoilt[[0, 4, 8], [0, 77, 130]] = bad
    for activation in None, *ACTIVATIONS:
        want = fn.linear(x, packed, activation=activation)
        want[::4] = np.nan
        assert_exact(fn.linear(spoilt, packed, activation=activation), want, dtype, activation)


@each_format
def test_rows_of_any_magnitude(rng, format):
    x, w = exact_x(rng, 1, 100), exact_weight(rng, format, 19, 100) / 2**14
    x = x * f32([[0], [2.0**-110], [1], [2.0**60], [2.0**119]])
    want = ref.linear(x, w)
    got = fn.linear(x, fn.pack_weight(w, quantize=format))
    assert_close(got, want, f32, size=abs(want).max(1, keepdims=True))


def test_the_largest_weight_does_not_overflow_before_a_small_x_scales_it():
    x, w = np.full((2, 960), 1e-10, f32), np.full((3, 960), 1.6e32, f32)
    packed = fn.pack_weight(w, quantize="int8")
    assert_close(fn.linear(x, packed), ref.linear(x, packed), f32)


@each_format
@pytest.mark.parametrize("x", [np.ones(4), [1.0] * 4, np.ones(4, int)], ids=["float64", "list", "integers"])
def test_float64_x_is_refused(format, x):
    with pytest.raises(TypeError, match=f"x has type float64.*{format}"):
        fn.linear(x, fn.pack_weight(np.ones((3, 4)), quantize=format))
