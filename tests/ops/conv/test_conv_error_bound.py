"""Whatever the method, an output's error is small beside its own terms, and a weight of zero passes nothing."""

import numpy as np
import pytest
from calls import same_bits
from support import f32, f64

import fastnorm as fn
from fastnorm import reference as ref
from fastnorm._ops.conv import method_plan
from fastnorm._ops.conv.channels.forward_plan import ChannelMethod
from fastnorm._ops.conv.positions import gather_plan
from fastnorm._plan import recipes

WAYS = {  # the form along channels, x's shape, the kernel, and the options
    "positions": (None, (2, 24, 5, 7, 19), (3, 3, 3), {}),
    "positions, narrow": (None, (2, 20, 6, 9, 5), (3, 3, 2), {"groups": 2, "dilation": (1, 1, 2)}),
    "2 x 2": (1, (2, 35, 11, 21), (3, 3), {}),
    "4 x 4": (2, (2, 40, 14, 19), (3, 3), {"groups": 2}),
    "4 x 4 in a volume": (2, (2, 16, 4, 9, 10), (2, 3, 3), {"dilation": (2, 1, 1)}),
    "1 x 4": (3, (2, 64, 70), (3,), {}),
    "1 x 4 in an image": (3, (2, 17, 9, 22), (2, 3), {"dilation": (3, 1)}),
}
OUT_CHANNELS = 38


class Layer:
    """A convolution that the planner must run in one way. Its weights are (output, input, *taps) in any direction."""

    def __init__(self, way, is_transposed):
        self.form, self.x_shape, kernel, options = WAYS[way]
        self.groups, self.is_transposed = options.get("groups", 1), is_transposed
        self.weight_shape = OUT_CHANNELS, self.x_shape[1] // self.groups, *kernel
        self.name, self.options = f"conv{'_transpose' * is_transposed}{len(kernel)}d", {"padding": 1, **options}

    def stored(self, weight):
        if not self.is_transposed:
            return weight
        by_group = weight.reshape(self.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        return by_group.reshape(-1, *by_group.shape[2:])

    def __call__(self, x, weight, bias=None, **more):
        weight = self.stored(weight)
        if self.form in (2, 3):
            weight = fn.pack_filter(weight, groups=self.groups, transposed=self.is_transposed)
        return getattr(fn, self.name)(x, weight, bias, **self.options, **more)

    def exact(self, x, weight, bias=None):
        return getattr(ref, self.name)(x, self.stored(weight), bias, **self.options)

    def draw(self, rng):
        return rng.standard_normal(self.x_shape), rng.standard_normal(self.weight_shape)


@pytest.fixture(params=[(way, flag) for way in WAYS for flag in (False, True)], ids=str)
def layer(request, monkeypatch):
    layer, forms = Layer(*request.param), ChannelMethod.forms
    monkeypatch.setattr(ChannelMethod, "forms", lambda *given: [max({0, layer.form} & {*forms(*given)})])
    monkeypatch.setattr(method_plan, "position_cycles", lambda *_: 0 if layer.form is None else 1 << 60)
    monkeypatch.setattr(gather_plan, "_suits_winograd", lambda _: True)
    recipes.forget()
    yield layer
    recipes.forget()


def along(array, axes):
    """A shape that broadcasts to the array's, and has its extent on these axes."""
    return [size if axis in axes else 1 for axis, size in enumerate(array.shape)]


def some_axes(rng, array):
    return along(array, rng.permutation(array.ndim)[: rng.integers(1, array.ndim + 1)])


def scales(rng, shape):
    return 10 ** (rng.uniform(-1, 1, shape) * rng.uniform(0, 4))


def spikes(rng, x, weight):
    return x * np.where(rng.random(some_axes(rng, x)) < 0.02, 10 ** rng.uniform(1, 10), 1), weight


def sparse_pixels(rng, x, weight):
    return np.maximum(x, 0) * (rng.random(along(x, range(2, x.ndim))) < rng.uniform(0, 0.5)), weight


def sparse_elements(rng, x, weight):
    return x * (rng.random(x.shape) < 10 ** rng.uniform(-3, 0)), weight


def ramp(rng, x, weight):
    shape = along(x, [rng.integers(2, x.ndim)])
    steps = np.arange(max(shape)).reshape(shape) % 8 * rng.uniform(-1.5, 1.5)
    return x * 10 ** (steps - steps.max()), weight


def dominant_tap(rng, x, weight):
    is_large = rng.random(along(weight, range(rng.integers(3), weight.ndim))) < 0.12
    return x, weight * np.where(is_large, 1, 10 ** -rng.uniform(1, 7))


def uneven_weights(rng, x, weight):
    return x, weight * scales(rng, some_axes(rng, weight))


def compensated_channels(rng, x, weight):
    scale = scales(rng, along(weight, [1]))
    return x * np.concatenate([scale] * (x.shape[1] // weight.shape[1]), 1), weight / scale


def dominant_channel(rng, x, weight):
    x, weight, factor = x.copy(), weight.copy(), 10 ** -rng.uniform(1, 3)
    x[:, 1:] *= factor
    weight[:, 1:] *= factor
    return x, weight


def masked(rng, x, weight):
    return x, weight * (rng.random(some_axes(rng, weight)) < 0.8)


def one_sign(rng, x, weight):
    return abs(x), abs(weight)


def equal_channels(rng, x, weight):
    return np.broadcast_to(x[:, :1], x.shape), np.broadcast_to(weight[:, :1], weight.shape)


HARDSHIPS = [
    *(spikes, sparse_pixels, sparse_elements, ramp, dominant_tap, uneven_weights),
    *(compensated_channels, dominant_channel, masked, one_sign, equal_channels),
]


def share_of_the_bound(layer, x, weight, bias=None):
    """The largest of any output. One whose terms are all zero must be exact."""
    error = abs(layer(x, weight, bias) - layer.exact(x, weight, bias))
    terms = layer.exact(abs(x), abs(weight), None if bias is None else abs(bias))
    assert not error[terms == 0].any()
    return (error[terms > 0] / terms[terms > 0]).max(initial=0) / (2e-4 * np.finfo(x.dtype).eps / np.finfo(f32).eps)


@pytest.mark.every_kernel
@pytest.mark.parametrize("dtype", [f32, f64])
def test_the_error_is_small_beside_an_output_s_own_terms(rng, layer, dtype):
    for first in HARDSHIPS:
        (x, weight), applied = layer.draw(rng), [first, *rng.choice(HARDSHIPS, rng.integers(3))]
        for hardship in applied:
            x, weight = hardship(rng, x, weight)
        bias = (rng.standard_normal(OUT_CHANNELS) * scales(rng, OUT_CHANNELS)).astype(dtype)
        share = share_of_the_bound(layer, x.astype(dtype), weight.astype(dtype), [None, None, bias][rng.integers(3)])
        assert share <= 1, applied


@pytest.mark.parametrize(("x_size", "weight_size"), [(1e-28, 1e20), (1e22, 1e-25), (1e25, 1e-36)])
def test_the_bound_holds_where_squares_leave_the_range(rng, layer, x_size, weight_size):
    x, weight = sparse_pixels(rng, *layer.draw(rng))
    assert share_of_the_bound(layer, f32(x * x_size), f32(weight * weight_size)) <= 1


def test_nothing_negative_comes_of_nothing_negative(rng, layer):
    x, weight = one_sign(rng, *sparse_pixels(rng, *layer.draw(rng)))
    assert layer(f32(x), f32(weight)).min() >= 0


@pytest.mark.parametrize(("filters", "channels"), [np.s_[:, :], np.s_[3::7, :], np.s_[5, 2]])
def test_a_masked_tap_passes_nothing(rng, layer, filters, channels):
    x, weight = map(f32, layer.draw(rng))
    weight[filters, channels, ..., 0] = 0
    is_changed = np.zeros(x.shape, bool)
    is_changed[:, channels, ..., 3] = True
    is_blind = layer.exact(f32(is_changed), abs(weight)) == 0
    is_blind &= layer.exact(f32(is_changed), np.ones_like(weight)) > 0
    assert is_blind.any()
    for change in 1, 1e9:
        assert same_bits([layer(x + f32(change) * is_changed, weight)[is_blind]], [layer(x, weight)[is_blind]])


def test_what_is_recomputed_depends_on_neither_the_threads_nor_the_batch(rng, layer):
    x, weight = map(f32, ramp(rng, *sparse_elements(rng, *layer.draw(rng))))
    weight[7, 0] = 0
    with fn.num_threads(1):
        alone = layer(x[1:], weight)
    with fn.num_threads(16):
        assert same_bits([layer(np.concatenate([x] * 4), weight)[-1:]], [alone])


def test_ordinary_data_keeps_winograd_s_sums(rng, layer):
    """A weight of zero makes its filter's sums direct, and one of 1e-30 changes nothing else."""
    x, weight = map(f32, layer.draw(rng))
    results = []
    for least in 0, 1e-30:
        weight.reshape(OUT_CHANNELS, -1)[:, 0] = least
        results.append(layer(np.maximum(x, 0), weight))
    is_summed = layer.exact(np.ones_like(x), np.ones_like(weight)) > 0
    assert (results[0] != results[1])[is_summed].mean() > 0.6


@pytest.mark.parametrize("shape", [(1, 64, 28, 28), (1, 32, 8, 12, 16)])
@pytest.mark.parametrize("kind", ["conv", "conv_transpose"])
def test_the_input_s_gradient_is_as_accurate(rng, kind, shape):
    name, weight = f"{kind}{len(shape) - 2}d_backward", rng.standard_normal((shape[1], shape[1], *[3] * len(shape[2:])))
    dy, weight = map(f32, spikes(rng, *sparse_pixels(rng, rng.standard_normal(shape), weight)))
    dx = getattr(fn, name)(dy, dy, weight, padding=1, needs=(True, False, False))[0]
    exact, terms = (getattr(ref, name)(f(dy), dy, f(weight), padding=1)[0] for f in (np.asarray, abs))
    assert (abs(dx - exact) <= 2e-4 * terms).all()
