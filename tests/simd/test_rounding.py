"""Every 16-bit value is read exactly, and results are rounded once, to nearest even, keeping NaN."""

import numpy as np
import pytest
from support import assert_exact, cast, each_16_bit_dtype, every_value, f32, f64, limits

import fastnorm as fn
from fastnorm import reference as ref

pytestmark = [pytest.mark.every_kernel, each_16_bit_dtype]


def test_float32_at_and_beside_every_tie(dtype):
    values = cast(every_value(dtype)[: 2**15], f64)
    values = values[np.isfinite(values)]
    ladder = np.append(values, 2 * values[-1] - values[-2])  # the last tie is the one that overflows
    ties = cast((ladder[:-1] + ladder[1:]) / 2, f32)
    # Adding a rounding bias to the bits would turn these NaNs into inf or zero.
    special = np.uint32([0x7F800001, 0x7FFFFFFF, 0x7FC00000, 0x7F800000, 0x7F7FFFFF, 1]).view(f32)
    wide = np.concatenate(
        [cast(values, f32), ties, np.nextafter(ties, f32(0)), np.nextafter(ties, f32("inf")), special]
    )
    wide = np.concatenate([wide, -wide])
    # The norm of a zero row is its bias, so this stores any float32 that we like.
    assert_exact(fn.layer_norm(np.zeros(wide.size, dtype), None, wide), wide, dtype)


@pytest.mark.parametrize("scale", [1.5, 3, 1 / 0.9, 1 + 2**-8, 1 + 2**-11, 1024])
def test_dropout_of_every_value(dtype, scale):
    x = every_value(dtype)
    with np.errstate(all="ignore"):
        expected = cast(x, f32) * f32(scale)
    got = fn.dropout_backward(x, np.full(x.size // 8, 255, np.uint8), scale)
    assert_exact(got, expected, dtype)
    numbers = ~np.isnan(expected)
    assert (np.signbit(got) == np.signbit(expected))[numbers].all()


def test_sum_of_every_value_and_its_neighbour(dtype):
    pairs = np.stack([every_value(dtype), np.roll(every_value(dtype), 1)])
    with np.errstate(all="ignore"):
        expected = ref.sum(pairs, 0)
    assert_exact(fn.sum(pairs, 0), expected, dtype)
    assert_exact(fn.sum(pairs.T.copy(), 1), expected, dtype)
    assert_exact(fn.add_rms_norm(*pairs.reshape(2, 256, 256))[1].ravel(), expected, dtype)


def test_products_with_every_value(dtype):
    x, factors = every_value(dtype), cast([1, 1.5, -3], dtype)
    x = x[~(np.abs(cast(x, f64)) < limits(f32)[1])]  # a CPU's bfloat16 dot product may flush subnormals
    with np.errstate(all="ignore"):
        expected = cast(factors, f64)[:, None] * cast(x, f64)
    assert_exact(fn.matmul(factors[:, None], x[None]), expected, dtype)
    assert_exact(fn.matmul(x[:, None], factors[None]), expected.T, dtype)
    y = fn.conv_transpose3d(x.reshape(1, 1, 1, -1), factors.reshape(1, 3, 1, 1, 1))
    assert_exact(y[:, 0, 0], expected, dtype)
