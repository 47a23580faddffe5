"""Matrix products. Small integers as data make every comparison exact, whatever the order of the sums."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from numpy import inf, nan
from numpy.testing import assert_array_equal
from support import (
    EVERY_TAIL,
    assert_all_exact,
    assert_close,
    assert_exact,
    assert_within,
    bf16,
    each_16_bit_dtype,
    each_dtype,
    f16,
    f32,
    f64,
    integers,
    normal,
)

import fastnorm as fn
from fastnorm import reference as ref

each_transpose = pytest.mark.parametrize(("ta", "tb"), list(itertools.product([False, True], repeat=2)))
each_b_layout = pytest.mark.parametrize("tb", [False, True])


def shapes(m, k, n, ta, tb):
    return (k, m) if ta else (m, k), (n, k) if tb else (k, n)


def check(rng, m, k, n, dtype, ta=False, tb=False, batches=((), ()), backward=False):
    a, b = (integers(rng, batch + s, dtype) for batch, s in zip(batches, shapes(m, k, n, ta, tb), strict=True))
    flags, note = {"transpose_a": ta, "transpose_b": tb}, f"{a.shape} x {b.shape}"
    y = fn.matmul(a, b, **flags)
    assert_exact(y, ref.matmul(a, b, **flags), dtype, note)
    if backward:
        dy = integers(rng, y.shape, dtype)
        assert_all_exact(fn.matmul_backward(dy, a, b, **flags), ref.matmul_backward(dy, a, b, **flags), dtype, note)


@pytest.mark.every_kernel
@each_dtype
@each_transpose
def test_each_path(rng, dtype, ta, tb):
    for m, k, n in (1, 67, 131), (3, 300, 150), (37, 67, 1), (13, 17, 23), (131, 300, 133):
        check(rng, m, k, n, dtype, ta, tb, backward=True)
    for batches in ((37,), (37,)), ((5, 1), (7,)):
        check(rng, 3, 4, 2, dtype, ta, tb, batches, backward=True)


@each_dtype
@each_transpose
def test_many_rows_against_every_narrow_width(rng, dtype, ta, tb):
    for n in range(1, 18):
        check(rng, 50, 133, n, dtype, ta, tb)
    check(rng, 49, 133, 3, dtype, ta, tb, ((2, 3), (3,)), backward=True)


@each_dtype
@each_transpose
def test_strides_that_share_cache_sets(rng, dtype, ta, tb):
    for m, k, n in (55, 1024, 101), (1024, 7, 35), (8, 5, 1024):
        check(rng, m, k, n, dtype, ta, tb)


@each_dtype
@each_b_layout
def test_every_tile_height_and_width(rng, dtype, tb):
    for m, n in itertools.product([1, 2, 3, 4, 5, 6, 7, 13], EVERY_TAIL):
        check(rng, m, 19, n, dtype, tb=tb)


@each_dtype
@each_transpose
def test_every_depth(rng, dtype, ta, tb):
    for k in [*EVERY_TAIL, 255, 256, 257, 383, 385, 511, 512, 513, 1025]:
        for m, n in (1, 9), (2 + k % 3, 21), (14, 35):
            check(rng, m, k, n, dtype, ta, tb)


@each_dtype
@each_transpose
def test_every_row_count(rng, dtype, ta, tb):
    for m in range(1, 67):
        check(rng, m, 70, 1, dtype, ta, tb)
        check(rng, m, 70, 83, dtype, ta, tb)


@pytest.mark.parametrize("dtype", [f32, bf16])
@each_b_layout
def test_every_tail_of_a_large_product(rng, dtype, tb):
    for extra in range(65):
        check(rng, 100 + extra % 13, 260 + extra % 5, 192 + extra, dtype, ta=extra % 2 == 1, tb=tb)


@each_dtype
@each_transpose
def test_several_cache_blocks(rng, dtype, ta, tb):
    for m, k, n in (517, 530, 521), (1201, 33, 70), (25, 270, 2101), (2, 1100, 1031), (7, 9001, 9):
        check(rng, m, k, n, dtype, ta, tb)


@pytest.mark.parametrize("dtype", [f32, f64])
@each_transpose
def test_batches_of_tiny_matrices(rng, dtype, ta, tb):
    for index, (m, k, n) in enumerate(itertools.product([1, 2, 3, 4, 5, 8], repeat=3)):
        check(rng, m, k, n, dtype, ta, tb, [(1 + index % 35,)] * 2)
    check(rng, 4, 4, 4, dtype, ta, tb, [(10_001,)] * 2)


@each_transpose
@pytest.mark.parametrize(
    "batches", [((), (3,)), ((3,), ()), ((2, 1), (3,)), ((2, 1, 4), (3, 1)), ((0,), (1,))], ids=str
)
def test_broadcast_batches(rng, ta, tb, batches):
    for m, k, n in (2, 3, 4), (1, 33, 1), (13, 35, 70), (3, 0, 2), (0, 3, 2):
        check(rng, m, k, n, f32, ta, tb, batches, backward=True)


@pytest.mark.parametrize(("left", "right"), [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((5,), (5, 3))])
def test_gradients_of_vectors(rng, left, right):
    a, b = integers(rng, left), integers(rng, right)
    dy = integers(rng, np.shape(a @ b))
    assert_all_exact(fn.matmul_backward(dy, a, b), ref.matmul_backward(dy, a, b), f32)


@each_transpose
@pytest.mark.parametrize(("batch", "m", "k", "n"), [((7,), 4, 6, 5), ((11, 3), 23, 17, 13)])
def test_real_valued_batches(rng, batch, m, k, n, ta, tb):
    left, right = shapes(m, k, n, ta, tb)
    a, b = rng.normal(0, 0.2, batch + left).astype(f32), rng.normal(0, 0.1, batch + right).astype(f32)
    dy, flags = np.ones((*batch, m, n), f32), {"transpose_a": ta, "transpose_b": tb}
    results, expected = ([lib.matmul(a, b, **flags), *lib.matmul_backward(dy, a, b, **flags)] for lib in (fn, ref))
    assert_within(results, expected, f32, 1e-7, 1e-6)


@each_dtype
@each_b_layout
def test_operands_keep_all_their_bits(rng, dtype, tb):
    for m in 1, 3, 20, 150:
        a, b = (normal(rng, shape, dtype) for shape in shapes(m, 600, 140, False, tb))
        assert_close(fn.matmul(a, b, transpose_b=tb), ref.matmul(a, b, transpose_b=tb), dtype, ulps=16, note=m)


@pytest.mark.parametrize(
    ("left", "right", "result"), [(f16, bf16, f32), (f32, bf16, f32), (f16, f32, f32), (f32, f64, f64)]
)
def test_promotion(rng, left, right, result):
    a, b, dy = integers(rng, (7, 19), left), integers(rng, (19, 21), right), integers(rng, (7, 21), result)
    assert_exact(fn.matmul(a, b), ref.matmul(a, b), result)
    gradients = zip(fn.matmul_backward(dy, a, b), ref.matmul_backward(dy, a, b), (left, right), strict=True)
    for got, want, dtype in gradients:
        assert_exact(got, want, dtype)


@each_16_bit_dtype
def test_partial_sums_are_never_rounded(dtype):
    assert fn.matmul(np.ones(4096, dtype), np.ones(4096, dtype)) == 4096
    # Each half is far too large for 16 bits to hold the 1 that is left in the end.
    row = np.repeat([1, 255, -255], [1, 700, 700]).astype(dtype)
    for m in 1, 7, 150:
        assert_exact(fn.matmul(np.tile(row, (m, 1)), np.ones((row.size, 70), dtype)), np.ones((m, 70)), dtype)
    ones = np.ones((row.size, 1, 1), dtype)
    assert_exact(fn.matmul_backward(row[:, None, None], ones, ones[0])[1], [[1]], dtype)


@each_dtype
@each_b_layout
def test_bad_values_reach_only_their_row_or_column(rng, dtype, tb):
    for m, k, n in (2, 3, 3), (3, 37, 21), (13, 37, 67), (130, 261, 131):
        a, b = integers(rng, (2, m, k), dtype), integers(rng, (2, k, n), dtype)
        a[0, 1, 0], a[1, -1, -1], b[0, -1, -1], b[1, 0, 1] = nan, inf, -inf, inf
        assert_exact(fn.matmul(a, b.mT.copy() if tb else b, transpose_b=tb), ref.matmul(a, b), dtype, (m, k, n))


def test_edges():
    assert_exact(fn.matmul(f32([[0, 1]]), f32([[inf, 1], [1, 1]])), [[nan, 1]], f32)
    stale = np.full((2, 3), nan, f32)
    assert_exact(fn.matmul(np.ones((2, 0), f32), np.ones((0, 3), f32), stale), np.zeros((2, 3)), f32)


def test_gradient_counts_every_use_of_a_broadcast_operand():
    a, b = np.ones((5, 1, 2, 3), f32), np.ones((7, 3, 4), f32)
    assert_all_exact(fn.matmul_backward(np.ones((5, 7, 2, 4), f32), a, b), [7 * 4 * a, 5 * 2 * b], f32)


def test_views_into_a_view(rng):
    a = integers(rng, (3, 19, 19))[:, ::-1, ::-1]
    b = np.broadcast_to(integers(rng, (19, 1)), a.shape)
    out = np.zeros((19, 3, 38), f32).transpose(1, 0, 2)[..., ::2]
    assert fn.matmul(a, b, out) is out
    assert_exact(out, ref.matmul(a, b), f32)


def test_heads_split_from_one_matrix(rng):
    q, k = integers(rng, (2, 45, 2, 3, 24)).transpose(2, 0, 3, 1, 4)
    assert_exact(fn.matmul(q, k.mT), ref.matmul(q, k.mT), f32)


def test_numpy_keywords_and_masked_arrays_go_to_numpy(rng):
    a, b = integers(rng, (2, 4, 4))
    for keywords in {"dtype": f64}, {"axes": [(1, 0), (0, 1), (0, 1)]}:
        assert_array_equal(fn.matmul(a, b, **keywords), np.matmul(a, b, **keywords), strict=True)
    assert isinstance(fn.matmul(np.ma.masked_less(a, 0), b), np.ma.MaskedArray)


def test_transposes_apply_to_types_that_go_to_numpy(rng):
    a, b = integers(rng, (3, 2), np.int64), integers(rng, (4, 3), np.int64)
    assert_array_equal(fn.matmul(a, b, transpose_a=True, transpose_b=True), a.T @ b.T, strict=True)


TYPE_PAIRS = [(f32, f32)] * 4 + [(f64, f64), (f16, f16), (f16, f32), (f32, f64)] * 2
TYPE_PAIRS += [(np.int32, np.int8), (np.int64, f32), (bool, bool), (f32, np.complex64), (object, f64), ("U1", f32)]


def laid_out(rng, shape, dtype, broadcast=True):
    """Small integers with a random order of the axes in memory, and a random step along each."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, -1, 2, -3], len(shape))
    base = integers(rng, [shape[i] * abs(steps[i]) for i in order], dtype).transpose(np.argsort(order))
    view = base[(..., *(slice(None, None, step) for step in steps))]
    if broadcast and view.ndim and rng.random() < 0.15:
        return np.broadcast_to(view[..., :1], shape)
    return view


def outcome(matmul, a, b, out):
    try:
        return matmul(a, b, out)
    except (ValueError, TypeError) as error:
        return ValueError if isinstance(error, ValueError) else TypeError


@settings(max_examples=600)
@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, min_side=0, max_side=7),
    st.sampled_from(TYPE_PAIRS),
    st.sampled_from([None, None, None, "out", "out", "cast out", "long out", "long a", "long batch", "scalar a"]),
    st.integers(0, 2**32),
)
def test_drop_in_for_numpy(signature, types, twist, seed):
    rng = np.random.default_rng(seed)
    (left, right), result = signature
    match twist:
        case "long a":
            left = (*left[:-1], left[-1] + 1)
        case "long batch":
            left = (left[0] + 2, *left[1:])
        case "scalar a":
            left = ()
        case "long out":
            result = (*result[:-1], 9)
    a, b, out = laid_out(rng, left, types[0]), laid_out(rng, right, types[1]), None
    if twist and twist.endswith("out"):
        out_type = [f16, f64, np.int32][seed % 3] if twist == "cast out" else np.result_type(*types)
        out = laid_out(rng, result, out_type, broadcast=False)
    want, got = outcome(np.matmul, a, b, None if out is None else out.copy()), outcome(fn.matmul, a, b, out)
    if isinstance(want, type):
        assert got is want
    else:
        assert type(got) is type(want)
        assert out is None or got is out
        assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("rows", range(1, 14))
def test_few_rows_by_a_large_matrix_at_every_remainder_of_the_depth(rows, rng):
    for depth in range(128, 132):
        a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((rows, depth), (depth, 301)))
        np.testing.assert_array_equal(fn.matmul(a, b), a @ b)


@pytest.mark.parametrize("depth", range(1, 6))
def test_products_of_few_terms(depth, rng):
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((90, depth), (depth, 301)))
    for right in b, np.asfortranarray(b):
        np.testing.assert_array_equal(fn.matmul(a, right), a @ b)
