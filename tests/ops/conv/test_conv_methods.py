"""Every way to convolve gives the twin's result, whichever the planner would choose."""

import itertools

import numpy as np
import pytest
from calls import same_bits
from numpy.testing import assert_array_equal
from support import assert_all_exact, assert_close, assert_exact, bf16, each_dtype, f32, f64, integers, normal

import fastnorm as fn
from fastnorm import reference as ref
from fastnorm._ops.common.epilogue import ACTIVATIONS
from fastnorm._ops.conv import method_plan
from fastnorm._ops.conv.channels.forward_plan import ChannelMethod
from fastnorm._plan import recipes
from fastnorm._runtime import target

# The form of Winograd's method along channels: none, F(2, 3) and F(4, 3) on two axes, and F(4, 3) on one.
POSITIONS, DIRECT, SMALL_SQUARES, LARGE_SQUARES, RUNS_OF_4 = None, 0, 1, 2, 3
PLANES = "planes"
each_direction = pytest.mark.parametrize("kind", ["conv", "conv_transpose"])


@pytest.fixture
def force(monkeypatch):
    """Make the planner take one way wherever it can serve, and return the list of the calls that it did."""
    forms, run, by_planes = ChannelMethod.forms, ChannelMethod.run, method_plan.convolve_by_planes

    def choose(form):
        served = []
        monkeypatch.setattr(ChannelMethod, "forms", lambda *given: [form] * (form in forms(*given)))
        monkeypatch.setattr(ChannelMethod, "run", lambda *given: (run(*given), served.append(form)))
        monkeypatch.setattr(method_plan, "position_cycles", lambda *_: 1 << 60)
        monkeypatch.setattr(method_plan, "plane_cycles", lambda *_: 0 if form is PLANES else 1 << 61)
        monkeypatch.setattr(method_plan, "convolve_by_planes", lambda *given: (by_planes(*given), served.append(form)))
        monkeypatch.setattr(method_plan, "_suits_channels", lambda *_: form is not POSITIONS)
        recipes.forget()
        return served

    yield choose
    recipes.forget()


def last(array):
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)


def weight_shape(kind, c_in, c_out, groups, kernel):
    return (c_out, c_in // groups, *kernel) if kind == "conv" else (c_in, c_out // groups, *kernel)


def random_layer(rng, kind, dtype):
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 1, 2, 21]))
    c_in, c_out = groups * (rng.choice([1, 3, 8, 19, 70], 2) if groups < 3 else rng.choice([1, 1, 1, 2], 2))
    kernel, stride, dilation = (rng.integers(1, most, rank).tolist() for most in (5, 4, 3))
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    options["padding"] = ["same", "valid", rng.integers(0, 3, (rank, 2)).tolist()][rng.integers(3)]
    size = rng.integers(7, [90, 20, 10][rank - 1], rank)
    x = integers(rng, (rng.integers(1, 4), c_in, *size), dtype)
    weight = integers(rng, weight_shape(kind, c_in, c_out, groups, kernel), dtype)
    return f"{kind}{rank}d", x, weight, integers(rng, c_out, dtype), options


@pytest.mark.every_kernel
@each_direction
@each_dtype
@pytest.mark.parametrize("form", [POSITIONS, DIRECT])
def test_all_options_together(rng, force, kind, dtype, form):
    served = force(form)
    for _ in range(30 if dtype == f32 else 6):
        name, x, weight, bias, options = random_layer(rng, kind, dtype)
        layout, other = (last if flag else np.asarray for flag in rng.integers(2, size=2))
        shape = getattr(ref, name)(x, weight, **options).shape
        dy, residual = integers(rng, shape, dtype), other(integers(rng, shape, dtype))
        fused = {"activation": [None, "relu", "relu6"][rng.integers(3)], "residual": [None, residual][rng.integers(2)]}
        packed = fn.pack_filter(weight, groups=options["groups"], transposed=kind != "conv")
        note = name, x.shape, weight.shape, options, layout, other
        y = getattr(fn, name)(layout(x), [weight, packed][rng.integers(2)], bias, **options, **fused, order="K")
        assert_exact(y, getattr(ref, name)(x, weight, bias, **options, **fused), dtype, note)
        gradients = getattr(fn, f"{name}_backward")(other(dy), layout(x), weight, **options, order="K")
        assert_all_exact(gradients, getattr(ref, f"{name}_backward")(dy, x, weight, **options), dtype, note)
    assert bool(served) == (form is not POSITIONS)


@pytest.mark.every_kernel
@each_direction
@pytest.mark.parametrize("activation", [None, "relu6"])
def test_sliding_windows(rng, force, kind, activation):
    """Every length of a tile and of a piece, rows of several stretches, and sums of several tables."""
    force(DIRECT)
    cases = [((3, width), (2, 1 + width % 13), 1 + width % 3, 1) for width in (*range(1, 18), 130)]
    for size, kernel, stride, dilation in [*cases, ((9, 70), (8, 40), 1, 1), ((2, 75), (1, 60), 2, 3)]:
        x, weight, bias = (
            integers(rng, (2, 19, *size), f32),
            integers(rng, (19, 1, *kernel), f32),
            integers(rng, 19, f32),
        )
        options = {"stride": stride, "dilation": dilation, "padding": "same", "groups": 19, "activation": activation}
        expected = getattr(ref, f"{kind}2d")(x, weight, bias, **options)
        for layout in last, np.asarray:
            assert_exact(getattr(fn, f"{kind}2d")(layout(x), weight, bias, **options, order="K"), expected, f32, kernel)


@pytest.mark.every_kernel
@each_direction
@pytest.mark.parametrize("dtype", [f32, f64])
def test_planes_read_where_they_lie(rng, force, kind, dtype):
    """Every tail of a row, several blocks of rows, and a NaN that only its own windows may see."""
    served = force(PLANES)
    for width in (*range(1, 20), 33, 700):
        rank, stride = 2 + width % 2, 1 + (kind == "conv") * int(rng.integers(2))
        size, kernel = (3, 11, width)[-rank:], rng.integers(1, 6, rank).tolist()
        options = {"stride": stride, "dilation": int(rng.integers(1, 4 - stride)), "padding": "same", "groups": 3}
        x = integers(rng, (2, 3, *size[:-1], width + 2), dtype)
        x[..., [0, -1]] = x.flat[x.size // 2 + 1] = np.nan
        arrays = x[..., 1:-1], integers(rng, (3, 1, *kernel), dtype), integers(rng, 3, dtype)
        convolve, twin = (getattr(module, f"{kind}{rank}d") for module in (fn, ref))
        y = integers(rng, twin(*arrays, **options).shape, dtype)
        expected = twin(*arrays, **options, residual=y, activation="relu")
        assert_array_equal(convolve(*arrays, **options, residual=y, activation="relu", out=y), expected, str(options))
    assert bool(served) == target.current.masked_loads


@each_direction
@pytest.mark.parametrize("activation", [None, "relu", "relu6"])
@pytest.mark.parametrize(("c_in", "size", "kernel", "stride"), [(300, (5, 9), 1, 1), (5, (9, 150), 3, 2)])
def test_tiles_that_store_the_result_themselves(rng, force, kind, activation, c_in, size, kernel, stride):
    """The residual is `out`, which a partial sum must not overwrite; and a clamp keeps NaN."""
    force(DIRECT)
    x, weight = integers(rng, (2, c_in, *size), f32), integers(rng, weight_shape(kind, c_in, 48, 1, [kernel] * 2), f32)
    x[1, 2, 3, 4] = np.nan
    name, options = f"{kind}2d", {"stride": stride, "activation": activation}
    y = last(integers(rng, getattr(ref, name)(x, weight, **options).shape, f32))
    expected = getattr(ref, name)(x, weight, residual=y, **options)
    assert_array_equal(getattr(fn, name)(last(x), weight, residual=y, out=y, **options), expected)


@each_direction
@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 1), (4, 2)])
def test_a_large_team_cuts_the_channels_finer_and_keeps_the_bits(rng, force, kind, kernel, stride):
    force(DIRECT)
    name, options = f"{kind}3d_backward", {"stride": stride, "padding": kernel // 3}
    x, weight = normal(rng, (2, 35, 8, 10, 12), f32), normal(rng, weight_shape(kind, 35, 67, 1, [kernel] * 3), f32)
    dy = normal(rng, getattr(fn, f"{kind}3d")(x, weight, **options).shape, f32)
    results = []
    for threads in 1, 64:
        with fn.num_threads(threads):
            results.append(getattr(fn, name)(dy, x, weight, **options))
    for alone, shared, exact in zip(*results, getattr(ref, name)(dy, x, weight, **options), strict=True):
        assert_array_equal(shared, alone)
        np.testing.assert_allclose(alone, exact, atol=1e-5 * np.abs(exact).max())


SQUARES = [  # x's shape, output channels, kernel, options
    ((2, 16, 9, 13), 21, (3, 3), {"padding": 1}),
    ((1, 70, 1, 2), 150, (3, 3), {"padding": 1}),
    ((3, 34, 21, 70), 38, (3, 3), {"padding": ((0, 2), (1, 0)), "groups": 2}),
    ((1, 17, 6, 7, 9), 18, (2, 3, 3), {"padding": 1, "dilation": (2, 1, 1)}),
]


@pytest.mark.every_kernel
@each_direction
@pytest.mark.parametrize("dtype", [f32, f64, bf16])
@pytest.mark.parametrize(("form", "ulps"), [(SMALL_SQUARES, 8), (LARGE_SQUARES, 24), (RUNS_OF_4, 12)])
def test_winograd(rng, force, kind, dtype, form, ulps):
    served = force(form)
    for (shape, c_out, kernel, options), layout in itertools.product(SQUARES, (np.asarray, last)):
        name, groups = f"{kind}{len(kernel)}d", options.get("groups", 1)
        x, bias = layout(normal(rng, shape, dtype)), normal(rng, c_out, dtype)
        weight = normal(rng, weight_shape(kind, shape[1], c_out, groups, kernel), dtype)
        packed = fn.pack_filter(weight, groups=groups, transposed=kind != "conv")
        y = getattr(fn, name)(x, packed, bias, **options, order="K")
        assert_close(y, getattr(ref, name)(x, weight, bias, **options), dtype, ulps=ulps, note=shape)
    assert len(served) == 2 * len(SQUARES)


@pytest.mark.parametrize("form", [SMALL_SQUARES, LARGE_SQUARES, RUNS_OF_4])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 3e38])
def test_a_bad_value_reaches_only_its_own_outputs(rng, force, form, bad):
    force(form)
    x, weight = last(normal(rng, (2, 16, 19, 22))), normal(rng, (20, 16, 3, 3)) / f32(8)
    x[0, 3, 0, 0] = x[1, 15, 7, 9] = bad
    want, results = ref.conv2d(x, weight, padding=1), []
    for threads in 1, 7:
        with fn.num_threads(threads):
            results.append(fn.conv2d(x, fn.pack_filter(weight), padding=1))
    assert_close(results[0], want, f32, ulps=64)
    assert same_bits(results[:1], results[1:])


def test_a_plain_weight_keeps_small_integers_exact(rng, force):
    served, x, weight = force(SMALL_SQUARES), integers(rng, (2, 24, 11, 15)), integers(rng, (40, 24, 3, 3))
    weight[weight == 0] = 1  # or the filter would be summed directly
    assert_exact(fn.conv2d(x, weight), ref.conv2d(x, weight), f32)
    assert served


@pytest.mark.parametrize("shape", [(1, 64, 900), (1, 64, 40, 40), (1, 32, 10, 16, 16)])
@pytest.mark.parametrize("prepare", [np.asarray, fn.pack_filter])
def test_the_direct_method_keeps_signs_and_zero_taps(rng, shape, prepare):
    x, weight = abs(normal(rng, shape)), abs(normal(rng, (64, shape[1], *[3] * (len(shape) - 2))))
    x[..., :7], weight[..., 2] = 0, 0  # no output sees a later column
    x[..., 7:] *= 1e6
    y = getattr(fn, f"conv{len(shape) - 2}d")(last(x), prepare(weight), padding=1, method="direct")
    assert_array_equal(y[..., :7], 0)
    assert (y >= 0).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("form", [POSITIONS, DIRECT])
@pytest.mark.parametrize("stride", [1, 2, 3, 5])
def test_the_residual_goes_inside_every_activation(rng, force, form, activation, stride):
    force(form)
    x, weight, bias = normal(rng, (2, 5, 4, 9)), normal(rng, (5, 7, 3, 3)), normal(rng, 7)
    options = {"stride": stride, "padding": "same", "activation": activation}
    for layout in np.asarray, last:
        residual = layout(normal(rng, (2, 7, 4 * stride, 9 * stride)))
        for given in residual[:1, :, :1], residual:
            want = ref.conv_transpose2d(x, weight, bias, **options, residual=given)
            assert_close(fn.conv_transpose2d(x, weight, bias, **options, residual=given, out=residual), want, f32)


def test_the_epilogue_applies_where_nothing_is_summed():
    y = fn.conv1d(np.ones((1, 0, 3)), np.ones((2, 0, 1)), [1, -4], activation="relu", residual=[0.0, 3, 6])
    assert y.tolist() == [[[1, 4, 7], [0, 0, 2]]]


@pytest.mark.parametrize("shape", [(2, 5, 6, 7), (1, 1, 6, 7), (3, 5, 1, 1), (1, 5, 9), (2, 4, 3, 3, 3)])
def test_order_k_follows_x(shape):
    rank = len(shape) - 2
    conv, backward = getattr(fn, f"conv{rank}d"), getattr(fn, f"conv{rank}d_backward")
    x, weight = np.ones(shape, f32), np.ones((4, shape[1], *[1] * rank), f32)
    y = conv(last(x), weight, order="K")
    assert np.moveaxis(y, 1, -1).flags.c_contiguous
    assert np.moveaxis(backward(y, last(x), weight, order="K")[0], 1, -1).flags.c_contiguous
    assert conv(x, weight, order="K").flags.c_contiguous
    assert conv(last(x), weight).flags.c_contiguous


@pytest.mark.parametrize(("size", "kernel", "stride"), list(itertools.product([5, 6], [1, 2, 3, 4], [1, 2, 3])))
def test_same_padding_puts_an_odd_element_last(rng, size, kernel, stride):
    x, weight = integers(rng, (1, size)), integers(rng, (1, 1, kernel))
    total = max((-(-size // stride) - 1) * stride + kernel - size, 0)
    padded = np.pad(x[0], (total // 2, total - total // 2))
    assert_array_equal(fn.conv1d(x, weight, None, stride, "same")[0], np.correlate(padded, weight[0, 0])[::stride])
    full = np.convolve(np.kron(x[0], np.eye(stride)[0]), weight[0, 0])
    first = max(kernel - stride, 0) // 2
    assert_array_equal(fn.conv_transpose1d(x, weight, None, stride, "same")[0], full[first : first + size * stride])


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        ({"order": "F"}, "order"),
        ({"method": "fft"}, "method"),
        ({"activation": "tanh"}, "activation"),
        ({"residual": np.ones((3, 1, 1))}, "residual"),
        ({"stride": (1, 1, 1)}, "stride"),
        ({"padding": "same", "stride": 2, "output_padding": 1}, "output_padding"),
    ],
)
def test_bad_options(change, culprit):
    with pytest.raises(ValueError, match=culprit):
        fn.conv_transpose2d(np.ones((1, 2, 4, 4)), np.ones((2, 2, 3, 3)), **change)


@each_direction
def test_the_twins_agree_with_pytorch(rng, kind):
    torch = pytest.importorskip("torch")
    for _ in range(20):
        name, x, weight, bias, options = random_layer(rng, kind, f64)
        options["padding"] = 1
        function = getattr(torch.nn.functional, name)
        y, pull = torch.func.vjp(lambda *t: function(*t, **options), *map(torch.from_numpy, (x, weight, bias)))
        assert_exact(getattr(ref, name)(x, weight, bias, **options), y.numpy(), f64)
        gradients = getattr(ref, f"{name}_backward")(y.numpy(), x, weight, **options)
        assert_all_exact(gradients, [gradient.numpy() for gradient in pull(y)], f64)
