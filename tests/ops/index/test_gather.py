"""Gathering against NumPy's indexing."""

import itertools

import layouts
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from planner_checks import VIEWS, each_team, fenced, sample

from fastnorm._ops.common.fault import CODE, CULPRIT, STATUS_WORDS, Fault
from fastnorm._ops.index import plan as index
from fastnorm._plan.operation import operation
from fastnorm._plan.roles import OptionalWords, Words
from fastnorm._simd.element import ELEMENTS


@operation
def gather_into(plan, x: Words, out: Words, status: Words, i: Words, j: OptionalWords, k: OptionalWords, *, wraps):
    index.gather(plan, x, [each for each in (i, j, k) if each], out, Fault(status.data, 7), wraps)
    return out


@operation
def iota_into(plan, out: Words):
    index.iota(plan, out)
    return out


def gathered(x, *indices, order=None, wraps=True):
    """The result, whose axes lie in this order in memory, and the index that was reported."""
    indices = np.broadcast_arrays(*indices)
    shape = indices[0].shape + x.shape[len(indices) :]
    order = list(order or range(len(shape)))
    out = fenced(np.zeros([shape[axis] for axis in order], x.dtype)).transpose(np.argsort(order))
    status = np.zeros(STATUS_WORDS, np.int64)
    gather_into((wraps,), x, out, status, *indices, *[None] * (3 - len(indices)))
    return out, status[CULPRIT] if status[CODE] == 7 else None


def check(x, *indices, order=None):
    out, culprit = gathered(x, *indices, order=order)
    assert culprit is None
    assert_array_equal(out, x[indices], strict=True)


@pytest.mark.parametrize(
    "dtype", [pytest.param(each, marks=[pytest.mark.every_kernel] * (each == np.float32)) for each in ELEMENTS], ids=str
)
def test_rows_of_every_length(rng, dtype):
    for length in *range(20), 31, 32, 33, 64, 65, 200:
        check(fenced(sample(rng, (6, length), dtype)), np.array([[5, 0, -1], [-6, 2, 2]]))


@pytest.mark.parametrize("layout", VIEWS)
def test_any_strides_and_any_order_of_the_result(rng, layout):
    x = layout(sample(rng, (4, 5, 3, 9), np.float32))
    i, j = layout(rng.integers(-4, 4, (2, 6))), rng.integers(-5, 5, 6)
    for order in itertools.permutations(range(4)):
        check(x, i, j, order=order)
        check(x, i[0], order=order)


def test_scalar_and_empty_indices(rng):
    x = sample(rng, (3, 4), np.float32)
    check(x, np.array(-1))
    check(x, np.array(2), np.array(1))
    check(x, np.array([1]), np.array([3]))
    check(x, np.zeros((2, 0), np.int64))
    check(x[:0], np.zeros(0, np.int64))


def test_large_gathers_on_any_team(rng):
    image, doubled = sample(rng, (2, 40, 50, 12), np.float32), np.arange(100) // 2
    for _ in each_team():
        check(image, np.arange(2)[:, None, None], doubled[:80, None], doubled)
        check(image.reshape(2, -1), np.array([1, 0, 1]))
        check(image.reshape(-1, 12).T, rng.integers(0, 12, 7), order=(1, 0))
        check(layouts.reversed_axes(image.ravel()), rng.integers(0, image.size, 50_001))


@pytest.mark.parametrize("side", ["start", "end"])
def test_a_bad_index_is_reported_and_not_followed(rng, side):
    x = fenced(sample(rng, (4, 256), np.float32), side)
    for bad, wraps in (4, True), (-5, True), (-1, False), (2**63 - 1, True), (-(2**63), True), (2**62, False):
        out, culprit = gathered(x, np.array([0, bad, 3]), wraps=wraps)
        assert culprit == bad
        assert not out.any()
    assert gathered(x, np.array([0, 1]), np.array([255, 256]))[1] == 256
    assert gathered(x[:0], np.array([0]))[1] == 0
    assert gathered(x[:, :0], np.array([9]))[1] == 9


@pytest.mark.every_kernel
def test_iota():
    for _ in each_team():
        for count in *range(10), 100_003:
            assert_array_equal(iota_into((), fenced(np.full(count, -1))), np.arange(count))
