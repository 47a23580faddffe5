"""The 3-D convolutions and their gradients. Small integers as data make most comparisons exact."""

import itertools

import numpy as np
import pytest
from conv_cases import CONVOLUTIONS, by_pytorch, operands, random_case
from numpy import inf, nan
from support import (
    assert_all_exact,
    assert_close,
    assert_exact,
    assert_within,
    bf16,
    cast,
    each_16_bit_dtype,
    each_dtype,
    f16,
    f32,
    f64,
    integers,
    normal,
)

import fastnorm as fn
from fastnorm import reference as ref

each_convolution = pytest.mark.parametrize("name", CONVOLUTIONS)

# Channels in, channels out and groups, for kernels that vectorise over the channels and over the width.
CHANNEL_KINDS = [(19, 21, 1), (1, 3, 1), (18, 1, 1), (2, 18, 1), (6, 6, 6), (20, 20, 20), (3, 6, 3), (34, 38, 2)]


def passes(module, name, dy, x, w, b, **options):
    return [getattr(module, name)(x, w, b, **options), *getattr(module, f"{name}_backward")(dy, x, w, **options)]


def check_arrays(rng, name, x, w, b, **options):
    y, note = getattr(fn, name)(x, w, b, **options), (x.shape, w.shape, options)
    assert_exact(y, getattr(ref, name)(x, w, b, **options), x.dtype, note)
    dy = integers(rng, y.shape, x.dtype)
    results, expected = (getattr(m, f"{name}_backward")(dy, x, w, **options) for m in (fn, ref))
    assert_exact(results[0], expected[0], x.dtype, f"dx of {note}")
    assert_all_exact(results[1:], expected[1:], w.dtype, f"(dweight, dbias) of {note}")


def check(rng, name, batch, channels, volume, kernel, dtype=f32, groups=1, **options):
    check_arrays(
        rng, name, *operands(rng, name, (batch,), channels, volume, kernel, dtype, groups), groups=groups, **options
    )


def line(*values):
    """A one-channel volume or kernel that extends only along the width."""
    return f32(values)[None, None, None, None]


@pytest.mark.every_kernel
@each_convolution
@each_dtype
def test_each_path(rng, name, dtype):
    for *channels, groups in CHANNEL_KINDS:
        check(rng, name, 2, channels, (3, 4, 19), (3, 3, 3), dtype, groups, padding=1)
        check(rng, name, 1, channels, (2, 4, 37), (2, 2, 2), dtype, groups, stride=2)
    check(rng, name, 7, (70, 67), (1, 2, 3), (1, 2, 3), dtype, stride=(1, 2, 3), dilation=2, padding=(0, 1, 1))


@each_convolution
@each_dtype
def test_all_options_together(rng, name, dtype):
    for _ in range(200 if dtype == f32 else 40):
        arrays, options = random_case(rng, name, dtype)
        check_arrays(rng, name, *arrays, **options)


@each_convolution
def test_all_options_together_against_pytorch(name):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(5)
    for _ in range(100):
        arrays, options = random_case(rng, name, f32)
        dy = integers(rng, getattr(fn, name)(*arrays, **options).shape)
        expected = by_pytorch(torch, name, dy, arrays, options)
        assert_all_exact(passes(fn, name, dy, *arrays, **options), expected, f32, ([a.shape for a in arrays], options))


def test_transposed_convolution_is_the_adjoint(rng):
    for _ in range(100):
        (coarse, w, _), options = random_case(rng, "conv_transpose3d", f32)
        up = fn.conv_transpose3d(coarse, w, **options)
        fine = integers(rng, up.shape)
        del options["output_padding"]
        # An output padding of a stride or more gives conv3d room for positions that `coarse` does not have.
        down = fn.conv3d(fine, w, **options)[(..., *map(slice, coarse.shape[-3:]))]
        assert np.vdot(cast(up, f64), fine) == np.vdot(cast(down, f64), coarse), options


@each_convolution
@each_dtype
def test_every_channel_count(rng, name, dtype):
    for c in [*range(1, 67), 127, 128, 129]:
        check(rng, name, 1, (5, c), (1, 2, 7), (1, 2, 2), dtype, padding=(0, 0, 1))
        check(rng, name, 1, (c, 17), (1, 2, 7), (1, 1, 2), dtype, stride=(1, 1, 2))
        check(rng, name, 1, (c, c), (1, 2, 7), (1, 1, 3), dtype, groups=c, padding=(0, 0, 1))


@each_convolution
@pytest.mark.parametrize("dtype", [f32, f64, bf16])
@pytest.mark.parametrize(("c_in", "c_out", "groups"), [(17, 18, 1), (2, 1, 1), (3, 3, 3)])
def test_every_width(rng, name, dtype, c_in, c_out, groups):
    for width, stride in itertools.product([*range(1, 67), 127, 129], [1, 2]):
        check(rng, name, 1, (c_in, c_out), (1, 2, width), (1, 1, 3), dtype, groups, stride=stride, padding=(0, 0, 1))


@each_convolution
def test_every_count_of_small_samples(rng, name):
    for batch, volume in itertools.product([*range(1, 15), 33], [(1, 1, 1), (1, 4, 4), (2, 3, 5)]):
        check(rng, name, batch, (9, 20), volume, (3, 3, 3), padding=1)


@each_convolution
@pytest.mark.parametrize(
    ("channels", "groups", "volume"),
    [
        ((24, 20), 1, (301, 5, 7)),
        ((24, 20), 1, (3, 701, 5)),
        ((24, 20), 1, (2, 3, 2503)),
        ((17, 33), 1, (19, 23, 29)),
        ((2, 1), 1, (37, 53, 71)),
        ((3, 3), 3, (2, 3, 20_011)),
        ((530, 70), 1, (3, 4, 5)),
        ((70, 530), 1, (3, 4, 5)),
    ],
    ids=str,
)
def test_volumes_and_channels_that_take_several_blocks(rng, name, channels, groups, volume):
    check(rng, name, 1, channels, volume, (3, 3, 3), groups=groups, padding=1)
    check(rng, name, 1, channels, volume, (2, 3, 3), groups=groups, stride=(1, 2, 2), padding=1, dilation=(2, 1, 1))


@each_convolution
def test_large_kernel_stride_and_dilation(rng, name):
    for *channels, groups in (17, 18, 1), (2, 2, 2):
        check(rng, name, 1, channels, (7, 8, 9), (7, 7, 7), groups=groups, padding=3)
        check(rng, name, 1, channels, (1, 2, 150), (1, 1, 70), groups=groups)
        check(rng, name, 1, channels, (1, 2, 150), (1, 1, 2), groups=groups, stride=(1, 1, 70))
        check(rng, name, 1, channels, (2, 2, 5), (3, 3, 3), groups=groups, dilation=40, padding=40)


@pytest.mark.parametrize("padding", ["same", "valid", ((0, 2), (1, 0), (3, 1))], ids=str)
@pytest.mark.parametrize("dilation", [1, (3, 2, 1)], ids=str)
def test_forms_of_padding(rng, padding, dilation):
    check(rng, "conv3d", 2, (3, 5), (5, 6, 7), (2, 3, 4), padding=padding, dilation=dilation)


def test_positional_options_are_in_pytorch_order(rng):
    x, w = integers(rng, (1, 4, 7, 7, 7)), integers(rng, (4, 2, 2, 2, 2))
    options = {"stride": 2, "padding": 1, "groups": 2, "dilation": 3}
    for name, extra, arguments in (
        ("conv3d", {}, (2, 1, 3, 2)),
        ("conv_transpose3d", {"output_padding": 0}, (2, 1, 0, 2, 3)),
    ):
        y = getattr(fn, name)(x, w, None, *arguments)
        results = y, *getattr(fn, f"{name}_backward")(y, x, w, *arguments)
        assert_all_exact(results, passes(ref, name, y, x, w, None, **options, **extra), f32)


@each_convolution
@pytest.mark.parametrize(("dtype", "weight_type"), [(f32, bf16), (f16, f32)])
def test_weight_of_another_type(rng, name, dtype, weight_type):
    x, w, b = operands(rng, name, (2,), (5, 19), (3, 4, 5), (2, 2, 2), weight_type)
    check_arrays(rng, name, cast(x, dtype), w, b)


@each_convolution
@each_dtype
def test_operands_keep_all_their_bits(rng, name, dtype):
    for *channels, groups in CHANNEL_KINDS:
        shapes = [a.shape for a in operands(rng, name, (2,), channels, (3, 4, 9), (3, 3, 3), dtype, groups)]
        arrays = [normal(rng, shape, dtype) for shape in [(2, channels[1], 3, 4, 9), *shapes]]
        results, expected = (passes(m, name, *arrays, padding=1, groups=groups) for m in (fn, ref))
        for got, want in zip(results, expected, strict=True):
            assert_close(got, want, dtype, size=max(np.abs(want).max(), 16), ulps=16, note=(channels, groups))


@pytest.mark.parametrize(
    "shape", [(12, 12, 4, 14, 14), (12, 64, 4, 14, 14), (12, 25, 2, 7, 7), (12, 51, 1, 4, 4), (12, 50, 2, 7, 7)]
)
@pytest.mark.parametrize(("dtype", "rtol"), [(f16, 1e-3), (f32, 1e-5)])
def test_real_valued_decoder_layers(rng, shape, dtype, rtol):
    c = shape[1]
    arrays = [np.ones(shape, dtype), *(cast(rng.uniform(-2, 2, s), dtype) for s in (shape, (c, c, 3, 3, 3), c))]
    results, expected = (passes(m, "conv_transpose3d", *arrays, padding=1) for m in (fn, ref))
    assert_within(results, expected, dtype, rtol, 1e-3)


@each_convolution
def test_empty_batch(name):
    x, w, b = np.ones((0, 1, 1, 1, 1), f16), np.ones((1, 1, 1, 1, 1), f16), np.ones(1, f16)
    assert_all_exact(passes(fn, name, x, x, w, b), [x, x, np.zeros(w.shape), [0]], f16)


def test_stride_with_dilation_by_hand():
    y = fn.conv_transpose3d(line(1, 2, 3), line(10, 1), stride=(1, 1, 2), padding=(0, 0, 1), dilation=(1, 1, 3))
    assert_exact(y, line(0, 20, 1, 30, 2, 0), f32)


@pytest.mark.parametrize("padding", [0, 1])
def test_output_padding_holds_real_values(padding):
    y = fn.conv_transpose3d(line(1, 2), line(1, 10, 100), f32([0.5]), (1, 1, 2), (0, 0, padding), (0, 0, 1))
    assert_exact(y, line(1, 10, 102, 20, 200, 0)[..., padding : 6 - padding] + 0.5, f32)


def test_gaps_of_a_stride_are_never_multiplied(rng):
    assert_exact(fn.conv_transpose3d(line(1, 2), line(inf, 1), stride=(1, 1, 3)), line(inf, 1, 0, inf, 2), f32)
    for *channels, groups in CHANNEL_KINDS:
        x, w, b = operands(rng, "conv_transpose3d", (2,), channels, (2, 3, 9), (2, 2, 2), f32, groups)
        w[0, 0, 0, 1, 0] = inf
        got, want = (m.conv_transpose3d(x, w, b, stride=3, groups=groups) for m in (fn, ref))
        assert_exact(got, want, f32, (channels, groups))


@each_16_bit_dtype
def test_partial_sums_are_never_rounded(dtype):
    x, w = cast([200, 200, -200], dtype).reshape(1, 3, 1, 1, 1), np.full((3, 1, 1, 1, 1), 200, dtype)
    assert_exact(fn.conv_transpose3d(x, w), line(40000), dtype)
    # Each half is far too large for 16 bits to hold the 1 that is left in the end.
    terms = np.repeat([1, 255, -255], [1, 700, 700]).astype(dtype).reshape(-1, 1, 1, 1, 1)
    ones = np.ones_like(terms)
    assert_exact(fn.conv3d(terms.swapaxes(0, 1), ones.swapaxes(0, 1)), line(1), dtype)
    assert_all_exact(fn.conv3d_backward(terms, ones, ones[:1])[1:], [line(1), [1]], dtype)


@each_convolution
@pytest.mark.parametrize("bad", [nan, inf])
@pytest.mark.parametrize("stride", [1, 2, 4])
def test_bad_data_reaches_only_what_depends_on_it(rng, name, bad, stride):
    for *channels, groups in CHANNEL_KINDS:
        x, w, b = operands(rng, name, (3,), channels, (4, 5, 10), (2, 3, 3), f32, groups)
        options = {"stride": stride, "groups": groups}  # no padding, so that no border can count as zeros
        dy = integers(rng, getattr(fn, name)(x, w, b, **options).shape)
        x[0, -1, -1, -1, -1] = x[1, 0, 1, 2, 3] = dy[1, -1, 0, 0, 0] = dy[2, 0, -1, -1, -1] = bad
        results, expected = (passes(m, name, dy, x, w, b, **options) for m in (fn, ref))
        assert_all_exact(results, expected, f32, (channels, groups))


@each_convolution
def test_bad_data_beside_the_padding(rng, name):
    for *channels, groups in CHANNEL_KINDS:
        x, w, b = operands(rng, name, (3,), channels, (4, 5, 10), (3, 3, 3), f32, groups)
        x[0, -1, -1, -1, -1] = x[1, 0, 1, 2, 0] = nan
        got, want = (getattr(m, name)(x, w, b, padding=1, groups=groups) for m in (fn, ref))
        assert_exact(got, want, f32, (channels, groups))
