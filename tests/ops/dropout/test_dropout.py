"""Dropout: the mask's format, the arithmetic, and the quality of the random bits."""

import itertools

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal
from support import DTYPES, EVERY_TAIL, assert_close, assert_exact, bf16, cast, each_dtype, f16, f32, f64, normal

import fastnorm as fn
from fastnorm import reference as ref

LENGTHS = [0, *EVERY_TAIL, 255, 256, 257, 511, 513, 1025, 4099, 300_007]


def draw(n, p, seed):
    return fn.unpack_mask(fn.dropout(np.ones(n, f32), p, rng=seed)[1], (n,))


def assert_unrelated(a, b):
    assert abs(np.corrcoef(a, b)[0, 1]) < 5 / np.sqrt(a.size)


def test_stored_mask_keeps_its_meaning():
    stored = np.frombuffer(bytes.fromhex("a1c30500000000000000000000000000"), np.uint8)
    keep = np.array([[1, 0, 0, 0, 0], [1, 0, 1, 1, 1], [0, 0, 0, 0, 1], [1, 1, 0, 1, 0]], bool)
    assert_array_equal(fn.pack_mask(keep), stored, strict=True)
    assert_array_equal(fn.pack_mask(np.asfortranarray(keep)), stored, strict=True)
    assert_array_equal(fn.unpack_mask(stored, (4, 5)), keep, strict=True)
    assert_exact(fn.dropout_backward(np.ones((4, 5), f32), stored, 2), 2 * keep, f32)


def test_masks_of_every_length_pack_and_unpack(rng):
    for n in LENGTHS:
        keep = rng.random(n) < 0.5
        assert_array_equal(fn.pack_mask(keep), ref.pack_mask(keep), strict=True)
        assert_array_equal(fn.unpack_mask(ref.pack_mask(keep), (n,)), keep, strict=True)


@pytest.mark.every_kernel
@each_dtype
def test_forward_at_every_length(rng, dtype):
    for n in LENGTHS:
        x = normal(rng, n, dtype)
        y, mask = fn.dropout(x, 0.3, rng=n)
        assert_array_equal(mask, ref.pack_mask(ref.unpack_mask(mask, n)), strict=True)  # the length, and zero padding
        assert_close(y, ref.dropout(x, 0.3, mask), dtype, size=np.abs(cast(x, f64)), ulps=2, note=n)
        assert_exact(fn.dropout_backward(x, mask, 1 / (1 - 0.3)), y, dtype, n)


@pytest.mark.every_kernel
@each_dtype
def test_backward_at_every_length_with_every_form_of_mask(rng, dtype):
    for n in LENGTHS:
        dy, keep = normal(rng, n, dtype), rng.random(n) < 0.5
        packed = ref.pack_mask(keep)
        padded_with_ones = ~ref.pack_mask(~keep)
        for mask in keep, packed, packed[: (n + 7) // 8], padded_with_ones:
            assert_exact(fn.dropout_backward(dy, mask, 1.5), ref.dropout_backward(dy, keep, 1.5), dtype, n)


def test_rows_that_start_inside_a_byte_of_the_mask(rng):
    for width in range(1, 70):
        x = normal(rng, (11, 80))[:, :width]
        y, mask = fn.dropout(x, 0.5, rng=1)
        assert_array_equal(mask, fn.dropout(x.copy(), 0.5, rng=1)[1])
        assert_exact(y, ref.dropout(x, 0.5, mask), f32, width)
        assert_exact(fn.dropout_backward(x, mask, 2), y, f32, width)


@pytest.mark.parametrize("shape", [(), (7,), (5, 1), (3, 1, 7), (3, 5, 7)])
def test_bool_mask_broadcasts(rng, shape):
    dy, keep = normal(rng, (3, 5, 7)), np.asarray(rng.random(shape) < 0.6)
    assert_exact(fn.dropout_backward(dy, keep, 2), 2 * dy * keep, f32)


@pytest.mark.parametrize(("dtype", "byte", "scale"), [(f32, 0xAA, 2.0), (f16, 0x55, 3.0), (bf16, 0x55, 3.0)])
def test_least_significant_bit_comes_first(dtype, byte, scale):
    index = np.arange(128).reshape(4, 32)
    keep = (byte >> index % 8) % 2 == 1
    for mask in np.full(16, byte, np.uint8), keep:
        assert_exact(fn.dropout_backward(cast(index, dtype), mask, scale), index * keep * scale, dtype)


@each_dtype
def test_dropping_is_a_multiplication(dtype):
    dx = fn.dropout_backward(cast([inf, -1, 3], dtype), np.uint8([0xFC]), 2.0)
    assert_exact(dx, [nan, 0, 6], dtype)
    assert np.signbit(dx[1])
    x = cast(np.tile([inf, -1, nan], 50), dtype)
    y, mask = fn.dropout(x, 0.5, rng=0)
    assert_exact(y, ref.dropout(x, 0.5, mask), dtype)
    assert np.signbit(y[1::3]).all()


@pytest.mark.parametrize("kept", [False, True])
def test_ends_of_the_scale(kept):
    dy, mask = np.arange(32, dtype=f32), np.full(32, kept)
    for scale in 0.0, inf:
        assert_exact(fn.dropout_backward(dy, mask, scale), np.zeros(32), f32)
    copy = fn.dropout_backward(dy, mask, 1.0)
    assert_exact(copy, dy, f32)
    assert not np.shares_memory(copy, dy)


@pytest.mark.parametrize("dtype", [f32, f16])
def test_scalar_gradient_with_an_empty_mask(dtype):
    assert_exact(fn.dropout_backward(np.array(1.2, dtype), np.zeros(0, np.uint8), 2), np.zeros(0), dtype)


def test_ends_of_the_probability():
    x = np.resize(f32([1, -2, inf]), 100_001)
    y, mask = fn.dropout(x, 0, rng=0)
    assert_exact(y, x, f32)
    assert_array_equal(mask, ref.pack_mask(np.ones(x.size, bool)))
    y, mask = fn.dropout(x, 1, rng=0)
    assert_exact(y, np.resize([0, 0, nan], x.size), f32)
    assert_array_equal(mask, ref.pack_mask(np.zeros(x.size, bool)))


def test_mask_depends_on_neither_layout_nor_type():
    x = np.ones((33, 7), f32)
    y, mask = fn.dropout(x, 0.25, rng=5)
    assert mask.shape == (32,)
    assert not np.unpackbits(mask, bitorder="little")[x.size :].any()
    assert_exact(fn.dropout_backward(x, mask, 1 / 0.75), y, f32)
    for other in np.asfortranarray(x), x.ravel(), x[::-1], *(cast(x, dtype) for dtype in DTYPES):
        assert_array_equal(fn.dropout(other, 0.25, rng=5)[1], mask)


def test_every_form_of_seed():
    expected = draw(500, 0.5, 7)
    for seed in np.int64(7), [7], np.random.SeedSequence(7), np.random.PCG64(7), np.random.default_rng(7):
        assert_array_equal(draw(500, 0.5, seed), expected)


@pytest.mark.parametrize("seed", [None, np.random.default_rng(0)], ids=["none", "generator"])
def test_successive_calls_differ(seed):
    assert (draw(500, 0.5, seed) != draw(500, 0.5, seed)).any()


@pytest.mark.parametrize("p", [1e-4, 0.003, 0.1, 0.25, 1 / 3, 0.5, 0.9, 0.999])
def test_share_that_is_dropped(p):
    n = 2**22
    assert abs(n - draw(n, p, 11).sum() - n * p) < 5 * np.sqrt(n * p * (1 - p))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_no_lane_is_favoured(p):
    keep = draw(2**20, p, 12).reshape(-1, 512)
    assert np.abs(keep.mean(0) - (1 - p)).max() < 5 * np.sqrt(p * (1 - p) / len(keep))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_no_correlation_at_any_distance(p):
    keep = draw(2**20, p, 13).astype(f64)
    spectrum = np.fft.rfft((keep - keep.mean()) / keep.std())
    correlation = np.fft.irfft(np.abs(spectrum) ** 2)[1 : keep.size // 2] / keep.size
    assert np.abs(correlation).max() < 6.5 / np.sqrt(keep.size)  # wide enough for the largest of half a million


def test_no_correlation_between_seeds():
    masks = [draw(2**17, 0.5, seed) for seed in (0, 1, 2, 3, 2**32, 2**64)]
    for a, b in itertools.combinations(masks, 2):
        assert_unrelated(a, b)


def test_dropping_everything_on_many_threads_keeps_no_bit():
    x = np.ones(1 << 20, np.float32)
    with fn.num_threads(4):
        assert not any(fn.dropout(x, 1.0, rng=0)[1].any() for _ in range(50))
