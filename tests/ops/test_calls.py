"""The table of calls is complete."""

from calls import CALLS, LARGE_CALLS, OPERATIONS

import fastnorm

NOT_OPERATIONS = {"PackedWeight", "get_num_threads", "num_threads", "set_num_threads", "show_config", "warmup"}


def test_every_public_operation_has_a_row():
    public = {name for name in fastnorm.__all__ if callable(getattr(fastnorm, name))}
    assert set(OPERATIONS) == public - NOT_OPERATIONS


def test_every_operation_that_computes_has_a_large_row():
    assert set(OPERATIONS) - {call.op for call in LARGE_CALLS} == {"broadcast_to"}


def test_rows_have_distinct_names():
    assert len({repr(call) for call in CALLS}) == len(CALLS)
