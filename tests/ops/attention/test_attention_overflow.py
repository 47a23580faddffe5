"""Finite inputs give the finite answer, however near they are to the type's limit."""

import numpy as np
import pytest
from support import assert_close, bf16, cast, f32, f64, limits, normal

import fastnorm as fn
from fastnorm import reference as ref

# Decoding, flash attention, and flash attention on parts of the keys.
each_path = pytest.mark.parametrize(("queries", "keys"), [(1, 300), (37, 300), (9, 1100)])


@pytest.mark.every_kernel
@each_path
@pytest.mark.parametrize("dtype", [f32, f64, bf16])
def test_values_whose_sum_overflows(rng, dtype, queries, keys):
    q, k = normal(rng, (2, queries, 8), dtype), cast(0.1 * rng.standard_normal((2, keys, 8)), dtype)
    v = cast(limits(dtype)[2] * rng.uniform(0.2, 0.9, (2, keys, 5)), dtype)
    assert_close(fn.attention(q, k, v), ref.attention(q, k, v), dtype, ulps=32)


@each_path
@pytest.mark.parametrize("signs", [(1, 1), (-1, -1), (-1, 1)])
def test_scores_that_overflow(rng, queries, keys, signs):
    q = cast(1e37 * rng.uniform(0.5, 1, (queries, 8)), f32)
    k, v = cast(1e37 * rng.uniform(0.5, 1, (keys, 8)) * (signs * 4), f32), normal(rng, (keys, 5))
    assert_close(fn.attention(q, k, v, causal=True), ref.attention(q, k, v, causal=True), f32)


@each_path
def test_a_scale_that_overflows_the_queries(rng, queries, keys):
    q, k = cast(1e37 * rng.standard_normal((queries, 8)), f32), cast(1e-37 * rng.standard_normal((keys, 8)), f32)
    v = normal(rng, (keys, 5))
    assert_close(fn.attention(q, k, v, scale=1e4), ref.attention(q, k, v, scale=1e4), f32, ulps=32)


@pytest.mark.parametrize("hidden", [slice(600), slice(500, None), slice(None)])
def test_a_part_of_the_keys_may_be_all_hidden(rng, hidden):
    q, k, v, mask = normal(rng, (9, 8)), normal(rng, (1100, 8)), normal(rng, (1100, 5)), np.ones(1100, bool)
    mask[hidden], v[hidden] = False, np.nan
    assert_close(fn.attention(q, k, v, mask=mask), ref.attention(q, k, v, mask=mask), f32, size=2)
