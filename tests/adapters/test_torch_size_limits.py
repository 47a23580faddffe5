"""With the limits as they are shipped, a converted layer gives one answer on either side of its own."""

import copy
import math

import pytest

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastnorm.torch")
Smallest = pytest.importorskip("fastnorm.torch._layers.layer").Smallest
nn, assert_close = torch.nn, torch.testing.assert_close

CLOSE = {"rtol": 1e-3, "atol": 1e-4, "equal_nan": True}
IMAGE = 4, 6, 6


class SelfAttention(nn.MultiheadAttention):
    def attend(self, x, **masks):
        return self(x, x, x, need_weights=False, **masks)[0]


def encoder():
    return nn.TransformerEncoderLayer(6, 2, 8, 0.0, "gelu", batch_first=True)


# A layer, its limit, and the shape of a sample. No sample's result depends on another.
LAYERS = {
    "SiLU": (nn.SiLU, "ACTIVATION", IMAGE),
    "Softmax": (lambda: nn.Softmax(-1), "ACTIVATION", IMAGE),
    "GELU": (nn.GELU, "GELU", IMAGE),
    "LayerNorm": (lambda: nn.LayerNorm(6), "LAYER_NORM", IMAGE),
    "RMSNorm": (lambda: nn.RMSNorm(6), "RMS_NORM", IMAGE),
    "BatchNorm": (lambda: nn.BatchNorm2d(4).eval(), "BATCH_NORM", IMAGE),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), "GROUP_NORM", IMAGE),
    "InstanceNorm": (lambda: nn.InstanceNorm2d(4), "INSTANCE_NORM", IMAGE),
    "MaxPool": (lambda: nn.MaxPool2d(2, padding=1), "POOL", IMAGE),
    "AvgPool": (lambda: nn.AvgPool2d(2, padding=1), "POOL", IMAGE),
    "Dropout": (lambda: nn.Dropout(1.0), "DROPOUT", IMAGE),
    "Linear": (lambda: nn.Linear(6, 64), "LINEAR", IMAGE),
    "Conv": (lambda: nn.Conv2d(4, 4, 3, padding=1), "CONVOLUTION", IMAGE),
    "ConvTranspose": (lambda: nn.ConvTranspose2d(4, 4, 3, 2), "CONVOLUTION", IMAGE),
    "encoder": (lambda: encoder().eval(), "ATTENTION", (6, 6)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def copies_past(limit, sample, uses=1):
    return max(getattr(Smallest, limit)) // (sample.nbytes * uses) + 1


def first_sample(function, x, copies, wants_gradient):
    """Its result and its gradient, in a batch of copies."""
    batch = x.repeat(copies, *[1] * (x.dim() - 1)).requires_grad_(wants_gradient)
    with torch.set_grad_enabled(wants_gradient):
        y = function(batch)
    dy = torch.linspace(1, 2, y[0].numel()).view(y.shape[1:]).expand(y.shape)
    return [each[: len(x)] for each in (y, *(torch.autograd.grad(y, batch, dy) if wants_gradient else ()))]


def hard_samples(shape):
    for value in -math.inf, math.inf, math.nan, 1e25, 0.0:
        for place in (..., 1, 2), (..., slice(2), slice(None)), ...:  # an element, whole rows and windows, and all
            x = torch.randn(1, *shape)
            x[place] = value * x[place].abs()
            yield x


@pytest.mark.parametrize("wants_gradient", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_sample_of_hard_values_does_not_depend_on_its_batch(name, wants_gradient):
    make, limit, shape = LAYERS[name]
    layer = ft.convert(make())
    for x in hard_samples(shape):
        copies = copies_past(limit, x, {"LINEAR": 64, "CONVOLUTION": 36}.get(limit, 1))
        for alone, among in zip(*(first_sample(layer, x, n, wants_gradient) for n in (1, copies)), strict=True):
            assert_close(alone, among, **CLOSE | {"atol": 1e-4 * among.nan_to_num(0, 0, 0).abs().max().item()})


def test_a_training_batch_norm_keeps_values_whose_squares_overflow():
    layer, x = ft.convert(nn.BatchNorm1d(4)), 1e25 * torch.randn(8, 4)
    exact = nn.functional.batch_norm(x.double(), None, None, training=True).float()
    for copies in 1, copies_past("BATCH_NORM", x):
        assert_close(layer(x.repeat(copies, 1))[:8], exact)


@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan])
def test_an_ignored_row_has_no_loss_and_no_gradient(value):
    loss, x, targets = ft.convert(nn.CrossEntropyLoss(reduction="none")), torch.randn(3, 9), torch.tensor([1, -100, 4])
    exact = nn.functional.cross_entropy(x.requires_grad_(), targets, reduction="none")
    expected, x = [exact, *torch.autograd.grad(exact.sum(), x)], x.detach()
    x[1] = value
    for copies in 1, copies_past("LOSS", x):
        assert_close(first_sample(lambda x: loss(x, targets.repeat(len(x) // 3)), x, copies, True), expected)


MASKS = {
    "bias": lambda: torch.randn(6, 6),
    "hidden row": lambda: (torch.arange(6) == 2)[:, None].expand(6, 6),
    "hidden row of floats": lambda: torch.zeros(6, 6).index_fill_(0, torch.tensor(2), -math.inf),
    "causal": lambda: torch.ones(6, 6, dtype=torch.bool).triu(1),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("is_encoder", [False, True])
def test_a_mask_means_in_inference_what_it_does_in_training(is_encoder, mask):
    plain, x, mask = (
        encoder() if is_encoder else SelfAttention(6, 2, batch_first=True),
        torch.randn(1, 6, 6),
        MASKS[mask](),
    )

    def run(layer, x):
        return layer(x, mask) if is_encoder else layer.attend(x, attn_mask=mask)

    expected, layer = run(plain, x), ft.convert(copy.deepcopy(plain)).eval()
    assert expected.isfinite().all()
    for copies in 1, copies_past("ATTENTION", x):
        assert_close(first_sample(lambda x: run(layer, x), x, copies, False), [expected], **CLOSE)


def test_a_sequence_that_is_all_padding_does_not_depend_on_its_batch():
    plain, x = encoder(), torch.randn(1, 6, 6)

    def run(layer, x):
        return layer(x, src_key_padding_mask=torch.ones(len(x), 6, dtype=torch.bool))

    expected, layer = run(plain, x), ft.convert(copy.deepcopy(plain)).eval()
    for copies in 1, copies_past("ATTENTION", x):
        assert_close(first_sample(lambda x: run(layer, x), x, copies, False), [expected], **CLOSE)


@pytest.mark.parametrize("name", ["LayerNorm", "GroupNorm", "BatchNorm", "Conv", "ConvTranspose"])
@torch.no_grad()
def test_types_that_pytorch_refuses_are_refused_at_any_size(name):
    make, limit, shape = LAYERS[name]
    layer, x = ft.convert(make().double()), torch.randn(1, *shape)
    for copies in 1, copies_past(limit, x):
        with pytest.raises(RuntimeError, match=r"type"):
            layer(x.repeat(copies, 1, 1, 1))


def test_an_ordinary_small_input_stays_on_pytorch(operators_run):
    layer = ft.convert(nn.Softmax(-1))
    assert "softmax" in operators_run(lambda: layer(torch.randn(4, 6)))
