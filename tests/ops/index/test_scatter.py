"""Scattering against NumPy's `ufunc.at`, and listing a mask against `flatnonzero`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from planner_checks import UFUNCS, VIEWS, each_team, fenced, sample
from support import bf16, cast, f16, f32, f64

from fastnorm._ops.common.fault import CODE, CULPRIT, STATUS_WORDS, Fault
from fastnorm._ops.index import plan as index
from fastnorm._plan.operation import operation
from fastnorm._plan.roles import OptionalWords, Words


@operation
def scatter_into(plan, out: Words, updates: Words, status: Words, i: Words, j: OptionalWords, *, combine, wraps):
    index.scatter(plan, out, [i, j] if j else [i], updates, combine, Fault(status.data, 7), wraps)
    return out


@operation
def nonzero_into(plan, mask: Words, out: Words, count: Words):
    index.nonzero(plan, mask, out, count)
    return out


def scatter(out, indices, updates, combine, wraps=True):
    """Return the index that was reported."""
    status = np.zeros(STATUS_WORDS, np.int64)
    scatter_into((combine, wraps), out, updates, status, *[*np.broadcast_arrays(*indices), None][:2])
    return status[CULPRIT] if status[CODE] == 7 else None


def check(out, indices, updates, combine):
    want = out.copy()
    if combine == "set":
        want[indices] = np.ascontiguousarray(updates).reshape(updates.shape)
    else:
        with np.errstate(all="ignore"):
            UFUNCS[combine].at(want, indices, updates)
    assert scatter(out, indices, updates, combine) is None
    assert_array_equal(*(cast(each, f32) if each.dtype == bf16 else each for each in (out, want)))


@pytest.mark.parametrize(
    ("combine", "dtype"),
    [
        pytest.param("add", f32, marks=pytest.mark.every_kernel),
        *(("set", dtype) for dtype in (bool, f16, f32, np.int64)),
        *(("add", dtype) for dtype in (bool, f16, np.int8)),
        *(("mul", dtype) for dtype in (f64, bf16, np.int64)),
        *(("max", dtype) for dtype in (f32, np.uint8, np.int16)),
        *(("min", dtype) for dtype in (f64, np.uint64)),
    ],
)
def test_repeated_indices_combine_in_order(rng, combine, dtype):
    for tail in (), (1,), (3,), (8,), (71,), (2, 33):
        updates = sample(rng, (3, 4, *tail), dtype)
        if updates.dtype.kind == "f":
            updates.flat[::7] = np.nan
        check(fenced(sample(rng, (5, *tail), dtype)), (rng.integers(-5, 5, (3, 4)),), fenced(updates), combine)


@pytest.mark.parametrize("layout", VIEWS)
def test_any_strides(rng, layout):
    i, j = layout(rng.integers(-4, 4, (2, 6))), rng.integers(0, 5, 6)
    for out_layout in VIEWS[:-1]:
        out = out_layout(sample(rng, (4, 5, 3, 9), f32))
        check(out, (i, j), layout(sample(rng, (2, 6, 3, 9), f32)), "add")
        check(out, (j - 1,), layout(sample(rng, (6, 5, 3, 9), f32)), "set")


def test_scalars_and_empty_arrays(rng):
    out = sample(rng, (3, 4), f32)
    check(out, (np.array(1),), np.array(2, f32), "add")
    check(out, (np.array(1), np.array(-1)), np.array(2, f32), "add")
    check(out, (np.zeros(0, np.int64),), out[:0], "add")
    check(out[:, :0], (np.array([1]),), np.zeros((1, 0), f32), "add")


def test_large_scatters_have_the_same_bits_on_any_team(rng):
    for _ in each_team():
        for rows, count, tail in (5000, 60_000, ()), (300, 2000, (70,)), (2, 3, (50_001,)), (3, 40, (7, 301)):
            indices = (rng.integers(0, rows, count),)
            check(sample(rng, (rows, *tail), f32)[::-1], indices, sample(rng, (count, *tail), f32), "add")


@pytest.mark.parametrize("side", ["start", "end"])
def test_a_bad_index_is_reported_before_anything_is_written(side):
    out = fenced(np.zeros((4, 256), f32), side)
    for bad, wraps in (4, True), (-5, True), (-1, False), (-(2**63), True):
        assert scatter(out, [np.array([0, bad])], np.ones((2, 256), f32), "set", wraps) == bad
    assert not out.any()


@pytest.mark.every_kernel
def test_nonzero(rng):
    for _ in each_team():
        for length in 0, 1, 31, 32, 65, 100_003:
            for share in 0, 0.01, 0.5, 1:
                mask, out, count = fenced(rng.random(length) < share), fenced(np.full(length, -1)), np.array(-1)
                nonzero_into((), mask, out, count)
                assert_array_equal(out[:count], np.flatnonzero(mask))
                assert count == mask.sum()
                assert (out[count:] == -1).all()
