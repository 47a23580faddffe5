"""An option means the same whatever was called before: neither an equal value nor its own past can stand in for it."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from calls import same_bits
from support import as_tuple

import fastnorm as fn
from fastnorm._plan import recipes

X = np.float32([[1, 2, 4, 8], [3, 5, 9, 6]])
VOLUME, TAP = X.reshape(1, 1, 1, 2, 4), np.ones((1, 1, 1, 1, 1), np.float32)
ARGUMENTS = {
    **{name: {"x": X} for name in ("layer_norm", "rms_norm", "softmax")},
    **{name: {"dy": X * X, "x": X} for name in ("layer_norm_backward", "rms_norm_backward")},
    **{name: {"x": X, "residual": X} for name in ("add_layer_norm", "add_rms_norm")},
    "deep_norm": {"x": X, "gx": X * X, "alpha": 2.0},
    "deep_norm_backward": {"dy": X * X, "x": X, "gx": X[::-1], "alpha": 2.0},
    "group_norm": {"x": X, "groups": 2},
    "group_norm_backward": {"dy": X * X, "x": X, "groups": 2},
    "batch_norm": {"x": X},
    "batch_norm_backward": {"dy": X * X, "x": X, "mean": X[0], "var": X[1]},
    **{f"add_{name}_norm_backward": {"dy": X * X, "dsum": X, "total": X} for name in ("layer", "rms")},
    "attention": {"q": X / 8, "k": X, "v": X},
    "dropout": {"x": X, "rng": 0},
    "dropout_backward": {"dy": X, "mask": X > 2},
    "rope": {"x": X, "cos": X[:, :2], "sin": X[:, 2:]},
    "sum_backward": {"dy": X[:, 0], "shape": (2, 3)},
    "broadcast_to_backward": {"dy": X},
    "matmul_backward": {"dy": X[:, :2], "a": X[:, :2], "b": X[:, 2:]},
    "conv3d": {"x": VOLUME, "weight": TAP},
    "conv_transpose3d": {"x": VOLUME, "weight": TAP, "stride": 2},
}
REALS = [(name, "eps") for name in ARGUMENTS if "norm" in name]
REALS += [("deep_norm", "alpha"), ("deep_norm_backward", "alpha"), ("dropout", "p")]
REALS += [("attention", "scale"), ("dropout_backward", "scale")]
INTEGERS = [(name, "axis") for name in ("layer_norm", "rms_norm_backward", "deep_norm", "softmax", "sum_backward")]
INTEGERS += [("group_norm", "groups"), ("broadcast_to_backward", "shape"), ("conv_transpose3d", "output_padding")]
INTEGERS += [("conv3d", option) for option in ("stride", "padding", "dilation", "groups")]
FLAGS = [(name, "return_stats") for name in ("layer_norm", "rms_norm", "deep_norm", "group_norm", "batch_norm")]
FLAGS += [("batch_norm_backward", "training")]
FLAGS += [("attention", "causal"), ("rope", "interleaved")]
FLAGS += [("matmul_backward", "transpose_a"), ("matmul_backward", "transpose_b")]


def run(name, option, value):
    return as_tuple(getattr(fn, name)(**ARGUMENTS[name] | {option: value}))


class Switch:
    """Hashed by identity, like a tensor, and so the same key before and after it changes."""

    is_on = False

    def __bool__(self):
        return self.is_on


@pytest.mark.parametrize(("name", "option"), REALS)
def test_what_only_equals_a_real_number_is_refused(name, option):
    run(name, option, 1.0)
    for value in Decimal(1), 1 + 0j, np.complex64(1), np.array([1.0]):
        with pytest.raises(TypeError, match=f"^{option} is"):
            run(name, option, value)


@pytest.mark.parametrize(("name", "option"), REALS)
def test_a_number_beyond_floats_is_refused(name, option):
    for value in 10**400, -(10**5000), Fraction(10**400, 3):
        with pytest.raises(ValueError, match=f"^{option} is too large"):
            run(name, option, value)


@pytest.mark.parametrize(("name", "option"), REALS)
def test_any_real_number_counts_as_its_float(name, option):
    expected = run(name, option, 1.0)
    for value in 1, True, np.True_, Fraction(1), np.float16(1), np.uint8(1), np.array(1.0):
        assert same_bits(run(name, option, value), expected)
        recipes.forget()
        assert same_bits(run(name, option, value), expected)


@pytest.mark.parametrize(("name", "option"), INTEGERS)
def test_what_only_equals_an_integer_is_refused(name, option):
    run(name, option, 1)
    for value in True, np.True_, 1.0, Decimal(1), Fraction(1), 1 + 0j, (True,):
        with pytest.raises(TypeError, match=f"^{option} is"):
            run(name, option, value)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(("name", "option"), REALS)
def test_an_array_is_read_at_each_call(name, option, library):
    value = pytest.importorskip(library).zeros(())
    assert same_bits(run(name, option, value), run(name, option, 0.0))
    value += 1
    assert same_bits(run(name, option, value), run(name, option, 1.0))


@pytest.mark.parametrize(("name", "option"), FLAGS)
def test_a_flag_is_read_at_each_call(name, option):
    flag = Switch()
    run(name, option, flag)
    flag.is_on = True
    assert same_bits(run(name, option, flag), run(name, option, True))


@pytest.mark.parametrize("option", ["transpose_a", "transpose_b"])
def test_a_transpose_is_read_at_each_call(option):
    flag, square = Switch(), X[:, :2]
    fn.matmul(square, square, **{option: flag})
    flag.is_on = True
    assert same_bits([fn.matmul(square, square, **{option: flag})], [fn.matmul(square, square, **{option: True})])
