"""Each backward function against finite differences of its own forward function, with no twin involved."""

from functools import partial

import numpy as np
import pytest
from conv_cases import CONVOLUTIONS, random_case
from numpy.testing import assert_allclose
from support import f64, normal

import fastnorm as fn

STEP = 1e-6


def check(rng, forward, backward, shapes):
    """Compare slopes along random directions. `backward` takes `dy` and all the arrays."""
    arrays = [normal(rng, shape, f64) for shape in shapes]
    dy = normal(rng, np.shape(forward(*arrays)), f64)
    for index, (array, gradient) in enumerate(zip(arrays, backward(dy, *arrays), strict=True)):
        assert gradient.shape == array.shape
        for direction in normal(rng, (3, *array.shape), f64):
            ahead, behind = (
                forward(*arrays[:index], array + h * direction, *arrays[index + 1 :]) for h in (STEP, -STEP)
            )
            slope = np.vdot(dy, ahead - behind) / (2 * STEP)
            assert_allclose(np.vdot(gradient, direction), slope, rtol=1e-6, atol=1e-6, err_msg=f"input {index}")


def check_with_bias(rng, name, shapes, **options):
    """For the functions whose last input is a bias, which the backward function does not take."""
    backward = partial(getattr(fn, f"{name}_backward"), **options)
    check(rng, partial(getattr(fn, name), **options), lambda *arrays: backward(*arrays[:-1]), shapes)


@pytest.mark.parametrize(("axis", "sizes"), [(-1, (19,)), (1, (4,)), ((0, 2), (3, 19))])
def test_norms(rng, axis, sizes):
    x = (3, 4, 19)
    check_with_bias(rng, "layer_norm", [x, sizes, sizes], axis=axis, eps=0.1)
    check_with_bias(rng, "rms_norm", [x, sizes, sizes], axis=axis, eps=0.1)
    check_with_bias(rng, "deep_norm", [x, x, sizes, sizes], axis=axis, eps=0.1, alpha=-1.7)


@pytest.mark.parametrize("x", [(5, 6), (3, 6, 7)])
def test_channel_norms(rng, x):
    check_with_bias(rng, "batch_norm", [x, 6, 6], eps=0.1)
    known = {"mean": np.arange(6.0), "var": np.arange(1.0, 7)}
    backward = partial(fn.batch_norm_backward, training=False, **known)
    check(rng, partial(fn.batch_norm, **known), lambda dy, x, w, b: backward(dy, x, w), [x, 6, 6])
    check(
        rng,
        lambda x, w, b: fn.group_norm(x, 2, w, b),
        lambda dy, x, w, b: fn.group_norm_backward(dy, x, 2, w),
        [x, 6, 6],
    )


@pytest.mark.parametrize("name", ["add_layer_norm", "add_rms_norm"])
def test_norms_that_add_a_residual(rng, name):
    def backward(both, x, residual, weight, bias):
        dx, *others = getattr(fn, f"{name}_backward")(*both, x + residual, weight)
        return dx, dx, *others

    check(rng, lambda *arrays: np.stack(getattr(fn, name)(*arrays)), backward, [(3, 19), (3, 19), 19, 19])


@pytest.mark.parametrize("ta", [False, True])
@pytest.mark.parametrize("tb", [False, True])
def test_matmul(rng, ta, tb):
    flags = {"transpose_a": ta, "transpose_b": tb}
    shapes = (2, 1, 5, 4) if ta else (2, 1, 4, 5), (3, 6, 5) if tb else (3, 5, 6)
    check(rng, partial(fn.matmul, **flags), partial(fn.matmul_backward, **flags), shapes)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(rng, name):
    for _ in range(8):
        arrays, options = random_case(rng, name, f64)
        check_with_bias(rng, name, [a.shape for a in arrays], **options)


def test_linear(rng):
    check_with_bias(rng, "linear", [(3, 100, 19), (23, 19), (23,)])


@pytest.mark.parametrize(("name", "options"), [("gelu", {}), ("gelu", {"approximate": "tanh"}), ("silu", {})])
def test_activations(rng, name, options):
    forward, backward = (partial(getattr(fn, op), **options) for op in (name, f"{name}_backward"))
    check(rng, forward, lambda dy, x: [backward(dy, x)], [(5, 19)])


def test_swiglu(rng):
    check(rng, fn.swiglu, fn.swiglu_backward, [(5, 19), (5, 19)])


@pytest.mark.parametrize("axis", [-1, 1, (0, 2)])
def test_softmax(rng, axis):
    forward = partial(fn.softmax, axis=axis)
    check(rng, forward, lambda dy, x: [fn.softmax_backward(dy, forward(x), axis)], [(3, 4, 19)])


def test_cross_entropy(rng):
    forward = partial(fn.cross_entropy, targets=[[0, 18, -100], [7, 7, 3]])
    check(rng, forward, lambda dy, x: [fn.cross_entropy_backward(dy, x, **forward.keywords)], [(2, 3, 19)])


@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "dropout": 0.3, "rng": 2}, {"mask": np.arange(9.0), "scale": 2}]
)
def test_attention(rng, options):
    shapes = (2, 4, 7, 5), (2, 9, 5), (1, 2, 9, 3)
    check(rng, partial(fn.attention, **options), partial(fn.attention_backward, **options), shapes)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(rng, interleaved):
    options = {"cos": normal(rng, (5, 3), f64), "sin": normal(rng, (5, 3), f64), "interleaved": interleaved}
    check(rng, partial(fn.rope, **options), lambda dy, x: [fn.rope_backward(dy, **options)], [(2, 5, 6)])


@pytest.mark.parametrize("window", [(2,), (3, 1, 1), (3, 2, 1), ((2, 7), 3), ((5, 19),)])
def test_pooling(rng, window):
    shape, options = (2, 3, 5, 19), dict(zip(("size", "stride", "padding"), window, strict=False), ceil_mode=True)
    check(rng, partial(fn.max_pool, **options), lambda dy, x: [fn.max_pool_backward(dy, x, **options)], [shape])
    check(rng, partial(fn.avg_pool, **options), lambda dy, x: [fn.avg_pool_backward(dy, shape, **options)], [shape])


def test_dropout(rng):
    mask = fn.dropout(np.ones((5, 19)), 0.2, rng=3)[1]
    check(rng, lambda x: fn.dropout(x, 0.2, rng=3)[0], lambda dy, x: [fn.dropout_backward(dy, mask, 1.25)], [(5, 19)])


@pytest.mark.parametrize("name", ["sum", "mean"])
@pytest.mark.parametrize("axis", [None, 1, (0, -1)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions(rng, name, axis, keepdims):
    forward, backward = partial(getattr(fn, name), axis=axis, keepdims=keepdims), getattr(fn, f"{name}_backward")
    check(rng, forward, lambda dy, x: [backward(dy, x.shape, axis)], [(3, 4, 5)])


def test_broadcast(rng):
    check(rng, lambda x: fn.broadcast_to(x, (2, 3, 4)), lambda dy, x: [fn.broadcast_to_backward(dy, x.shape)], [(3, 1)])
