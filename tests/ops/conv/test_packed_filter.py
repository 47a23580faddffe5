"""A packed filter serves any call, keeps a bounded number of layouts, and has a stored format."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, assert_exact, bf16, each_dtype, f32, f64, integers, normal

import fastnorm as fn
from fastnorm import reference as ref


def sample(number):
    return Path(__file__).with_name(f"packed_filter_format_{number}.pickle").read_bytes()


def last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


@each_dtype
def test_it_is_an_immutable_copy(rng, dtype):
    weight = normal(rng, (6, 2, 3, 2), dtype)
    packed, expected = fn.pack_filter(weight.T.copy().T, groups=2), weight.copy()
    weight[...] = packed.unpack()[...] = 0
    assert (packed.shape, packed.dtype) == (expected.shape, dtype)
    assert_array_equal(pickle.loads(pickle.dumps(packed)).unpack(), expected, strict=True)
    with pytest.raises(AttributeError, match="immutable"):
        packed.shape = ()


def test_it_serves_every_size_and_option_from_many_threads(rng):
    weight = normal(rng, (32, 32, 3, 3))
    packed = fn.pack_filter(weight, transposed=True)
    stored = pickle.dumps(packed)
    cases = [
        (last(normal(rng, (1, 32, size, size), dtype)), {"stride": stride, "padding": 1})
        for size in (1, 2, 7, 30)
        for stride in (1, 2, 3, (1, 2))
        for dtype in (f32, f64)
    ]

    def check(case):
        x, options = case
        y = fn.conv_transpose2d(x, packed, **options, order="K")
        assert_close(y, ref.conv_transpose2d(x, weight, **options), x.dtype, ulps=32, note=options)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(check, cases * 2))
    assert len(packed._kept.packed.layouts) == 4
    assert pickle.dumps(packed) == stored


def test_gradients_take_it_too(rng):
    dy, x, weight = integers(rng, (2, 4, 5)), integers(rng, (2, 3, 7)), integers(rng, (4, 3, 3))
    for got, want in zip(
        fn.conv1d_backward(dy, x, fn.pack_filter(weight)), ref.conv1d_backward(dy, x, weight), strict=True
    ):
        assert_exact(got, want, f32)


@pytest.mark.parametrize(
    ("call", "culprit"),
    [
        (lambda x, w: fn.conv_transpose2d(x, fn.pack_filter(w)), "transposed"),
        (lambda x, w: fn.conv2d(x, fn.pack_filter(w, transposed=True)), "transposed"),
        (lambda x, w: fn.conv2d(x, fn.pack_filter(w, groups=2)), "groups"),
        (lambda x, w: fn.conv2d_backward(x, x, fn.pack_filter(w, groups=2)), "groups"),
        (lambda x, w: fn.conv3d(x, fn.pack_filter(w)), "weight"),
        (lambda x, w: fn.pack_filter(w, groups=3), "groups"),
        (lambda x, w: fn.pack_filter(w[0, 0]), "weight"),
    ],
)
def test_another_meaning_is_refused(call, culprit):
    with pytest.raises(ValueError, match=culprit):
        call(np.ones((1, 4, 3, 3)), np.ones((4, 4, 1, 1)))


@pytest.mark.parametrize("number", [1, 2])
def test_a_stored_sample_opens_and_is_written_as_format_2(number):
    packed = pickle.loads(sample(number))
    weight = np.arange(-12, 12).reshape(4, 1, 2, 3).astype(bf16)
    assert_array_equal(packed.unpack(), weight, strict=True)
    x = np.ones((4, 2, 2), f32)
    assert_exact(fn.conv_transpose2d(x, packed, groups=2), ref.conv_transpose2d(x, weight, groups=2), f32)
    assert packed.__getstate__()[:6] == (2, "bfloat16", (4, 1, 2, 3), weight.view("<u2").tobytes(), 2, True)
    assert pickle.dumps(packed, 4) == sample(2)
    assert b"fastnorm._" not in pickle.dumps(packed)


@pytest.mark.parametrize(
    ("index", "value"), [(0, 2), (1, "int32"), (2, (4, 2)), (2, (4, 2, 2)), (3, b""), (4, 3), (4, "2"), (5, 1)]
)
def test_a_damaged_pickle_is_refused(index, value):
    state = [1, *fn.pack_filter(np.ones((4, 2, 1), f32)).__getstate__()[1:6]]  # the format without a checksum
    state[index] = value
    with pytest.raises(ValueError, match="expected"):
        fn.PackedFilter.__new__(fn.PackedFilter).__setstate__(tuple(state))
