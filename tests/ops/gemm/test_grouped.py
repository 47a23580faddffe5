"""The product of groups of rows with a stack of weights, against `linear` on each group."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from planner_checks import each_team, fenced
from quantized_cases import stored_superblocks
from support import bf16, f32, normal

import fastnorm as fn
from fastnorm._graph.packed import grouped_linear, in_whole_panels, stacked


def experts(rng, kind, features):
    """Four weights as rows, and the way to pack such rows."""
    if kind == "q4_k":
        return [stored_superblocks(rng, kind, features, 2) for _ in range(4)], lambda rows: fn.pack_quantized(
            rows, kind
        )
    dtype, format = (f32, kind) if isinstance(kind, str) else (kind, None)
    return normal(rng, (4, features, 700), dtype), lambda rows: fn.pack_weight(rows, quantize=format)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(f32, f32), (bf16, bf16), pytest.param("q8_0", f32, marks=pytest.mark.every_kernel), ("q4_k", f32)],
)
def test_each_group_has_the_bits_of_its_own_linear_layer_on_any_team(rng, kind, dtype):
    for features, rows, ends in (
        (200, 2, [0, 1, 1, 2]),
        (7, 9, [3, 4, 6, 9]),
        (192, 300, [1, 290, 290, 300]),
        (70, 9, [-5, 4, 2, 7]),  # no group reaches the last rows
        (70, 9, [2, 1 << 40, 3, 9]),
        (70, 0, [0, 0, 0, 0]),
    ):
        weights, pack = experts(rng, kind, features)
        stack = stacked((pack(in_whole_panels(each)) for each in weights), 4, features)
        x, expected = fenced(normal(rng, (rows, stack.shape[1]), dtype)), np.zeros((rows, features), dtype)
        bounds = np.maximum.accumulate(np.clip([0, *ends], 0, rows))
        for weight, first, end in zip(weights, bounds, bounds[1:], strict=False):
            expected[first:end] = fn.linear(x[first:end], pack(weight))
        for _ in each_team():
            grouped_linear(x, stack, np.array(ends), out=(out := fenced(np.ones_like(expected))))
            assert_array_equal(out.astype(f32), expected.astype(f32))
