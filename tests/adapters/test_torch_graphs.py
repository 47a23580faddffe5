"""What `optimize` finds in a forward pass, and what it must not assume."""

import copy
import math
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch_cases import randomised

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastnorm.torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close

pytestmark = pytest.mark.usefixtures("kernels_at_every_size")
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.total, self.seen = 0, nn.Buffer(torch.zeros(())), []

    def forward(self, x):
        self.count += 1
        self.total = self.total + 1
        self.seen.append(1)
        return x


@torch.library.custom_op("fastnorm_tests::relu", mutates_args=["x"])
def misnamed_doubling(x: torch.Tensor) -> None:
    x.mul_(2)


def model_of(forward):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.other = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1, bias=False)
            self.up, self.norm = nn.ConvTranspose2d(4, 4, 2, groups=2), nn.BatchNorm2d(4)
            self.dense, self.dropout, self.relu = nn.Linear(6, 6), nn.Dropout(), nn.ReLU(inplace=True)
            self.weight, self.calls = nn.Parameter(torch.ones(6)), []
            self.matrix, self.table = nn.Parameter(torch.randn(6, 6)), nn.Buffer(torch.randn(6, 6))
            self.counter, self.rng = Counter(), np.random.default_rng(0)
            self.attention = nn.MultiheadAttention(6, 2)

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


def changed_through_an_attribute(self, x):
    y = self.conv(x).relu()
    alias = y.mT
    alias += 1
    return y


def changed_by_an_operator(self, x):
    y = self.conv(x)
    torch.ops.fastnorm_tests.relu(x)
    return y + x


def shape_read_before_a_change(self, x):
    y = self.conv(x).relu()
    shape = y.shape
    y.unsqueeze_(0)
    return y.reshape(shape)


def updates_its_weights(self, x):
    self.table.mul_(0.5)
    self.matrix.mul_(0.5)
    return F.linear(x, self.table) + F.linear(x, self.matrix)


def asks_for_the_attention_weights(self, x):
    y, weights = self.attention(x[0], x[0], x[0], need_weights=False)
    return self.dense(y).relu() * (2 if weights is None else 1)


def reads_a_list_that_a_child_fills(self, x):
    seen = self.counter.seen
    return self.conv(self.counter(x)).relu() * len(seen)


def pooled_and_enlarged(self, x):
    y = F.adaptive_avg_pool2d(self.other(self.conv(x)), 1)
    return F.interpolate(y, x.shape[2:])


def added_to_a_broadcast(self, x):
    return self.other(F.adaptive_avg_pool2d(x, 1)) + self.conv(self.conv(x))


@pytest.mark.parametrize(
    "forward",
    [
        changed_through_an_attribute,
        changed_by_an_operator,
        shape_read_before_a_change,
        updates_its_weights,
        asks_for_the_attention_weights,
        reads_a_list_that_a_child_fills,
        pooled_and_enlarged,
        added_to_a_broadcast,
        lambda self, x: self.conv(self.counter(x)).relu() * self.counter.count,
        lambda self, x: self.conv(self.counter(x)).relu() * self.counter.total,
        lambda self, x: self.conv(x).relu() * self.rng.random(),
        lambda self, x: self.conv(x).relu() * (2 if x.dim() in {3, 4} else 1),
        lambda self, x: self.conv(x).relu() * (2 if str(x.device) == "cpu" else 1),
        lambda self, x: self.conv(x).relu() * (2 if x.grad is None else 1),
        lambda self, x: self.conv(x).relu() + (-2) ** x.round(),
        lambda self, x: self.conv(x).relu() + torch.native_dropout(x, 0.5, False)[0],
        lambda self, x: x * torch.rsqrt(x.mean(-1, keepdim=True) + 9.0),
        lambda self, x: x * torch.rsqrt(input=torch.mean(input=x * x, dim=-1, keepdim=True) + 1e-6),
        lambda self, x: x * (1 - torch.sigmoid(x)),
        lambda self, x: rms(self, x[..., :1]),
        lambda self, x: rms(self, x.transpose(0, 2)),
        lambda self, x: rms(self, x.sum()),
        lambda self, x: tanh_gelu(x.long()),
        lambda self, x: x.mT.contiguous().mT + self.dense(x),
        lambda self, x: x.contiguous() + self.conv(x),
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
        lambda model: setattr(model.norm, "running_mean", torch.ones(4)),
        lambda model: setattr(model.norm, "weight", nn.Parameter(torch.ones(4))),
        lambda model: setattr(model.other, "weight", nn.Parameter(torch.ones(4, 4, 1, 1))),
        lambda model: model.other.register_parameter("bias", nn.Parameter(torch.ones(4))),
        lambda model: setattr(model.conv, "padding_mode", "reflect"),
        lambda model: nn.utils.parametrize.register_parametrization(model.conv, "weight", nn.Tanh()),
        lambda model: model.to(memory_format=torch.channels_last),
    ],
)
def test_a_later_change_takes_effect(change):
    model, x = model_of(residual_block), image()
    frozen = ft.optimize(model)
    frozen(x)
    for each in frozen, model:
        change(each)
    assert_close(frozen(x), model(x), **CLOSE, check_stride=True)


@pytest.mark.parametrize("how", [ft.convert, ft.optimize])
@pytest.mark.parametrize("place", ["object", "list", "class", "closure", "bias"])
def test_a_setting_is_read_again_wherever_it_is_kept(how, place):
    enclosed = {"scale": 1}

    class Swish(nn.Module):
        scale = 1

        def __init__(self):
            super().__init__()
            self.config = types.SimpleNamespace(inner=types.SimpleNamespace(gain=1), gains=[1])
            self.register_parameter("bias", None)

        def forward(self, x):
            y = x * x.sigmoid() * self.config.inner.gain * self.config.gains[0] * self.scale * enclosed["scale"]
            return y if self.bias is None else y + self.bias

    model, x = how(Swish()), image()
    model(x)
    {
        "object": lambda: setattr(model.config.inner, "gain", 2),
        "list": lambda: model.config.gains.insert(0, 2),
        "class": lambda: setattr(Swish, "scale", 2),
        "closure": lambda: enclosed.update(scale=2),
        "bias": lambda: setattr(model, "bias", nn.Parameter(F.silu(x))),
    }[place]()
    assert_close(model(x), 2 * F.silu(x), **CLOSE)


def test_a_hook_may_leave_a_value_for_the_parent():
    model, x = model_of(lambda self, x: self.conv(self.other(x)).relu() + self.extra), image()
    model.extra = 0
    frozen = ft.optimize(model)
    for each in frozen, model:
        each.other.register_forward_hook(lambda module, inputs, y, each=each: setattr(each, "extra", y))
    assert_close(frozen(x), model(x), **CLOSE)


def test_a_change_of_type_reaches_what_was_packed():
    model = model_of(lambda self, x: torch.addmm(self.weight, self.norm(self.conv(x)).flatten(0, 2), self.matrix))
    frozen, x = ft.optimize(model), image()
    frozen(x)
    for each in frozen, model:
        each.double()
    for given in x.double(), x.double().requires_grad_():
        assert_close(frozen(given), model(given), rtol=1e-12, atol=1e-12)


def test_a_child_of_a_child_may_work_in_place():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.clip = nn.Sequential(nn.ReLU(inplace=True))

        def forward(self, x):
            gate = x.sigmoid()
            self.clip(x)
            return F.scaled_dot_product_attention(x * gate, x, gate)

    x = image()
    assert_close(ft.convert(Gate())(x.clone()), Gate()(x.clone()), **CLOSE)


def test_threads_that_start_together_get_one_program():
    model, inputs, start = model_of(residual_block), [image() for _ in range(6)], threading.Barrier(6)
    frozen = ft.optimize(model)

    def run(x):
        start.wait()
        return frozen(x)

    with ThreadPoolExecutor(6) as threads:
        assert_close(list(threads.map(run, inputs)), [model(x) for x in inputs], **CLOSE)
    assert ft.report(frozen).startswith("graph")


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
