"""The rotary embedding, with either pairing of the features."""

import numpy as np
import pytest
from numpy import nan
from support import assert_close, assert_exact, bf16, each_dtype, f32, f64, integers, normal

import fastnorm as fn
from fastnorm import reference as ref

each_pairing = pytest.mark.parametrize("interleaved", [False, True])


@pytest.mark.every_kernel
@each_pairing
@each_dtype
def test_rope_at_every_width(rng, interleaved, dtype):
    for half in range(67):
        x, (cos, sin) = normal(rng, (2, 3, 2 * half), dtype), normal(rng, (2, 3, half), dtype)
        got, want = (m.rope(x, cos, sin, interleaved=interleaved) for m in (fn, ref))
        assert_close(got, want, dtype, ulps=4, note=half)


@each_pairing
@pytest.mark.parametrize("shape", [(9,), (5, 1), (5, 9), (2, 1, 5, 9), (3, 1, 9), (2, 3, 5, 9)])
@pytest.mark.parametrize(("dtype", "table_type"), [(f32, f32), (bf16, f32), (f32, f64)])
def test_rope_tables_broadcast_over_split_heads(rng, interleaved, shape, dtype, table_type):
    x, (cos, sin) = integers(rng, (2, 5, 3, 18), dtype).swapaxes(1, 2), integers(rng, (2, *shape), table_type)
    assert_exact(fn.rope(x, cos, sin, interleaved=interleaved), ref.rope(x, cos, sin, interleaved=interleaved), dtype)


@each_pairing
def test_rope_in_place_keeps_nan_in_its_pair(rng, interleaved):
    x, (cos, sin) = integers(rng, (3, 5, 70)), integers(rng, (2, 5, 35))
    x[1, 2, 69] = nan
    expected = ref.rope(x, cos, sin, interleaved=interleaved)
    assert np.isnan(expected).sum() == 2
    assert_exact(fn.rope(x, cos, sin, interleaved=interleaved, out=x), expected, f32)


@each_pairing
@each_dtype
def test_rope_backward_in_place_on_packed_heads(rng, interleaved, dtype):
    packed, (cos, sin) = integers(rng, (5, 3, 2, 22), dtype), integers(rng, (2, 5, 11), dtype)
    dy, others = packed[:, 0].swapaxes(0, 1), packed[:, 1:].copy()
    expected = ref.rope_backward(dy, cos, sin, interleaved=interleaved)
    assert_exact(fn.rope_backward(dy, cos, sin, interleaved=interleaved, out=dy), expected, dtype)
    assert_exact(packed[:, 1:], others, dtype)
