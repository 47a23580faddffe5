"""Weights and masks that the released version wrote still open, with the same values."""

import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from released_samples import DRAWS, DTYPES, KEEP, RELEASED, draw_mask, values, weight

import fastnorm

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def released_pickle(dtype):
    return (RELEASED / f"weight_{dtype}.pickle").read_bytes()


def released_mask(name):
    with np.load(RELEASED / "masks.npz") as masks:
        return masks[name]


def classes_named_in(pickled):
    names = []

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.append(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickled)).load()
    return names


@each_dtype
def test_a_released_weight_opens(dtype):
    packed, plain = pickle.loads(released_pickle(dtype)), weight(dtype)
    assert type(packed) is fastnorm.PackedWeight
    assert (packed.shape, packed.dtype) == (plain.shape, dtype)
    assert packed.unpack().tobytes() == plain.tobytes()


@each_dtype
def test_a_released_weight_serves_linear(dtype):
    x, plain = values((3, 5), dtype), weight(dtype)
    y = fastnorm.linear(x, pickle.loads(released_pickle(dtype)))
    assert_allclose(y.astype(np.float64), fastnorm.reference.linear(x, plain), rtol=2**-8, atol=1e-5)


@each_dtype
def test_a_new_pickle_names_the_released_class(dtype):
    new = pickle.dumps(fastnorm.pack_weight(weight(dtype)))
    assert classes_named_in(new) == classes_named_in(released_pickle(dtype)) == ["fastnorm.PackedWeight"]


@pytest.mark.parametrize("name", DRAWS)
def test_a_seed_draws_the_released_mask(name):
    assert_array_equal(draw_mask(name), released_mask(name), strict=True)


@pytest.mark.parametrize("name", DRAWS)
def test_a_released_mask_serves_dropout_backward(name):
    mask, count = released_mask(name), DRAWS[name][2]
    keep, dy = np.unpackbits(mask, count=count, bitorder="little").astype(bool), values([count])
    assert_array_equal(fastnorm.unpack_mask(mask, count), keep, strict=True)
    assert_array_equal(fastnorm.dropout_backward(dy, mask, 2.0), 2 * dy * keep, strict=True)


def test_bools_pack_to_the_released_mask_and_back():
    assert_array_equal(fastnorm.pack_mask(KEEP), released_mask("packed"), strict=True)
    assert_array_equal(fastnorm.unpack_mask(released_mask("packed"), KEEP.shape), KEEP, strict=True)
