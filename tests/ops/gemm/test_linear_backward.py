"""The gradients of a linear layer, on integers whose sums are exact in any order."""

import itertools

import numpy as np
import pytest
from calls import same_bits
from support import assert_all_exact, assert_exact, bf16, each_dtype, f32, f64, integers, normal

import fastnorm as fn
from fastnorm import reference as ref
from fastnorm._ops.gemm import plan as gemm_plan
from fastnorm._plan import recipes


def layer(rng, rows, inputs, outputs, dtype=f32, draw=integers):
    return [draw(rng, shape, dtype) for shape in ((*rows, outputs), (*rows, inputs), (outputs, inputs))]


@pytest.mark.every_kernel
@each_dtype
def test_shapes(rng, dtype):
    for shape in itertools.product([(), (0,), (2,), (3, 1), (2, 150), (4200,)], [0, 1, 5, 33], [0, 1, 7, 115]):
        arrays = layer(rng, *shape, dtype)
        assert_all_exact(fn.linear_backward(*arrays), ref.linear_backward(*arrays), dtype, shape)


def test_every_tail_of_the_bias(rng):
    for outputs in range(1, 100):
        arrays = layer(rng, (260,), 17, outputs)
        assert_all_exact(fn.linear_backward(*arrays), ref.linear_backward(*arrays), f32, outputs)


def test_rows_that_do_not_merge(rng):
    dy, x, weight = layer(rng, (5, 300), 40, 50)
    arrays = dy[:, :270], x[:, 30:], weight
    assert_all_exact(fn.linear_backward(*arrays), ref.linear_backward(*arrays), f32)


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3)))
def test_needs(rng, needs):
    arrays = layer(rng, (300,), 40, 50)
    results = fn.linear_backward(*arrays, needs=needs)
    assert tuple(result is not None for result in results) == needs
    assert_all_exact(itertools.compress(results, needs), itertools.compress(ref.linear_backward(*arrays), needs), f32)


@pytest.mark.parametrize(("data", "weights"), [(bf16, f32), (f32, f64)])
def test_each_gradient_has_its_inputs_type(rng, data, weights):
    dy, x, weight = layer(rng, (300,), 40, 50, data)
    results = fn.linear_backward(dy, x, weight.astype(weights))
    for got, want, dtype in zip(results, ref.linear_backward(dy, x, weight), (data, weights, weights), strict=True):
        assert_exact(got, want, dtype)


@pytest.mark.parametrize("shape", [((32,), 256, 256), ((600,), 1500, 100), ((9000,), 64, 64)])
def test_the_bias_takes_no_pass_of_its_own_and_ignores_the_threads(rng, monkeypatch, shape):
    arrays = layer(rng, *shape, draw=normal)
    recipes.forget()
    monkeypatch.delattr(gemm_plan, "sum_into")
    with fn.num_threads(1):
        expected = fn.linear_backward(*arrays)
    np.testing.assert_allclose(expected[2], arrays[0].sum(0, f64), atol=1e-3)
    for threads in 2, 7, 16:
        with fn.num_threads(threads):
            assert same_bits(fn.linear_backward(*arrays), expected)


def test_nan_in_x_does_not_reach_the_bias(rng):
    dy, x, weight = layer(rng, (300,), 40, 50)
    x[7, 0], dy[9, 3] = np.nan, np.inf
    assert_all_exact(fn.linear_backward(dy, x, weight), ref.linear_backward(dy, x, weight), f32)


def test_a_packed_weight_is_refused(rng):
    dy, x, weight = layer(rng, (3,), 4, 5)
    with pytest.raises(TypeError, match="weight is a PackedWeight"):
        fn.linear_backward(dy, x, fn.pack_weight(weight))
