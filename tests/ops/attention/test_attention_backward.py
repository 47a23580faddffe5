"""Attention's statistics, its dropout and its gradient."""

import itertools

import numpy as np
import pytest
from calls import same_bits
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_close, bf16, cast, each_dtype, f16, f32, f64, limits, normal

import fastnorm as fn
from fastnorm import reference as ref

# Decoding, flash attention, and flash attention on parts of the keys.
each_path = pytest.mark.parametrize(("queries", "keys"), [(2, 300), (37, 300), (9, 1100)])


def draw(rng, queries, keys, dtype=f32, *, heads=(2, 2), depth=16, width=None):
    """dy, q, k and v."""
    width = depth if width is None else width
    shapes = (heads[0], queries, width), (heads[0], queries, depth), (heads[1], keys, depth), (heads[1], keys, width)
    return [normal(rng, shape, dtype) for shape in shapes]


def kept(heads, queries, keys, dropout, rng):
    """The mask, which values of the identity show."""
    q, k = np.zeros((heads, queries, 1), f32), np.zeros((1, keys, 1), f32)
    return fn.attention(q, k, np.eye(keys, dtype=f32)[None], dropout=dropout, rng=rng) != 0


def for_twin(q, k, options):
    if "rng" not in options:
        return options
    keep = kept(*q.shape[:2], k.shape[1], options["dropout"], options["rng"])
    return {name: value for name, value in options.items() if name != "rng"} | {"keep": keep}


def check(dy, q, k, v, **options):
    expected = ref.attention_backward(dy, q, k, v, **for_twin(q, k, options))
    for name, x, got, want in zip(
        "qkv", (q, k, v), fn.attention_backward(dy, q, k, v, **options), expected, strict=True
    ):
        size = np.abs(want[np.isfinite(want)]).max(initial=1)
        # A 16-bit y brings its rounding into the gradient.
        compute, ulps = (q.dtype, 1) if q.itemsize == 2 else (q.dtype, 32)
        assert_close(
            got, want, x.dtype, size=size, ulps=ulps, compute=compute, note=(name, q.shape, k.shape, [*options])
        )


@each_path
@pytest.mark.parametrize("spoilt", [False, True])
def test_statistics_and_dropout_on_each_path(rng, queries, keys, spoilt):
    _, q, k, v = draw(rng, queries, keys, heads=(2, 1))
    mask = rng.random((queries, keys)) < 0.8
    mask[0] = mask[:, 5] = False
    if spoilt:  # which sends every query the careful way
        v[:, 5] = nan
    options = {"mask": mask, "causal": True, "dropout": 0.4, "rng": 3, "return_stats": True}
    (y, logsumexp), expected = fn.attention(q, k, v, **options), ref.attention(q, k, v, **for_twin(q, k, options))
    assert_close(y, expected[0], f32, size=2)
    assert_close(logsumexp, expected[1], f64, compute=f32)
    assert (logsumexp[:, 0] == -inf).all()


@pytest.mark.every_kernel
def test_the_mask_depends_on_no_shape_and_no_cpu():
    whole = kept(3, 70, 1100, 0.3, 7)
    for heads, queries, keys in (1, 1, 1100), (3, 4, 77), (2, 33, 100), (1, 9, 1100):
        assert_array_equal(kept(heads, queries, keys, 0.3, 7), whole[:heads, :queries, :keys])
    assert np.packbits(whole[2, 69, 1000:1064]).tobytes().hex() == "fbed35ef55af27ef"


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_the_mask_is_fair(p):
    keep = kept(4, 256, 256, p, 0)
    limit = 5 / np.sqrt(keep.size / 2)
    deviations = (keep - (1 - p)) / np.sqrt(p * (1 - p))
    assert abs(deviations.mean()) < limit
    for axis, shift in (0, 1), (1, 1), (1, 32), (2, 1), (2, 32):
        assert abs((deviations * np.roll(deviations, shift, axis)).mean()) < limit
    assert not np.array_equal(keep, kept(4, 256, 256, p, 1))


def test_dropout_of_nothing_and_of_everything(rng):
    dy, q, k, v = draw(rng, 9, 9)
    generator = np.random.default_rng(0)
    assert same_bits([fn.attention(q, k, v, dropout=0, rng=generator)], [fn.attention(q, k, v)])
    assert generator.random() == np.random.default_rng(0).random()
    for result in fn.attention(q, k, v, dropout=1), *fn.attention_backward(dy, q, k, v, dropout=1, rng=0):
        assert_array_equal(result, 0)


@pytest.mark.every_kernel
@each_dtype
def test_each_option(rng, dtype):
    for queries, keys in (1, 67), (70, 150), (300, 90):
        arrays = draw(rng, queries, keys, dtype, heads=(4, 2), depth=24, width=19)
        check(*arrays, scale=-0.1)
        check(*arrays, causal=True, dropout=0.2, rng=5)
        check(*arrays, mask=rng.random((queries, keys)) < 0.7)
        check(*arrays, mask=normal(rng, (4, 1, keys), dtype), causal=True)


@pytest.mark.parametrize("causal", [False, True])
def test_every_length(rng, causal):
    for queries in [*range(1, 70), 127, 129, 257, 530]:
        for keys in 19, queries, queries + 81:
            check(*draw(rng, queries, keys, heads=(1, 1)), causal=causal)


def test_every_width(rng):
    for depth in range(70):
        check(*draw(rng, 13, 21, heads=(1, 1), depth=depth, width=70 - depth))


@pytest.mark.parametrize(
    "batches", [[(3,), (), ()], [(), (3,), (3,)], [(2, 1), (1, 3), (2, 3)], [(1,), (1,), (2,)], [(1, 1), (), (1,)]]
)
@pytest.mark.parametrize("queries", [5, 260])
def test_broadcast_batch_axes_are_summed(rng, batches, queries):
    shapes = (4, queries, 8), (2, 11, 8), (2, 11, 3)
    q, k, v = (normal(rng, batch + shape) for batch, shape in zip(batches, shapes, strict=True))
    check(normal(rng, fn.attention(q, k, v).shape), q, k, v)


def test_lone_matrices_and_mixed_types(rng):
    dy, q, k, v = draw(rng, 20, 30)
    check(dy[0], q[0], k[0], v[0])
    check(dy, q, k[0], v[0])
    check(dy, q, cast(k, bf16), cast(v, bf16))


@pytest.mark.parametrize("sizes", [(0, 5, 4, 3), (2, 0, 4, 3), (2, 5, 0, 3), (2, 5, 4, 0)])
def test_empty_axes(rng, sizes):
    heads, queries, keys, width = sizes
    dy, q, k, v = draw(rng, queries, keys, heads=(heads, 1), width=width)
    for got, x in zip(fn.attention_backward(dy, q, k, v), (q, k, v), strict=True):
        assert_array_equal(got, np.zeros_like(x), strict=True)
    y, logsumexp = fn.attention(q, k, v, return_stats=True)
    assert_array_equal(y, np.zeros_like(dy), strict=True)
    assert_close(logsumexp, np.logaddexp.reduce(q @ k.mT / 4, -1), f64, compute=f32)


@pytest.mark.parametrize(("heads", "queries", "keys"), [((1, 1), 600, 600), ((6, 2), 150, 400), ((3, 3), 260, 200)])
def test_bits_depend_on_neither_the_passes_nor_the_needs(rng, heads, queries, keys):
    dy, q, k, v = draw(rng, queries, keys, heads=heads)
    q[0, 100:110] *= 40  # weights that underflow
    q[0, -3] *= 1e20  # a query for the careful way
    options = {"causal": True, "dropout": 0.1, "rng": 0}
    y, logsumexp = fn.attention(q, k, v, return_stats=True, **options)
    with fn.num_threads(1):
        expected = fn.attention_backward(dy, q, k, v, **options)
    options |= {"y": y, "logsumexp": logsumexp}
    for threads in 2, 3, 16:
        with fn.num_threads(threads):
            assert same_bits(fn.attention_backward(dy, q, k, v, **options), expected)
    for needs in itertools.product([False, True], repeat=3):
        results = fn.attention_backward(dy, q, k, v, needs=needs, **options)
        assert [result is not None for result in results] == list(needs)
        assert same_bits(itertools.compress(results, needs), itertools.compress(expected, needs))


@pytest.mark.parametrize("dtype", [f32, f16])
@pytest.mark.parametrize("length", [40, 520])
def test_views_of_a_packed_gradient(rng, dtype, length):
    qkv, dy = normal(rng, (2, length, 3, 2, 12), dtype), normal(rng, (2, 2, length, 12), dtype)
    packed = np.full_like(qkv, nan)
    inputs, outs = (tuple(array.transpose(2, 0, 3, 1, 4)) for array in (qkv, packed))
    results = fn.attention_backward(dy, *inputs, causal=True, out=outs)
    assert all(result is out for result, out in zip(results, outs, strict=True))
    assert same_bits(outs, fn.attention_backward(dy, *map(np.ascontiguousarray, inputs), causal=True))


def test_outs_that_share_elements_are_written_in_turn(rng):
    arrays = draw(rng, 40, 40)
    shared = np.empty_like(arrays[1])
    fn.attention_backward(*arrays, out=(shared, None, shared))
    assert_array_equal(shared, fn.attention_backward(*arrays)[2])


@pytest.mark.every_kernel
@pytest.mark.parametrize("poison", [nan, inf])
@pytest.mark.parametrize("is_additive", [False, True])
def test_hidden_keys_and_blind_queries_have_no_effect(rng, poison, is_additive):
    dy, q, k, v = arrays = draw(rng, 70, 90)
    keep = rng.random((70, 90)) < 0.8
    keep[:, [3, 80]] = keep[[0, 66]] = False
    options = {"mask": cast(np.where(keep, 0, -inf), f32) if is_additive else keep, "dropout": 0.2, "rng": 1}
    expected = fn.attention_backward(*arrays, **options)
    k[:, 3] = v[:, 80] = q[:, 0] = dy[:, 66] = poison
    dq, dk, dv = results = fn.attention_backward(*arrays, **options)
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want, f32, ulps=32)
    assert_array_equal([dq[:, [0, 66]], dk[:, [3, 80]], dv[:, [3, 80]]], 0)


@pytest.mark.parametrize("index", range(4))
def test_nan_reaches_only_what_depends_on_it(rng, index):
    arrays = draw(rng, 80, 80)
    arrays[index][0, 37, 2] = nan
    check(*arrays, mask=np.tri(80, k=0, dtype=bool) & ~np.tri(80, k=-9, dtype=bool))


def test_scores_beyond_float32(rng):
    dy, q, k, v = draw(rng, 37, 50)
    q[:, ::3] *= 1e36
    dq, _, dv = fn.attention_backward(dy, q, k * 1e3, v * 0)
    assert_array_equal(dq, 0)
    assert_close(dv, ref.attention_backward(dy, q, k * 1e3, v)[2], f32, ulps=1000)


def test_a_scale_that_overflows_the_queries(rng):
    dy, q, k, v = draw(rng, 37, 50, depth=4)
    check(dy * f32(1e-6), q * f32(1e37), k * f32(1e-37), v * f32(1e-3), scale=40.0)


@pytest.mark.parametrize("penalty", [-1e9, -limits(f32)[2]])
def test_weights_add_up_to_one_under_a_huge_finite_mask(rng, penalty):
    dy, q, k, v = draw(rng, 9, 20)
    dv = fn.attention_backward(dy, q, k, v, mask=np.full(20, penalty, f32))[2]
    assert_allclose(dv.sum(1), dy.sum(1), atol=1e-5)
