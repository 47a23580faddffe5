"""Elementwise functions and dropout work on a dense array as it lies, whatever the order of its axes."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import each_dtype, f32, normal

import fastnorm as fn
from fastnorm._plan import recipes
from fastnorm._plan.plan import Plan

CALLS = {
    "gelu": fn.gelu,
    "swiglu": lambda x, **out: fn.swiglu(x, x, **out),
    "dropout": lambda x, **out: fn.dropout(x, 0.4, rng=1, **out)[0],
    "packed mask": lambda x, **out: fn.dropout_backward(x, fn.pack_mask(np.arange(x.size) % 7 < 4), 2, **out),
    "bool mask": lambda x, **out: fn.dropout_backward(x, np.arange(x.shape[-1]) % 3 > 0, 2, **out),
    "no scale": lambda x, **out: fn.dropout_backward(x, True, 0, **out),
}


def laid_out(x, axes):
    return x.transpose(axes).copy().transpose(np.argsort(axes))


@pytest.mark.parametrize("name", CALLS)
def test_every_order_of_axes_needs_no_temporary(rng, monkeypatch, name):
    x = normal(rng, (2, 35, 9, 11))
    expected = CALLS[name](x)
    recipes.forget()
    monkeypatch.setattr(Plan, "temporary", lambda *_: pytest.fail("planned a temporary"))
    for axes in itertools.permutations(range(4)):
        permuted = laid_out(x, axes)
        assert_array_equal(CALLS[name](permuted, out=np.empty_like(permuted)), expected)
        assert np.shares_memory(CALLS[name](permuted, out=permuted), permuted)
        assert_array_equal(permuted, expected)


@pytest.mark.parametrize("name", CALLS)
def test_input_and_out_in_different_orders(rng, name):
    x = normal(rng, (9, 35, 11))
    for source, target in itertools.product(itertools.permutations(range(3)), repeat=2):
        assert_array_equal(CALLS[name](laid_out(x, source), out=laid_out(np.zeros_like(x), target)), CALLS[name](x))


@pytest.mark.every_kernel
@each_dtype
def test_a_mask_is_read_across_any_number_of_channels(rng, dtype):
    for channels, positions in itertools.product([2, 3, 16, 31, 32, 77, 1100], [2, 31, 32, 33, 101]):
        x = normal(rng, (2, channels, positions), dtype)
        mask = np.packbits(rng.random(x.size) < 0.5, bitorder="little")
        last = laid_out(x, (0, 2, 1))
        fn.dropout_backward(last, mask, 1.25, out=last)
        assert_array_equal(last.astype(f32), fn.dropout_backward(x, mask, 1.25).astype(f32))
