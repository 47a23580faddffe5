"""Folds, running results and rankings against NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from planner_checks import UFUNCS, VIEWS, each_team, fenced, sample
from support import assert_close, bf16, cast, f16, f32, f64

from fastnorm._ops.reduce import fold_plan
from fastnorm._plan.operation import operation
from fastnorm._plan.roles import Words

LENGTHS = 1, 2, 7, 8, 33, 64, 129, 300, 2100


def quick(*values):
    return pytest.param(*values, marks=pytest.mark.every_kernel)


@operation
def planned(plan, x: Words, out: Words, *, planner, options):
    planner(plan, x=x, out=out, **dict(options))
    return out


def run(planner, x, out, **options):
    return planned((planner, tuple(options.items())), x, out)


def widened(x):
    return cast(x, f64) if x.dtype in (f16, bf16, f32) else x


def terms(rng, shape, dtype, combine):
    """Values whose products and sums are exact in any order, or wrap."""
    x = sample(rng, shape, dtype)
    if combine in ("max", "min"):
        return x
    if x.dtype.kind in "iub":
        return x | (combine == "mul" and x.dtype != bool)
    return cast(np.sign(widened(x)) * np.where(rng.random(shape) < 4 / max(x.size, 8), 2, 1), dtype)


def check_fold(x, axes, combine):
    want = UFUNCS[combine].reduce(widened(x), axes, widened(x).dtype)
    got = run(fold_plan.fold, x, fenced(np.zeros(want.shape, x.dtype)), axes=axes, combine=combine)
    assert_array_equal(widened(got), widened(cast(want, x.dtype)))


@pytest.mark.parametrize(
    ("combine", "dtype"),
    [
        quick("max", f32),
        *(("max", dtype) for dtype in (bool, f16, np.int8, np.uint32)),
        *(("min", dtype) for dtype in (bool, f64, np.int64, np.uint16)),
        *(("mul", dtype) for dtype in (f32, bf16, np.int32)),
        *(("add", dtype) for dtype in (np.int64, np.uint8)),
    ],
)
def test_folds_along_rows_and_down_columns(rng, combine, dtype):
    for length, axis in itertools.product(LENGTHS, (0, 1)):
        x = terms(rng, (9, length), dtype, combine)
        check_fold(fenced(x), (axis,), combine)
    check_fold(terms(rng, (70_001,), dtype, combine), (0,), combine)
    if dtype is bool:
        for axis in 0, 1:
            check_fold(np.eye(70, 90, dtype=bool) ^ (combine == "min"), (axis,), combine)


@pytest.mark.parametrize("layout", VIEWS)
def test_folds_of_any_axes_and_strides_keep_nan(rng, layout):
    x = sample(rng, (3, 10, 2, 41), f32)
    x[0, 3, 1, 5] = x[2, 0, 0, 40] = np.nan
    for count in range(5):
        for axes in itertools.combinations(range(4), count):
            check_fold(layout(x), axes, "max")
            check_fold(layout(x).transpose(1, 3, 0, 2), axes, "max")
    check_fold(np.array(3, f32), (), "max")


@pytest.mark.parametrize(
    ("combine", "dtype", "identity"),
    [
        ("max", f32, -np.inf),
        ("max", np.int8, -128),
        ("max", bool, False),
        ("min", bool, True),
        ("min", np.uint16, 65535),
        ("mul", f32, 1),
        ("add", np.int64, 0),
    ],
)
def test_a_fold_of_nothing_is_the_identity(combine, dtype, identity):
    for shape in (0, 3, 2), (2, 3, 0), (0, 1, 0), (4, 0, 2):
        out = np.full(shape[1], not identity, dtype)
        assert (run(fold_plan.fold, np.ones(shape, dtype), out, axes=(0, 2), combine=combine) == identity).all()


@pytest.mark.parametrize(("shape", "axis"), [((1, 200_001), 1), ((5001, 37), 0), ((60_000, 3), 0), ((700, 300), 1)])
def test_large_products_have_the_same_bits_on_any_team(rng, shape, axis):
    x = 1 + sample(rng, shape, f32) / 1000
    want = widened(x).prod(axis)
    results = [run(fold_plan.fold, x, np.zeros(want.shape, f32), axes=(axis,), combine="mul") for _ in each_team()]
    assert_close(results[0], want, f32, ulps=shape[axis] ** 0.5)
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize(
    ("combine", "dtype"), [quick("add", f32), ("add", f16), ("add", np.int64), ("mul", f64), ("mul", np.int8)]
)
def test_running_results_are_those_of_a_plain_loop(rng, combine, dtype):
    working = f32 if dtype == f16 else dtype
    for shape, layout in itertools.product([(5,), (0, 3), (3, 0), (1, 1), (70, 9), (35, 2, 6)], VIEWS):
        x = layout(sample(rng, shape, dtype))
        want = UFUNCS[combine].accumulate(x.astype(working), -1, working).astype(dtype)
        for out in fenced(np.zeros_like(want)), fenced(np.zeros_like(want.T)).T:
            assert_array_equal(run(fold_plan.running, x, out, combine=combine), want)


def test_large_running_sums_on_any_team(rng):
    x = sample(rng, (301, 403), f32)
    for _ in each_team():
        for view in x, x.T:
            assert_array_equal(run(fold_plan.running, view, np.zeros_like(view), combine="add"), view.cumsum(-1))


def with_ties(rng, shape, dtype):
    """Few different values, among them the special ones."""
    values = sample(rng, 40, dtype)
    if values.dtype.kind not in "iub":
        values[:5] = 0.0, -0.0, np.inf, -np.inf, -np.nan
    elif values.dtype != bool:
        values[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return values[rng.integers(0, rng.integers(2, 41, (*shape[:-1], 1)), shape)]


def check_best(x):
    for largest, last in itertools.product([True, False], repeat=2):
        find = np.argmax if largest else np.argmin
        want = x.shape[-1] - 1 - find(widened(x)[..., ::-1], -1) if last else find(widened(x), -1)
        got = run(fold_plan.arg_extreme, x, fenced(np.full(want.shape, -1)), largest=largest, last=last)
        assert_array_equal(got, want)


def check_top(x, count):
    ranks = np.unique(widened(x), return_inverse=True)[1].reshape(x.shape)
    for largest in True, False:
        want = np.argsort(-ranks if largest else ranks, -1, kind="stable")[..., :count]
        assert_array_equal(run(fold_plan.top_indices, x, fenced(np.full(want.shape, -1)), largest=largest), want)


@pytest.mark.parametrize("dtype", [quick(f32), f64, bf16, bool, np.int8, np.uint32, np.int64])
def test_rankings_with_ties_and_special_values(rng, dtype):
    for length in LENGTHS:
        for x in with_ties(rng, (37, length), dtype), sample(rng, (3, length), dtype):
            check_best(fenced(x))
            check_best(fenced(x.T).T)
            for count in {0, 1, min(length, 6), length}:
                check_top(fenced(x), count)


@pytest.mark.parametrize("layout", VIEWS)
def test_rankings_of_any_strides(rng, layout):
    x = layout(with_ties(rng, (3, 20, 150), f32))
    for view in x, x.swapaxes(1, 2), x[0, 0], x[:0]:
        check_best(view)
        check_top(view, 4)


def test_long_lines_are_ranked_alike_on_any_team(rng):
    arrays = sample(rng, 100_003, f32), with_ties(rng, (2, 70_001), f32), sample(rng, (30, 5001), f32).T
    for _ in each_team():
        for x in arrays:
            check_best(x)
            check_top(x, 20)


def test_more_winners_than_elements_are_refused():
    with pytest.raises(ValueError, match="cannot pick 4 of the 3 elements"):
        run(fold_plan.top_indices, np.ones(3, f32), np.zeros(4, np.int64), largest=True)
    with pytest.raises(ValueError, match="cannot pick 1 of the 0 elements"):
        run(fold_plan.arg_extreme, np.ones((2, 0), f32), np.zeros(2, np.int64), largest=True, last=False)
