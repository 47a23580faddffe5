"""The twins are the oracle of the other tests, so they are checked here against PyTorch and against known values."""

import numpy as np
import pytest
from conv_cases import CONVOLUTIONS, by_pytorch, random_case
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_all_exact, assert_within, f16, f64, integers, normal

from fastnorm import reference as ref

torch = pytest.importorskip("torch")
F = torch.nn.functional


def agree(results, function, arrays, dy=None):
    """`results` are the value of `function` and, given `dy`, its gradients."""
    y, pull = torch.func.vjp(function, *map(torch.tensor, arrays))
    expected = [y] if dy is None else [y, *pull(torch.tensor(dy))]
    assert_within(results, [t.numpy() for t in expected], f64, 1e-11, 1e-12)


def draw(rng, *shapes):
    return [normal(rng, shape, f64) for shape in shapes]


@pytest.mark.parametrize("axes", [(2,), (1,), (1, 2), (0, 2), (0, 1, 2)])
def test_norms(rng, axes):
    shape, last = (3, 4, 5), tuple(range(-len(axes), 0))
    sizes = tuple(shape[i] for i in axes)
    dy, x, gx, w, b = draw(rng, shape, shape, shape, sizes, sizes)
    options = {"axis": axes, "eps": 0.01}

    def layer(x, w, b):
        return F.layer_norm(x.movedim(axes, last), sizes, w, b, 0.01).movedim(last, axes)

    def rms(x, w, b):
        return (F.rms_norm(x.movedim(axes, last), sizes, w, 0.01) + b).movedim(last, axes)

    agree([ref.layer_norm(x, w, b, **options), *ref.layer_norm_backward(dy, x, w, **options)], layer, [x, w, b], dy)
    agree([ref.rms_norm(x, w, b, **options), *ref.rms_norm_backward(dy, x, w, **options)], rms, [x, w, b], dy)
    y, mean, rstd = ref.deep_norm(x, gx, w, b, alpha=0.3, return_stats=True, **options)
    for stats in {}, {"mean": mean, "rstd": rstd}:
        gradients = ref.deep_norm_backward(dy, x, gx, w, alpha=0.3, **stats, **options)
        agree([y, *gradients], lambda x, gx, w, b: layer(0.3 * x + gx, w, b), [x, gx, w, b], dy)


@pytest.mark.parametrize(("offset", "unit"), [(2.0**52, 1), (0, 2.0**1020), (0, 2.0**-1000)])
def test_norms_of_hard_rows(offset, unit):
    x = np.array([0.0, 1, 4])
    agree([ref.layer_norm(offset + unit * x, eps=0)], lambda x: F.layer_norm(x, (3,), eps=0), [x])
    agree([ref.rms_norm(unit * x, eps=0)], lambda x: F.rms_norm(x, (3,), eps=0), [x])
    assert_array_equal(ref.layer_norm(np.full(1001, offset + unit / 3)), 0)


def test_fused_and_group_norms(rng):
    x, r, w, b = draw(rng, (2, 6, 6), (2, 6, 6), 6, 6)
    agree(ref.add_layer_norm(x, r, w, b)[:1], lambda x, w, b: F.layer_norm(x, (6,), w, b), [x + r, w, b])
    agree(ref.add_rms_norm(x, r, w)[:1], lambda x, w: F.rms_norm(x, (6,), w, 1e-5), [x + r, w])
    agree([ref.group_norm(x, 3, w, b)], lambda x, w, b: F.group_norm(x, 3, w, b), [x, w, b])
    agree([ref.batch_norm(x, w, b)], lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), [x, w, b])
    assert_array_equal(ref.add_rms_norm(f16([2048]), f16([1]))[1], [2048])


@pytest.mark.parametrize("shapes", [(4, 4), (4, (2, 4, 5)), ((2, 3, 4), 4), ((5, 1, 3, 4), (2, 4, 6))])
def test_matmul(rng, shapes):
    a, b = draw(rng, *shapes)
    dy = normal(rng, np.shape(a @ b), f64)
    agree([ref.matmul(a, b), *ref.matmul_backward(dy, a, b)], torch.matmul, [a, b], dy)


def test_transposed_matmul(rng):
    dy, a, b = draw(rng, (2, 3, 5), (2, 4, 3), (5, 4))
    flags = {"transpose_a": True, "transpose_b": True}
    agree([ref.matmul(a, b, **flags), *ref.matmul_backward(dy, a, b, **flags)], lambda a, b: a.mT @ b.mT, [a, b], dy)


@pytest.mark.parametrize("name", [None, "relu", "gelu", "gelu_tanh", "silu"])
def test_linear_and_activations(rng, name):
    known = {None: torch.clone, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
    activation = known.get(name) or getattr(F, name)
    x, w, b, r = draw(rng, (2, 3, 4), (5, 4), 5, (2, 3, 5))
    y = ref.linear(x, w, b, activation=name, residual=r)
    agree([y], lambda x, w, b, r: activation(F.linear(x, w, b)) + r, [x, w, b, r])


def test_gelu_is_relatively_accurate_in_the_negative_tail():
    x = np.linspace(-37, -1, 50)
    assert_allclose(ref.gelu(x), x * torch.special.log_ndtr(torch.tensor(x)).exp().numpy(), rtol=1e-11)


def test_swiglu_and_softmax(rng):
    x, up = draw(rng, (3, 4), (3, 4))
    agree([ref.swiglu(x, up)], lambda x, up: F.silu(x) * up, [x, up])
    agree([ref.softmax(x, 0)], lambda x: x.softmax(0), [x])
    assert_array_equal(ref.softmax([[-inf, -inf], [0, -inf], [0, inf]]), [[0, 0], [1, 0], [nan, nan]])


def test_rope_is_a_complex_product(rng):
    x, angle = draw(rng, (2, 5, 8), (5, 4))
    turn, cos, sin = torch.tensor(np.exp(1j * angle)), np.cos(angle), np.sin(angle)
    halves = torch.complex(*torch.tensor(x).chunk(2, -1)) * turn
    pairs = torch.view_as_complex(torch.tensor(x).unflatten(-1, (4, 2))) * turn
    expected = torch.cat([halves.real, halves.imag], -1).numpy(), torch.view_as_real(pairs).flatten(-2).numpy()
    assert_within([ref.rope(x, cos, sin), ref.rope(x, cos, sin, interleaved=True)], expected, f64, 0, 1e-14)


def test_attention(rng):
    *qkv, added = draw(rng, (2, 6, 3, 4), (2, 2, 7, 4), (2, 2, 7, 5), (6, 3, 7))
    keep, causal = (added > 0) & [[True], [False], [True]], np.tri(3, 7, 4, dtype=bool)

    def attend(mask, scale=None):
        return lambda *t: F.scaled_dot_product_attention(*t, torch.tensor(mask), scale=scale, enable_gqa=True)

    agree([ref.attention(*qkv, mask=added, scale=0.3)], attend(added, 0.3), qkv)
    agree([ref.attention(*qkv, causal=True)], attend(causal), qkv)
    agree([ref.attention(*qkv, mask=keep, causal=True)], attend(keep & causal), qkv)


def test_attention_ignores_what_hidden_keys_hold(rng):
    q, k, v = draw(rng, *[(2, 3, 4)] * 3)
    expected = ref.attention(q, k[:, :2], v[:, :2])
    k[:, 2] = v[:, 2] = nan
    for mask in [True, True, False], [0, 0, -inf]:
        assert_allclose(ref.attention(q, k, v, mask=mask), expected, atol=1e-14)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(rng, name):
    for _ in range(100):
        (x, w, b), options = random_case(rng, name, f64)
        y = getattr(ref, name)(x, w, b, **options)
        dy = integers(rng, y.shape, f64)
        results = y, *getattr(ref, f"{name}_backward")(dy, x, w, **options)
        assert_all_exact(results, by_pytorch(torch, name, dy, (x, w, b), options), f64, (x.shape, w.shape, options))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_named_padding(rng, padding):
    x, w = draw(rng, (2, 3, 5, 6, 7), (2, 3, 2, 3, 4))
    options = {"padding": padding, "dilation": (3, 2, 1)}
    agree([ref.conv3d(x, w, **options)], lambda x, w: F.conv3d(x, w, **options), [x, w])


@pytest.mark.parametrize("name", ["sum", "mean"])
def test_reductions(rng, name):
    x, dy = draw(rng, (2, 3, 4), 3)
    results = getattr(ref, name)(x, [2, 0]), getattr(ref, f"{name}_backward")(dy, x.shape, [2, 0])
    agree(results, lambda x: getattr(x, name)([2, 0]), [x], dy)


def test_broadcast(rng):
    x, dy = draw(rng, (3, 1), (2, 3, 4))
    agree([ref.broadcast_to(x, dy.shape), ref.broadcast_to_backward(dy, x.shape)], lambda x: x.expand(2, 3, 4), [x], dy)


def test_dropout(rng):
    x, dy = draw(rng, (5, 7), (5, 7))
    y, keep = torch.native_dropout(torch.tensor(x), 0.25, True)
    dx = torch.ops.aten.native_dropout_backward(torch.tensor(dy), keep, 4 / 3)
    for mask in keep.numpy(), ref.pack_mask(keep.numpy()):
        results = ref.dropout(x, 0.25, mask), ref.dropout_backward(dy, mask, 4 / 3)
        assert_within(results, [y.numpy(), dx.numpy()], f64, 1e-15, 0)
