"""The bits of a dropout mask, against the algorithm spelled out in Python integers."""

import numpy as np
import pytest

import fastnorm as fn


def philox(counter, key, rounds):
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(rounds):
        (high_a, low_a), (high_c, low_c) = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
        a, b, c, d = high_c ^ b ^ k0, low_c, high_a ^ d ^ k1, low_a
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a, b, c, d


def test_the_model_is_philox():
    assert philox((0, 0, 0, 0), (0, 0), 10) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)


@pytest.mark.every_kernel
@pytest.mark.parametrize("p", [0.1, 0.5, 0.999, 2.0**-9])
def test_a_mask_is_the_same_on_every_cpu(p):
    count, key = 2500, np.random.default_rng(7).integers(0, 2**32, 2, np.uint32).tolist()
    keep = []
    for word in range(-(-count // 32)):
        digits = [random for draw in range(16) for random in philox((word, 0, draw, 0), key, 7)]
        keep += [int("".join(str(digit >> bit & 1) for digit in digits), 2) >= p * 2**64 for bit in range(32)]
    np.testing.assert_array_equal(fn.dropout(np.ones(count, np.float32), p, rng=7)[1], fn.pack_mask(keep[:count]))
