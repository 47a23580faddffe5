"""Attention, and the rotary embedding that feeds it."""

import itertools

import numpy as np
import pytest
from numpy import inf, nan
from support import EVERY_TAIL, assert_close, assert_exact, bf16, cast, each_dtype, f16, f32, f64, integers, normal

import fastnorm as fn
from fastnorm import reference as ref

# A few queries have a path of their own; many go through the tiles.
each_path = pytest.mark.parametrize("queries", [1, 3, 37])
each_pairing = pytest.mark.parametrize("interleaved", [False, True])


def draw(rng, queries, keys, dtype=f32, *, heads=(2, 2), width=16, value_width=None, batch=()):
    shapes = (heads[0], queries, width), (heads[1], keys, width), (heads[1], keys, value_width or width)
    return [normal(rng, batch + shape, dtype) for shape in shapes]


def check(q, k, v, ulps=16, **options):
    note = (q.shape, k.shape, v.shape, list(options))
    assert_close(
        fn.attention(q, k, v, **options), ref.attention(q, k, v, **options), q.dtype, size=2, ulps=ulps, note=note
    )


def additive(keep, dtype):
    return cast(np.where(keep, 0, -inf), dtype)


@pytest.mark.every_kernel
@each_dtype
def test_each_path(rng, dtype):
    for queries, keys in (1, 67), (3, 2500), (37, 37), (70, 600):
        qkv = draw(rng, queries, keys, dtype, heads=(4, 2), width=24)
        check(*qkv)
        check(*qkv, causal=True)
        check(*qkv, mask=rng.random((queries, keys)) < 0.7)
        check(*qkv, mask=normal(rng, (4, 1, keys), dtype))


@each_dtype
@each_path
def test_every_key_count(rng, dtype, queries):
    for keys in [*EVERY_TAIL, 255, 256, 257, 511, 513, 1025]:
        check(*draw(rng, queries, keys, dtype, heads=(1, 1)), causal=keys % 3 == 0)


@pytest.mark.parametrize("dtype", [f32, f64, bf16])
@pytest.mark.parametrize("causal", [False, True])
def test_every_query_count(rng, dtype, causal):
    for queries in [*range(1, 70), 127, 129, 257, 530]:
        for keys in 19, queries, queries + 21:
            check(*draw(rng, queries, keys, dtype, heads=(1, 1)), causal=causal)


@each_dtype
@each_path
def test_every_head_width(rng, dtype, queries):
    for width in [*EVERY_TAIL, 256, 300]:
        check(*draw(rng, queries, 21, dtype, heads=(1, 1), width=width, value_width=1 + 7 * width % 130))


@pytest.mark.parametrize("queries", [1, 2, 4, 5, 37])
def test_key_heads_serve_consecutive_query_heads(rng, queries):
    for heads, batch in itertools.product([(6, 6), (6, 3), (9, 3), (7, 1), (32, 2)], [(), (2, 3)]):
        qkv = draw(rng, queries, 45, heads=heads, batch=batch)
        check(*qkv, causal=True, mask=rng.random((*batch, heads[0], queries, 45)) < 0.8)


@each_path
def test_long_cache(rng, queries):
    for keys in 4097, 20_011:
        q, k, v = draw(rng, queries, keys, heads=(2, 1))
        check(q, k, v + 1, causal=True, ulps=32)
        for visible in np.arange(keys) >= keys - 3, np.arange(keys) < 3:  # whole parts of the cache see nothing
            check(q, k, v, mask=visible)


@each_path
@pytest.mark.parametrize(
    "shape", [(), ("k",), ("q", 1), ("q", "k"), (2, 1, 1, "k"), (4, "q", "k"), (2, 4, "q", "k")], ids=str
)
def test_masks_broadcast(rng, queries, shape):
    qkv = draw(rng, queries, 70, heads=(4, 2), batch=(2,))
    shape = [{"q": queries, "k": 70}.get(n, n) for n in shape]
    keep = np.asarray(rng.random(shape) < 0.6)
    for mask, causal in itertools.product([keep, additive(keep, f32) + normal(rng, shape)], [False, True]):
        check(*qkv, mask=mask, causal=causal)


@each_path
def test_mask_of_another_type(rng, queries):
    mask = normal(rng, (queries, 70), f16)
    check(*draw(rng, queries, 70), mask=cast(mask, f64))
    check(*draw(rng, queries, 70, f16), mask=cast(mask, f32))


@each_path
def test_mask_of_the_most_negative_number_hides_nothing_by_itself(rng, queries):
    lowest = np.finfo(f32).min
    qkv = draw(rng, queries, 70)
    check(*qkv, mask=f32(np.where(np.arange(70) < 50, lowest, 0)))
    check(*qkv, mask=np.full(70, lowest))
    check(*qkv, mask=np.full(70, np.finfo(f64).min))


@each_path
@pytest.mark.parametrize("scale", [0, 0.1, -0.25])
def test_scale(rng, queries, scale):
    check(*draw(rng, queries, 70), scale=scale, causal=True)


@each_path
@pytest.mark.parametrize("dtype", [f32, f16])
@pytest.mark.parametrize("slope", [-1, 1])
def test_scores_far_beyond_the_range_of_exp(rng, queries, dtype, slope):
    # A maximum that rises with every key, or never, in scores that are exact but too large for float16.
    k = np.stack([slope * np.arange(700), np.full(700, 512)], axis=-1)[None]
    for offset in 256, -256:
        q = np.tile([1, offset], (1, queries, 1))
        check(cast(q, dtype), cast(k, dtype), normal(rng, (1, 700, 5), dtype), scale=1)


@each_path
def test_query_that_sees_nothing_gives_zeros(rng, queries):
    q, k, v = draw(rng, queries, 70)
    for mask in np.zeros(70, bool), np.full(70, -inf, f32):
        assert_exact(fn.attention(q, k, v, mask=mask), np.zeros(q.shape), f32)
    assert_exact(fn.attention(q, k[:, :0], v[:, :0]), np.zeros(q.shape), f32)
    assert_exact(fn.attention(q, k[:, :1], v[:, :1], causal=True)[:, :-1], np.zeros((2, queries - 1, 16)), f32)


@each_path
@each_dtype
@pytest.mark.parametrize("bad", [nan, inf])
def test_hidden_keys_may_hold_anything(rng, queries, dtype, bad):
    q, k, v = draw(rng, queries, 300, dtype)
    keep = rng.random(300) < 0.7
    k[:, ~keep] = v[:, ~keep] = bad
    check(q, k, v, mask=keep)
    check(q, k, v, mask=additive(keep, dtype))


@each_path
@pytest.mark.parametrize("bad", [nan, inf])
def test_a_weight_that_underflows_does_not_hide_its_value(rng, queries, bad):
    q, k, v = draw(rng, queries, 300)
    v[:, 150, 3] = bad
    y = fn.attention(q, k, v, mask=f32(np.where(np.arange(300) == 150, -1e4, 0)))
    assert (np.isnan(y) == (np.arange(16) == 3)).all()


@each_path
@pytest.mark.parametrize("target", range(3), ids=["q", "k", "v"])
def test_nan_reaches_only_the_queries_that_see_it(rng, queries, target):
    qkv = draw(rng, queries, 70, heads=(4, 2))
    qkv[target][1, -1, 3] = nan
    check(*qkv)
    check(*qkv, causal=True)
    check(*qkv, mask=rng.random((queries, 70)) < 0.5)


@each_path
def test_split_heads_against_a_slice_of_a_cache(rng, queries):
    q = normal(rng, (2, queries, 6, 24)).swapaxes(1, 2)
    cache = np.full((2, 2, 100, 3, 24), nan, f32)
    cache[:, :, :45] = normal(rng, (2, 2, 45, 3, 24))
    check(q, *cache.swapaxes(2, 3)[..., :45, :], causal=True)


def test_no_queries(rng):
    for qkv in draw(rng, 0, 5), draw(rng, 3, 5, batch=(0,)):
        assert_exact(fn.attention(*qkv), qkv[0], f32)


@pytest.mark.every_kernel
@each_pairing
@each_dtype
def test_rope_at_every_width(rng, interleaved, dtype):
    for half in range(67):
        x, (cos, sin) = normal(rng, (2, 3, 2 * half), dtype), normal(rng, (2, 3, half), dtype)
        got, want = (m.rope(x, cos, sin, interleaved=interleaved) for m in (fn, ref))
        assert_close(got, want, dtype, ulps=4, note=half)


@each_pairing
@pytest.mark.parametrize("shape", [(9,), (5, 1), (5, 9), (2, 1, 5, 9), (3, 1, 9), (2, 3, 5, 9)])
@pytest.mark.parametrize(("dtype", "table_type"), [(f32, f32), (bf16, f32), (f32, f64)])
def test_rope_tables_broadcast_over_split_heads(rng, interleaved, shape, dtype, table_type):
    x, (cos, sin) = integers(rng, (2, 5, 3, 18), dtype).swapaxes(1, 2), integers(rng, (2, *shape), table_type)
    assert_exact(fn.rope(x, cos, sin, interleaved=interleaved), ref.rope(x, cos, sin, interleaved=interleaved), dtype)


@each_pairing
def test_rope_in_place_keeps_nan_in_its_pair(rng, interleaved):
    x, (cos, sin) = integers(rng, (3, 5, 70)), integers(rng, (2, 5, 35))
    x[1, 2, 69] = nan
    expected = ref.rope(x, cos, sin, interleaved=interleaved)
    assert np.isnan(expected).sum() == 2
    assert_exact(fn.rope(x, cos, sin, interleaved=interleaved, out=x), expected, f32)
