"""Looking up rows of a packed weight, against indexing what it unpacks to."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from planner_checks import VIEWS, each_team, fenced
from quantized_cases import FORMATS, SUPERBLOCKS, stored_superblocks
from support import bf16, f16, f32, f64, normal

import fastnorm as fn
from fastnorm._ops.common.fault import CODE, CULPRIT, STATUS_WORDS
from fastnorm._ops.gemm.lookup_plan import plan_rows
from fastnorm._ops.gemm.packed_weight import parts_of
from fastnorm._plan.operation import operation

rows_into = operation(plan_rows)


def looked_up(weight, indices, dtype=f32, wraps=False):
    """The rows, and the index that was reported."""
    (arrays, layout), status = parts_of(weight), np.zeros(STATUS_WORDS, np.int64)
    out = fenced(np.zeros((*np.shape(indices), weight.shape[1]), dtype))
    rows_into((layout, wraps), fenced(*arrays), np.asarray(indices, np.int64), out, status)
    return out, status[CULPRIT] if status[CODE] else None


def check(weight, indices, dtype=f32, wraps=False):
    out, culprit = looked_up(weight, indices, dtype, wraps)
    assert culprit is None
    assert_array_equal(out.astype(f64), weight.unpack()[indices].astype(dtype).astype(f64), strict=True)


@pytest.mark.parametrize(("stored", "wanted"), [(f32, f32), (f64, f64), (bf16, f32), (f16, f16)])
def test_a_float_weight(rng, stored, wanted):
    for depth in 0, 1, 37, 64:
        check(fn.pack_weight(normal(rng, (70, depth), stored)), rng.permutation(70), wanted)


@pytest.mark.parametrize("format", FORMATS)
def test_a_rounded_weight(rng, format):
    for depth in 0, 1, 37, 200:
        check(fn.pack_weight(normal(rng, (70, depth)), quantize=format), rng.permutation(70))


@pytest.mark.parametrize(
    ("format", "dtype"),
    [*((each, f32) for each in SUPERBLOCKS), pytest.param("q5_k", bf16, marks=pytest.mark.every_kernel)],
)
def test_gguf_s_blocks(rng, format, dtype):
    check(fn.pack_quantized(stored_superblocks(rng, format, 70, 3), format), rng.permutation(70), dtype)


def test_indices_of_any_shape_on_any_team(rng):
    weight = fn.pack_weight(normal(rng, (70, 300)), quantize="q4_0")
    for indices in np.array(3), np.zeros((2, 0), int), *(view(rng.integers(70, size=(9, 30))) for view in VIEWS):
        for _ in each_team():
            check(weight, indices)
    check(weight, np.array([-70, -1]), wraps=True)


@pytest.mark.parametrize(("bad", "wraps"), [(70, False), (-1, False), (-71, True), (1 << 60, True)])
def test_an_index_out_of_range_is_reported_and_nothing_is_written(rng, bad, wraps):
    out, culprit = looked_up(fn.pack_weight(normal(rng, (70, 5))), [3, bad, 4], wraps=wraps)
    assert culprit == bad
    assert not out.any()
