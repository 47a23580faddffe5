"""Up to NumPy's 64 axes every function works, and past them, or past any array's size, it refuses at once."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import as_tuple, f32, integers

import fastnorm as fn

X = np.ones((2, 4), f32)
VOLUME = np.ones((1, 1, 1, 1, 1), f32)
TAKES_INTEGERS = [
    ("shape", lambda value: fn.sum_backward(1.0, value)),
    ("shape", lambda value: fn.mean_backward(1.0, value)),
    ("shape", lambda value: fn.broadcast_to_backward(X, value)),
    ("shape", lambda value: fn.unpack_mask(np.ones(16, np.uint8), value)),
    ("axis", lambda value: fn.sum_backward(1.0, (2, 4), value)),
    ("axis", lambda value: fn.sum(X, value)),
    ("axis", lambda value: fn.softmax(X, value)),
    ("axis", lambda value: fn.layer_norm(X, axis=value)),
    ("axis", lambda value: fn.rms_norm_backward(X, X, axis=value)),
    ("stride", lambda value: fn.conv3d(VOLUME, VOLUME, stride=value)),
    ("padding", lambda value: fn.conv_transpose3d(VOLUME, VOLUME, padding=value)),
]
ON_ROWS = {
    "attention": lambda x: fn.attention(x, x, x, mask=np.ones((*x.shape[:-1], 1), bool)),
    "layer_norm": lambda x: fn.layer_norm(x, return_stats=True),
    "layer_norm_backward": lambda x: fn.layer_norm_backward(x, x),
    "add_rms_norm": lambda x: fn.add_rms_norm(x, x),
    "softmax": fn.softmax,
    "swiglu": lambda x: fn.swiglu(x, x),
    "rope": lambda x: fn.rope(x, x[..., :2], x[..., 2:]),
    "dropout": lambda x: fn.dropout(x, rng=0),
    "matmul": lambda x: fn.matmul(x, x, transpose_b=True),
    "matmul_backward": lambda x: fn.matmul_backward(x[..., :2], x, x, transpose_b=True),
    "linear": lambda x: fn.linear(x, X),
    "mean": lambda x: fn.mean(x, -1),
    "sum_backward": lambda x: fn.sum_backward(x[..., 0], x.shape, -1),
    "unpack_mask": lambda x: fn.unpack_mask(fn.pack_mask(x > 0), x.shape),
}


@pytest.mark.parametrize(("name", "call"), TAKES_INTEGERS)
def test_more_than_64_items_are_refused(name, call):
    for value in (1,) * 65, [1] * 200_000, range(10**30), np.broadcast_to(1, 10**12):
        with pytest.raises(ValueError, match=f"^{name} has more than 64"):
            call(value)


@pytest.mark.parametrize(("name", "call"), TAKES_INTEGERS)
def test_a_list_that_holds_itself_is_refused(name, call):
    endless = []
    endless.append(endless)
    with pytest.raises(TypeError, match=f"^{name} is nested"):
        call(endless)


@pytest.mark.parametrize(("name", "call"), [row for row in TAKES_INTEGERS if row[0] in ("shape", "axis")])
def test_an_integer_beyond_64_bits_is_refused(name, call):
    for value in 2**63, -(2**63) - 1, (1, 10**400):
        with pytest.raises((ValueError, MemoryError), match=f"{name}|elements"):
            call(value)


@pytest.mark.parametrize("name", ON_ROWS)
def test_64_axes_give_the_values_of_3(rng, name):
    x = integers(rng, (3, 2, 4))
    results = ON_ROWS[name](np.expand_dims(x, tuple(range(1, 62))))
    for got, want in zip(as_tuple(results), as_tuple(ON_ROWS[name](x)), strict=True):
        assert_array_equal(got.ravel(), want.ravel(), strict=True)


def test_many_batch_axes_of_attention_broadcast(rng):
    q, k = integers(rng, (3, 1, 1, 2, 4)), integers(rng, (5, 1, 2, 4))
    added = tuple(range(1, 41))
    y = fn.attention(np.expand_dims(q, added), k, k)
    assert_array_equal(y, np.expand_dims(fn.attention(q, k, k), added), strict=True)
    assert fn.attention(q[:0], k, k).shape == (0, 5, 1, 2, 4)
    with pytest.raises(ValueError, match="batch axes"):
        fn.attention(q[:, 0], k, k)
