"""Any array gives the values of a clean copy, and any ``out=`` receives them."""

import itertools

import numpy as np
import pytest
from calls import (
    BFLOAT16,
    CALLS,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    SMALL_CALLS,
    assert_same_values,
    one_for_each_form,
    record_no_recipes,
    same_bits,
)
from layouts import CONVERTED_LAYOUTS, INPUT_LAYOUTS, OUTPUT_LAYOUTS

COMPUTING = [call for call in CALLS if call.op != "broadcast_to"]  # that one returns a view of whatever it gets
WITH_OUT = [call for call in CALLS if call.takes_out]
FORMS = one_for_each_form(SMALL_CALLS)


def some_types(call):
    """A 16-bit type takes its own road to the kernels, so try one beside float32."""
    return [dtype for dtype in call.dtypes if dtype in (FLOAT32, FLOAT16)][: 1 if call.is_large else 2] or call.dtypes


def layouts_for(call, layouts):
    return [layout for layout in layouts if call in FORMS or layout not in CONVERTED_LAYOUTS]


def each_type(call, patch):
    """Yield `some_types`. Recipes are recorded for the first, and the second has the planner's plain integers."""
    for dtype in some_types(call):
        yield dtype
        record_no_recipes(patch)


def clean(array):
    return np.array(array, array.dtype.type, order="C")


def as_laid_out(call, dtype):
    """The row's arrays in the layouts that it asks for, which a wrapper would hide from it."""
    arrays = call.arrays(dtype)
    return arrays | {key: array for key, array in call.example.converted(arrays).items() if type(array) is np.ndarray}


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyArrayMethod:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return np.array(self.array, dtype, copy=copy)


@pytest.mark.parametrize("call", COMPUTING, ids=str)
def test_layout_of_the_inputs(monkeypatch, call):
    for dtype in each_type(call, monkeypatch):
        check_input_layouts(call, dtype)


def check_input_layouts(call, dtype):
    arrays = call.arrays(dtype)
    for layout in layouts_for(call, INPUT_LAYOUTS):
        # One argument at a time too: a fast path may look at the strides of the first alone.
        alone = [] if call.is_large or len(arrays) == 1 else [[key] for key in arrays]
        for keys in [list(arrays), *alone]:
            awkward = arrays | {key: layout(arrays[key]) for key in keys}
            copies = {key: clean(array) for key, array in awkward.items()}
            note = f"{dtype}, {layout.__name__} for arguments {keys}"
            results = call.run(awkward)
            assert same_bits(map(clean, awkward.values()), copies.values()), f"{note}: an input changed"
            assert_same_values(results, call.run(copies), dtype, note)
            for y in results:
                assert isinstance(y, np.generic) or (type(y) is np.ndarray and y.flags.c_contiguous), note
                assert not any(np.may_share_memory(y, array) for array in awkward.values()), note


@pytest.mark.parametrize("call", [call for call in FORMS if FLOAT64 in call.dtypes], ids=str)
def test_lists(call):
    arrays = call.arrays(FLOAT64)
    # A packed mask stays an array, since a list would lose its type.
    lists = {key: array if array.dtype == np.uint8 else array.tolist() for key, array in arrays.items()}
    assert_same_values(call.run(lists), call.run(arrays), FLOAT64)


@pytest.mark.parametrize("wrap", [OnlyDLPack, OnlyArrayMethod])
@pytest.mark.parametrize("call", [call for call in FORMS if not call.is_mixed], ids=str)
def test_array_protocols(call, wrap):
    arrays = as_laid_out(call, FLOAT32)
    assert same_bits(call.run({key: wrap(array) for key, array in arrays.items()}), call.run(arrays))


@pytest.mark.parametrize("call", FORMS, ids=str)
def test_torch_tensors(call):
    torch = pytest.importorskip("torch")

    def tensor(array):
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    for dtype in call.dtypes:
        arrays = as_laid_out(call, dtype)
        results = call.run({key: tensor(array) for key, array in arrays.items()})
        assert same_bits(results, call.run(arrays)), dtype


@pytest.mark.parametrize("call", WITH_OUT, ids=str)
def test_layout_of_out(monkeypatch, call):
    for dtype in each_type(call, monkeypatch):
        arrays = call.arrays(dtype)
        expected = call.run(arrays)
        for layout in [np.asarray, *layouts_for(call, OUTPUT_LAYOUTS)]:
            out = [layout(y) for y in call.blank_out(expected)]
            results = call.run(arrays, out)
            assert all(result is y for result, y in zip(results, out, strict=False)), "the call must return out"
            assert_same_values(results, expected, dtype, f"{dtype}, {layout.__name__}")


@pytest.mark.parametrize("call", WITH_OUT, ids=str)
def test_out_may_overlap_any_input(call):
    dtype = call.dtypes[0]
    arrays = call.arrays(dtype)
    expected = call.run(arrays)
    shifts = [0, 3] if call.is_large else [0, 1, -1, 40]
    for index, key, shift in itertools.product(range(call.count_out(expected)), arrays, shifts):
        out = call.blank_out(expected)
        x, y = arrays[key], out[index]
        shared = np.zeros(max(x.nbytes, y.nbytes) + 1024, np.uint8)
        overlapped = np.ndarray(x.shape, x.dtype, shared, 512)
        overlapped[...] = x
        out[index] = np.ndarray(y.shape, y.dtype, shared, 512 + shift * y.itemsize)
        note = f"result {index} lies {shift} elements after argument {key}"
        assert_same_values(call.run(arrays | {key: overlapped}, out), expected, dtype, note)


@pytest.mark.parametrize("call", [call for call in FORMS if call.takes_out], ids=str)
def test_read_only_out_is_refused_before_anything_is_written(call):
    arrays = call.arrays(call.dtypes[0])
    out = call.blank_out(call.run(arrays))
    out[-1].flags.writeable = False
    with pytest.raises(ValueError, match="out"):
        call.run(arrays, out)
    assert same_bits(out, call.blank_out(out))
