"""The copy between layouts that are contiguous along different axes, which serves transposed inputs and outputs."""

import itertools

import numpy as np
import pytest
from support import EVERY_TAIL, each_16_bit_dtype, each_dtype, f32, normal

import fastnorm as fn


def copied(x, out=None):
    return fn.dropout_backward(x, np.True_, 1, out=out)


@pytest.mark.every_kernel
@each_dtype
def test_every_tail_of_both_axes(rng, dtype):
    for size, other in itertools.product([*EVERY_TAIL, 129], [8, 67]):
        for shape in (size, other), (other, size):
            x = normal(rng, shape, dtype)
            assert copied(x.T).tobytes() == x.T.tobytes(), shape


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_every_order_of_axes_in_and_out(rng, order):
    x = normal(rng, (9, 3, 70, 11), f32)[::-1].transpose(order)
    out = np.empty((9, 3, 70, 11), f32).transpose(order)
    assert copied(x).tobytes() == x.tobytes()
    assert copied(x.copy(), out).tobytes() == x.tobytes()


@each_16_bit_dtype
def test_every_16_bit_value_survives(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(256, 256).T
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(copied(x).astype(f32), x.astype(f32))
