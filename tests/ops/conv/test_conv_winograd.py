"""Winograd's method along positions keeps the promises of the direct one."""

import numpy as np
import pytest
from conv_cases import CONVOLUTIONS, operands
from support import assert_close, assert_exact, each_dtype, f32, normal

import fastnorm as fn
from fastnorm import reference as ref
from fastnorm._ops.conv import method_plan
from fastnorm._ops.conv.positions import gather_plan
from fastnorm._plan import recipes

each_convolution = pytest.mark.parametrize("name", CONVOLUTIONS)


@pytest.fixture(autouse=True)
def is_used(monkeypatch):
    planner, calls = gather_plan._by_winograd, []
    monkeypatch.setattr(gather_plan, "_by_winograd", lambda *arguments: calls.append(planner(*arguments)))
    monkeypatch.setattr(method_plan, "position_cycles", lambda *_: 0)
    recipes.forget()
    yield
    recipes.forget()
    assert calls, "no case was large enough for the method"


@pytest.mark.every_kernel
@each_convolution
@each_dtype
def test_small_integers_are_exact(rng, name, dtype):
    cases = [  # batch, channels, volume, kernel, options
        ((3,), (24, 25), (7, 9, 5), (3, 3, 3), {"padding": 1}),
        ((1,), (33, 80), (8, 10, 23), (3, 3, 3), {"padding": (0, 2, 1)}),
        ((), (70, 31), (6, 6, 401), (3, 3, 2), {"padding": ((1, 0), (0, 1), (2, 0))}),
        ((2,), (48, 64), (6, 40, 13), (3, 3, 1), {"padding": (1, 1, 0), "groups": 2}),
        ((1,), (24, 24), (6, 8, 30), (3, 3, 4), {"padding": 1, "dilation": (1, 1, 3)}),
    ]
    for batch, channels, volume, kernel, options in cases:
        arrays = operands(rng, name, batch, channels, volume, kernel, dtype, options.get("groups", 1))
        arrays[1][arrays[1] == 0] = 1  # or the filter would be summed directly
        assert_exact(getattr(fn, name)(*arrays, **options), getattr(ref, name)(*arrays, **options), dtype)


@each_convolution
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_value_reaches_only_its_own_outputs(rng, name, bad):
    x, weight, bias = operands(rng, name, (2,), (32, 32), (6, 7, 19), (3, 3, 3), f32)
    weight[weight == 0] = 1
    for index in (0, 3, 0, 0, 0), (1, 31, 5, 6, 18), (1, 7, 2, 3, 9):
        x[index] = bad
    with np.errstate(invalid="ignore"):
        want = getattr(ref, name)(x, weight, bias, padding=1)
    assert_exact(getattr(fn, name)(x, weight, bias, padding=1), want, f32)


def test_differences_that_overflow_do_not_show():
    x, weight = np.zeros((32, 8, 8, 8), f32), np.full((32, 32, 3, 3, 3), 2.0**-40, f32)
    x[0, ::2], x[0, 1::2], weight[:, 0, 1, 1, 1] = 2.0**127, -(2.0**127), 1
    assert_exact(fn.conv3d(x, weight, padding=1), np.broadcast_to(x[0], x.shape), f32)


def test_the_error_is_a_few_ulp_of_a_typical_output(rng):
    x, weight = normal(rng, (64, 8, 8, 16), f32), normal(rng, (32, 64, 3, 3, 3), f32)
    want = ref.conv3d(x, weight, padding=1)
    assert_close(fn.conv3d(x, weight, padding=1), want, f32, size=want.std(), ulps=24)
