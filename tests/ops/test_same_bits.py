"""A call's bits depend on neither the thread count, nor the alignment, nor the rest of the batch."""

import pytest
from calls import CALLS, LARGE_CALLS, record_no_recipes, same_bits
from layouts import at_offset

import fastnorm


def cases(calls):
    """Each call in each of its types. Other CPU targets repeat the first type."""
    return pytest.mark.parametrize(
        ("call", "dtype"),
        [
            pytest.param(call, dtype, marks=[pytest.mark.every_kernel] if dtype == call.dtypes[0] else [])
            for call in calls
            for dtype in call.dtypes
        ],
        ids=str,
    )


@pytest.fixture(autouse=True)
def recipes_for_the_first_type(monkeypatch, call, dtype):
    if dtype != call.dtypes[0]:
        record_no_recipes(monkeypatch)


@cases(LARGE_CALLS)
def test_any_thread_count(call, dtype):
    arrays = call.arrays(dtype)
    with fastnorm.num_threads(1):
        expected = call.run(arrays)
    for threads in (2, 2, 3, 7, 16):
        with fastnorm.num_threads(threads):
            assert same_bits(call.run(arrays), expected), f"{threads} threads"


@cases(CALLS)
def test_any_alignment(call, dtype):
    arrays = call.arrays(dtype)
    expected = call.run(arrays)
    for offset in (0, 1, dtype.itemsize, 16, 56):
        moved = {key: at_offset(array, offset) for key, array in arrays.items()}
        assert same_bits(call.run(moved), expected), f"inputs at offset {offset}"
        if call.takes_out:
            out = [at_offset(y, offset) for y in call.blank_out(expected)]
            assert same_bits(call.run(arrays, out), expected), f"out at offset {offset}"


@cases([call for call in CALLS if call.batch and call.arguments[0].shape[0] > 1])
def test_whatever_else_is_in_the_batch(call, dtype):
    arrays = call.arrays(dtype)
    whole = call.run(arrays)[0]
    for part in (slice(1), slice(-1, None), slice(1, 3), slice(1, 6), slice(len(whole) // 2, None)):
        alone = call.run(arrays | {key: arrays[key][part] for key in call.batch})[0]
        assert same_bits([alone], [whole[part]]), f"items {part}"
