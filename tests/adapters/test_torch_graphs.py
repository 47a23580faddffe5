"""What `optimize` finds in a forward pass, and what it must not assume."""

import copy
import math
import random

import pytest
from torch_cases import randomised

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastnorm.torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close

pytestmark = pytest.mark.usefixtures("kernels_at_every_size")
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def model_of(forward):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.other = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1, bias=False)
            self.up, self.norm = nn.ConvTranspose2d(4, 4, 2, groups=2), nn.BatchNorm2d(4)
            self.dense, self.dropout, self.relu = nn.Linear(6, 6), nn.Dropout(), nn.ReLU(inplace=True)
            self.weight, self.calls = nn.Parameter(torch.ones(6)), []

    Model.forward = forward
    return randomised(Model()).eval()


def image():
    return torch.randn(2, 4, 5, 6)


def residual_block(self, x):
    y = self.norm(self.other(F.relu(self.conv(x))))
    y += x
    return self.relu(y)


def rms(self, x):
    wide = x.to(torch.float32)
    return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    "forward",
    [
        residual_block,
        rms,
        lambda self, x: x / (1e-5 + (x * x).mean(dim=-1, keepdim=True)).sqrt() * self.weight,
        lambda self, x: self.norm(self.up(x)).relu(),
        lambda self, x: x + self.dropout(tanh_gelu(self.dense(x))),
        lambda self, x: F.leaky_relu(self.other(x) + self.conv(x)),
        lambda self, x: x * torch.sigmoid(x),
    ],
)
def test_the_kernels_do_all_the_arithmetic(forward, operators_run):
    model, x = model_of(forward), image()
    frozen = ft.optimize(model)
    assert_close(frozen(x), model(x), **CLOSE)
    arithmetic = {"add", "add_", "mul", "div", "relu", "relu_", "leaky_relu", "tanh", "convolution", "linear"}
    assert not arithmetic & operators_run(lambda: frozen(x))


def read_twice(self, x):
    y = self.conv(x)
    return self.norm(y).relu(), y


def input_changed_between(self, x):
    y = self.conv(x)
    x.mul_(2)
    return y + x


def added_into_the_input(self, x):
    x += self.conv(x)
    return x


def changed_through_a_view(self, x):
    y = self.other(self.conv(x).relu()).relu()
    y.view(-1).mul_(2)
    return self.conv(y)


def viewed(self, x):
    y = F.max_pool2d(self.other(self.conv(x).relu()), 2)
    return y.view(y.size(0), -1)


def stateful(self, x):
    self.calls.append(None)
    return self.conv(x).relu() * len(self.calls)


@pytest.mark.parametrize(
    "forward",
    [
        read_twice,
        input_changed_between,
        added_into_the_input,
        changed_through_a_view,
        viewed,
        stateful,
        lambda self, x: self.other(self.conv(x)).relu(),
        lambda self, x: self.norm(self.conv(x)) + self.conv(x * 2),
        lambda self, x: self.norm(self.conv(x).relu()),
        lambda self, x: self.conv(x).relu() + x,
        lambda self, x: (self.dense(x) + x).relu(),
        lambda self, x: torch.add(self.dense(x), x, alpha=2),
        lambda self, x: self.dense(x[:1]) + x,
        lambda self, x: self.dense(x) + x.double(),
        lambda self, x: self.dense(x) + x.size(0),
        lambda self, x: F.leaky_relu(self.dense(x), 0.2),
        lambda self, x: x * torch.sigmoid(1.702 * x),
        lambda self, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6),
        lambda self, x: self.other(self.conv(x.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1))),
        lambda self, x: self.conv(x).relu() * (2 if isinstance(x, torch.Tensor) else 1),
        lambda self, x: self.conv(x).relu() * (2 if x.dtype is torch.float32 else 1),
        lambda self, x: self.conv(x).relu() * (2 if x.sum() > 0 else 1),
        lambda self, x: self.conv(x).relu() * random.random(),
        lambda self, x: self.conv(x).relu() * (2 if torch.rand(()) < 0.5 else 1),
        lambda self, x: F.dropout(self.dense(x).relu(), 1.0),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_same_values_layouts_and_side_effects(forward, layout):
    if layout is torch.channels_last and forward in (viewed, changed_through_a_view):
        layout = torch.contiguous_format  # PyTorch refuses these views too
    model = model_of(forward)
    frozen = ft.optimize(model)
    for seed in range(4):
        x, results = image().contiguous(memory_format=layout), []
        for each in frozen, model:
            random.seed(seed)
            torch.manual_seed(seed)
            with torch.no_grad():
                results.append((each(given := x.clone()), given))
        assert_close(*results, **CLOSE, check_stride=True)


def test_further_arguments_take_the_original_code():
    model = model_of(lambda self, x, raw=False: self.conv(x) if raw else self.norm(self.conv(x)))
    frozen, x = ft.optimize(model), image()
    assert "batch norm folded" in ft.report(frozen)
    assert_close([frozen(x), frozen(x, True), frozen(x=x)], [model(x), model(x, True), model(x)], **CLOSE)


def test_children_keep_their_meaning():
    model, x = model_of(residual_block), image()
    frozen = ft.optimize(model)
    frozen(x)
    assert_close([frozen.other(x), frozen.norm(x)], [model.other(x), model.norm(x)], **CLOSE)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.other.register_forward_hook(lambda module, inputs, y: y * 3),
        lambda model: model.norm.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1),
        lambda model: setattr(model, "relu", nn.Tanh()),
        lambda model: setattr(model.norm, "eps", 1.0),
        lambda model: model.norm.train(),
    ],
)
def test_a_later_change_takes_effect(change):
    model, x = model_of(residual_block), image()
    frozen = ft.optimize(model)
    frozen(x)
    for each in frozen, model:
        change(each)
    assert_close(frozen(x), model(x), **CLOSE)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(6, 18)

    def forward(self, x):
        q, k, v = self.projection(x).chunk(3, -1)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.5 if self.training else 0.0, is_causal=True)


def test_convert_reaches_a_models_own_attention_in_either_mode(operators_run):
    model, x = Attention(), image()
    ours = ft.convert(copy.deepcopy(model))
    for _ in range(6):
        assert not torch.equal(ours.train()(x), ours(x))
        assert_close(ours.eval()(x), model.eval()(x), **CLOSE)
    assert "scaled_dot_product_attention" not in operators_run(lambda: ours(x))


def test_convert_leaves_the_code_of_other_blocks():
    model = model_of(lambda self, x: F.gelu(self.dense(x)))
    kind = type(model)
    assert type(ft.convert(model)) is kind
