"""The table of calls is complete."""

from pathlib import Path

from calls import CALLS, LARGE_CALLS, OPERATIONS

import fastnorm
from fastnorm._ops.families import FAMILIES
from fastnorm._ops.gemm.examples import QUANTIZED_FORMATS, STORED_FORMATS
from fastnorm._ops.gemm.quantized.formats import FORMATS

NOT_OPERATIONS = {
    "PackedFilter",
    "PackedWeight",
    "get_num_threads",
    "num_threads",
    "set_num_threads",
    "show_config",
    "warmup",
    "profile",
    "Profile",
}


def test_every_public_operation_has_a_row():
    public = {name for name in fastnorm.__all__ if callable(getattr(fastnorm, name))}
    assert set(OPERATIONS) == public - NOT_OPERATIONS


def test_every_folder_with_examples_is_a_family():
    assert {path.parent.name for path in Path(fastnorm.__file__).parent.glob("_ops/*/examples.py")} == set(FAMILIES)


def test_every_operation_has_a_twin():
    without = {op for op in OPERATIONS if not hasattr(fastnorm.reference, op)}
    assert without == {"pack_filter", "pack_quantized", "pack_weight"}


def test_every_quantised_format_is_warmed():
    assert {*QUANTIZED_FORMATS, *STORED_FORMATS} == set(FORMATS)


def test_every_operation_that_computes_has_a_large_row():
    assert set(OPERATIONS) - {call.op for call in LARGE_CALLS} == {"broadcast_to"}


def test_rows_have_distinct_names():
    assert len({repr(call) for call in CALLS}) == len(CALLS)
