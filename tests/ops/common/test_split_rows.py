"""A row that a team shares has the bits of one that a single thread works on, on hard values too."""

import numpy as np
import pytest
from calls import same_bits
from support import as_tuple, bf16, cast, f32, f64, normal

import fastnorm as fn
from fastnorm._ops.common.line_plan import Layout
from fastnorm._plan import recipes

LENGTH = 310_003
TARGETS = [0, LENGTH - 1, 8192, -100, 5, 99_999]
CALLS = {
    "layer_norm": lambda x, other: fn.layer_norm(x, other[0], return_stats=True, eps=0),
    "rms_norm": lambda x, other: fn.rms_norm(x, eps=0),
    "deep_norm": lambda x, other: fn.deep_norm(x, other, alpha=1.5),
    "group_norm": lambda x, other: fn.group_norm(x.reshape(-1, 1, LENGTH), 1),
    "add_layer_norm": lambda x, other: fn.add_layer_norm(x, other, out=(None, x)),
    "layer_norm_backward": lambda x, other: fn.layer_norm_backward(other, x, out=(x, None, None)),
    "deep_norm_backward": lambda x, other: fn.deep_norm_backward(other, x, other, alpha=1.5),
    "add_layer_norm_backward": lambda x, other: fn.add_layer_norm_backward(other, x, x, out=(x, None, None)),
    "softmax": lambda x, other: fn.softmax(x),
    "softmax_backward": lambda x, other: fn.softmax_backward(x, other, out=x),
    "cross_entropy": lambda x, other: fn.cross_entropy(x, TARGETS),
    "cross_entropy_backward": lambda x, other: fn.cross_entropy_backward(other[:, 0], x, TARGETS, out=x),
    "deep_norm in place": lambda x, other: fn.deep_norm(x, other, alpha=1.5, out=x),
    "softmax in place": lambda x, other: fn.softmax(x, out=x),
}


@pytest.fixture
def splits(monkeypatch):
    """Whether each launch was planned in rounds."""
    seen, decide = [], Layout._rounds
    monkeypatch.setattr(Layout, "_rounds", lambda *arguments: seen.append(decide(*arguments)) or seen[-1])
    recipes.forget()
    return seen


@pytest.mark.parametrize("dtype", [f32, f64, bf16])
@pytest.mark.parametrize("name", CALLS)
def test_rows_that_need_different_rounds(rng, splits, name, dtype):
    noise = rng.standard_normal((6, LENGTH))
    noise[4, -1] = np.inf
    x = cast(noise * [[1], [1], [1e30], [1e-30], [1], [0]] + [[0], [300], [1e33], [0], [0], [7]], dtype)
    other = normal(rng, x.shape, dtype)
    with fn.num_threads(1):
        expected = as_tuple(CALLS[name](x.copy(), other))
    assert not any(splits)
    with fn.num_threads(16):
        results = as_tuple(CALLS[name](x.copy(), other))
    assert any(splits)
    assert same_bits(*([np.nan_to_num(cast(y, f64)) for y in ys] for ys in (results, expected)))
