"""Types, test data and comparisons shared by the functional tests."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

f16, bf16, f32, f64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
DTYPES = f32, f64, f16, bf16

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_16_bit_dtype = pytest.mark.parametrize("dtype", [f16, bf16])

# Loops take up to 4 vectors of 16 lanes at a time, so this meets every tail after none, one and two full steps.
EVERY_TAIL = range(1, 131)


def compute_type(dtype):
    return f64 if dtype == f64 else f32


def limits(dtype):
    """`eps`, `tiny` and `max` of a type as Python floats, since arithmetic on 16-bit scalars would round."""
    info = ml_dtypes.finfo(dtype)
    return float(info.eps), float(info.tiny), float(info.max)


def cast(values, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)


def normal(rng, shape, dtype=f32):
    return cast(rng.standard_normal(shape), dtype)


def integers(rng, shape, dtype=f32):
    """Values so small that sums of their products are exact in float32, in any order."""
    return cast(rng.integers(-3, 4, shape, np.int8), dtype)


def every_value(dtype):
    """All 65,536 bit patterns of a 16-bit type."""
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_form(got, want, dtype, note=""):
    assert (got.dtype, got.shape) == (dtype, np.shape(want)), note


def assert_exact(got, want, dtype, note=""):
    """`got` is `want` rounded once to `dtype`."""
    assert_form(got, want, dtype, note)
    got, want = cast(got, f64), cast(cast(want, dtype), f64)
    if not np.array_equal(got, want, equal_nan=True):  # many times cheaper than the assertion, which sweeps feel
        assert_array_equal(got, want, err_msg=str(note))


def assert_all_exact(results, expected, dtype, note=""):
    for index, (got, want) in enumerate(zip(results, expected, strict=True)):
        assert_exact(got, want, dtype, f"result {index} of {note}")


def assert_within(results, expected, dtype, rtol, atol):
    """Several results against fixed tolerances."""
    for got, want in zip(results, expected, strict=True):
        assert_form(got, want, dtype)
        assert_allclose(cast(got, f64), want, rtol=rtol, atol=atol)


def assert_close(got, want, dtype, *, size=None, ulps=8, compute=None, note=""):
    """`got` is `want` but for `ulps` rounding errors in the compute type and one rounding to `dtype`.

    The errors are relative to `size`, the magnitude of the terms behind each element, which is by default that of the
    largest element. NaN and inf have to match.
    """
    assert_form(got, want, dtype, note)
    got, want = cast(got, f64), np.asarray(want, f64)
    finite = np.isfinite(want)
    if size is None:
        size = np.abs(want[finite]).max(initial=0)
    eps, tiny, largest = limits(dtype)
    inner_eps, inner_tiny, _ = limits(compute or compute_type(dtype))
    with np.errstate(all="ignore"):
        allowed = ulps * inner_eps * (size + inner_tiny) + eps / 2 * (np.abs(want) + tiny)
        error = np.abs(got.clip(-largest, largest) - want.clip(-largest, largest))
        good = np.where(finite, error <= allowed, (got == want) | (np.isnan(got) & np.isnan(want)))
    if not good.all():
        at = tuple(np.argwhere(~good)[0].tolist())
        pytest.fail(
            f"{note}: {(~good).sum()} of {good.size} wrong; at {at} got {got[at]}, "
            f"expected {want[at]} within {allowed[at]:.3g}"
        )
