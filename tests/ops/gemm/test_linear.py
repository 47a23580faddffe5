"""`linear`, and the packed weights that it takes."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from numpy import inf, nan
from support import EVERY_TAIL, assert_close, assert_exact, bf16, cast, each_dtype, f16, f32, f64, integers, normal

import fastnorm as fn
from fastnorm import reference as ref

ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh", "silu"]
each_weight_form = pytest.mark.parametrize("form", ["packed", "plain"])
each_type_pair = pytest.mark.parametrize(
    ("dtype", "weight_type"), [(f32, f32), (f64, f64), (f16, f16), (bf16, bf16), (f32, bf16), (f32, f16)]
)


def in_form(weight, form):
    return fn.pack_weight(weight) if form == "packed" else weight


def check(rng, form, m, k, n, dtype, weight_type):
    x, w, b = integers(rng, (m, k), dtype), integers(rng, (n, k), weight_type), integers(rng, n, weight_type)
    options = {"activation": "relu", "residual": integers(rng, (m, n), dtype)}
    assert_exact(fn.linear(x, in_form(w, form), b, **options), ref.linear(x, w, b, **options), dtype, (m, k, n))


@pytest.mark.every_kernel
@each_weight_form
@each_type_pair
def test_activations_follow_the_whole_sum(rng, form, dtype, weight_type):
    for m, k, n in (1, 300, 131), (3, 67, 150), (13, 17, 23), (70, 530, 70):
        x, w = cast(integers(rng, (m, k)) / 64, dtype), integers(rng, (n, k), weight_type)
        b, residual = normal(rng, n, weight_type), normal(rng, (m, n), dtype)
        for activation in ACTIVATIONS:
            got, want = (
                lib.linear(x, in_form(w, form), b, activation=activation, residual=residual) for lib in (fn, ref)
            )
            assert_close(got, want, dtype, note=(m, k, n, activation))


@each_weight_form
@each_dtype
def test_every_tile_height_and_width(rng, form, dtype):
    for m, n in itertools.product(range(1, 8), EVERY_TAIL):
        check(rng, form, m, 9, n, dtype, dtype)


@each_weight_form
@each_type_pair
def test_every_depth_and_several_blocks(rng, form, dtype, weight_type):
    for k in [*range(67), 255, 256, 257, 513, 1025]:
        check(rng, form, 1 + k % 14, k, 37, dtype, weight_type)
    for m, k, n in (1, 600, 1100), (5, 600, 1100), (401, 270, 530):
        check(rng, form, m, k, n, dtype, weight_type)


@each_weight_form
@pytest.mark.parametrize("batch", [(), (5,), (2, 3, 4), (0,), (2, 0)])
def test_any_batch_with_any_of_the_extras(rng, form, batch):
    x, w = integers(rng, (*batch, 11)), integers(rng, (19, 11))
    for b, residual in itertools.product([None, integers(rng, 19)], [None, integers(rng, (*batch, 19))]):
        assert_exact(fn.linear(x, in_form(w, form), b, residual=residual), ref.linear(x, w, b, residual=residual), f32)


@each_weight_form
@pytest.mark.parametrize(("dtype", "weight_type"), [(f16, f32), (f32, f64)])
def test_result_has_the_type_of_x_under_a_wider_weight(rng, form, dtype, weight_type):
    check(rng, form, 7, 19, 21, dtype, weight_type)


@each_weight_form
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_at_nan_and_inf(form, activation):
    x, w = f32([[nan], [inf], [-inf], [0], [-1e30], [1e30]]), np.ones((19, 1), f32)
    assert_exact(fn.linear(x, in_form(w, form), activation=activation), ref.linear(x, w, activation=activation), f32)


@each_weight_form
@pytest.mark.parametrize("m", [1, 50])
def test_residual_stream_updated_in_place(rng, form, m):
    x, w, residual = integers(rng, (m, 600)), integers(rng, (70, 600)), integers(rng, (m, 70))
    expected = ref.linear(x, w, residual=residual)
    assert fn.linear(x, in_form(w, form), residual=residual, out=residual) is residual
    assert_exact(residual, expected, f32)


@each_dtype
@pytest.mark.parametrize("shape", [(1, 1), (67, 33), (130, 257), (0, 3), (3, 0)])
def test_packed_weight_unpacks_copies_and_pickles(rng, dtype, shape):
    w, x = integers(rng, shape, dtype), integers(rng, (2, shape[1]), dtype)
    packed = fn.pack_weight(w)
    for other in (
        packed,
        fn.pack_weight(np.asfortranarray(w)),
        copy.deepcopy(packed),
        pickle.loads(pickle.dumps(packed)),
    ):
        assert isinstance(other, fn.PackedWeight)
        assert (other.shape, other.dtype) == (shape, dtype)
        assert_exact(other.unpack(), w, dtype)
        assert_exact(fn.linear(x, other), ref.linear(x, w), dtype)


def test_pickle_holds_the_plain_layout(rng):
    w = normal(rng, (67, 33))
    stored = pickle.dumps(fn.pack_weight(w))
    assert w.tobytes() in stored
    assert len(stored) < w.nbytes + 1000


@pytest.mark.parametrize("shape", [(1, 1), (64, 1), (67, 33)])
def test_packed_weight_shares_no_memory(rng, shape):
    w = normal(rng, shape)
    original, packed = w.copy(), fn.pack_weight(w)
    w[:] = 0
    packed.unpack()[:] = 0
    assert_exact(packed.unpack(), original, f32)


@pytest.mark.parametrize("attribute", ["shape", "dtype"])
def test_packed_weight_refuses_changes(attribute):
    packed = fn.pack_weight(np.ones((2, 3), f32))
    with pytest.raises(AttributeError):
        setattr(packed, attribute, getattr(packed, attribute))
