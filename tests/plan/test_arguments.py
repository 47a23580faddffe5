"""The rules that all functions share: kinds of input, the form of results, `out=` and `needs=`."""

import itertools

import numpy as np
import pytest
from calls import SMALL_CALLS, same_bits
from support import assert_close, assert_exact, bf16, cast, f16, f32, f64, normal

import fastnorm as fn
from fastnorm._plan import recipes

DROP_INS = {"matmul", "sum", "mean"}  # these hand what they do not cover to NumPy

ONE_EACH = list({call.op: call for call in reversed(SMALL_CALLS)}.values())
each_function_with_out = pytest.mark.parametrize("call", [call for call in ONE_EACH if call.takes_out], ids=repr)


def float_keys(arrays):
    return [key for key, array in arrays.items() if array.dtype == f32]


each_strict_function = pytest.mark.parametrize(
    "call",
    [call for call in ONE_EACH if float_keys(call.arrays()) and call.op not in {*DROP_INS, "broadcast_to"}],
    ids=repr,
)


@pytest.mark.parametrize("call", [call for call in ONE_EACH if call.op != "broadcast_to"], ids=repr)
def test_results_are_new_plain_and_contiguous(call):
    class Subclass(np.ndarray):
        pass

    kind = np.ndarray if call.op in DROP_INS else Subclass  # which NumPy keeps
    arrays = {key: np.asfortranarray(array).view(kind) for key, array in call.arrays().items()}
    results, later = call.run(arrays), call.run(arrays)
    for index, y in enumerate(results):
        if call.op in DROP_INS and y.ndim == 0:
            assert isinstance(y, np.generic)
            continue
        assert type(y) is np.ndarray
        assert y.flags.c_contiguous and y.flags.writeable
        assert not any(np.shares_memory(y, other) for other in [*arrays.values(), *results[:index], *later])


@each_strict_function
@pytest.mark.parametrize("kind", [bool, np.uint8, np.int16, np.int64])
def test_integers_and_bools_become_float64(call, kind):
    arrays = call.arrays()
    data = {key: cast(np.abs(arrays[key]) // 0.5, kind) for key in float_keys(arrays)}
    assert same_bits(call.run(arrays | data), call.run(arrays | {key: cast(a, f64) for key, a in data.items()}))


@each_strict_function
@pytest.mark.parametrize("kind", ["complex", "object", "masked"])
def test_complex_object_and_masked_arrays_are_refused(call, kind):
    arrays = call.arrays()
    call.run(arrays)
    for key in float_keys(arrays):
        spoiled = np.ma.masked_array(arrays[key]) if kind == "masked" else arrays[key].astype(kind)
        with pytest.raises(TypeError):
            call.run(arrays | {key: spoiled})


@each_function_with_out
def test_out_is_filled_and_returned(call):
    expected = call.run(call.arrays())
    out = call.blank_out(expected)
    results = call.run(call.arrays(), out)
    assert all(y is given for y, given in zip(results, out, strict=False))
    assert same_bits(results, expected)


@pytest.mark.parametrize("call", [call for call in ONE_EACH if call.takes_several_outs], ids=repr)
def test_none_in_out_means_allocate(call):
    expected = call.run(call.arrays())
    for choice in itertools.product([False, True], repeat=len(expected)):
        out = [y if given else None for y, given in zip(call.blank_out(expected), choice, strict=True)]
        results = call.run(call.arrays(), out)
        assert [y is given for y, given in zip(results, out, strict=True)] == list(choice)
        assert same_bits(results, expected)


@each_function_with_out
@pytest.mark.parametrize("fault", ["shape", "type", "list"])
def test_wrong_out_is_refused_before_any_is_written(call, fault):
    if call.op in DROP_INS and fault == "type":
        pytest.skip("NumPy casts")
    arrays = call.arrays()
    out = call.blank_out(call.run(arrays))
    call.run(arrays, [y.copy() for y in out])
    last = out.pop()
    out.append({"shape": np.full((*last.shape, 2), np.nan, f32), "type": cast(last, f16), "list": [np.nan]}[fault])
    with pytest.raises(ValueError if fault == "shape" else TypeError, match=None if call.op in DROP_INS else "out"):
        call.run(arrays, out)
    assert all(np.isnan(y).all() for y in out)


@pytest.mark.parametrize("call", [call for call in SMALL_CALLS if "needs" in call.parameters], ids=repr)
def test_needs_selects_gradients(call):
    arrays = call.arrays(call.dtypes[0])
    expected = call.run(arrays)
    for needs in itertools.product([False, True], repeat=len(expected)):
        results = call.run(arrays | {"needs": needs})
        assert tuple(y is not None for y in results) == needs
        for got, want in itertools.compress(zip(results, expected, strict=True), needs):
            assert_close(got, cast(want, f64), want.dtype, note=needs)


@pytest.mark.parametrize("call", [call for call in ONE_EACH if "needs" in call.parameters], ids=repr)
def test_needs_and_out_have_an_entry_for_each_gradient(call):
    arrays = call.arrays()
    count = len(call.run(arrays))
    for wrong in count - 1, count + 1:
        for name, entry in ("needs", True), ("out", None):
            with pytest.raises((ValueError, TypeError), match=name):
                call.run(arrays | {name: (entry,) * wrong})


@pytest.mark.parametrize("dtype", [f32, bf16])
def test_absent_weight_counts_as_ones(rng, dtype):
    dy, x = normal(rng, (2, 5, 37), dtype)
    for got, want in zip(fn.layer_norm_backward(dy, x), fn.layer_norm_backward(dy, x, np.ones(37, dtype)), strict=True):
        assert_exact(got, want, dtype)


def test_the_sign_of_a_zero_option_does_not_depend_on_earlier_calls():
    x = np.float32([[1, 2, 4], [3, 5, 9]])
    results = []
    for alphas in (0.0, -0.0), (-0.0,):
        recipes.forget()
        results.append([fn.deep_norm_backward(x * x, x, x, alpha=alpha)[0] for alpha in alphas][-1].tobytes())
    assert results[0] == results[1]
