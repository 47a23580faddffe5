"""What Dynamo is asked for: a user's own modules under `optimize`, and the backend of `torch.compile`."""

import copy
import gc
import weakref

import pytest
from torch_cases import randomised

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastnorm.torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture
def traces():
    """Call it to learn how often Dynamo has begun to trace."""
    torch.manual_seed(0)
    torch.compiler.reset()
    begun = []
    callbacks = pytest.importorskip("torch._dynamo").callback_handler
    callbacks.register_start_callback(begun.append)
    yield lambda: len(begun)
    callbacks.remove_start_callback(begun.append)


def model_of(forward):
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.dense, model.total, model.count, model.is_chatty = nn.Linear(4, 4), nn.Buffer(torch.zeros(4)), 0, True
    return model.eval()


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8), nn.Parameter(torch.randn(16, 8))
        self.norm, self.mixed, self.head = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 20)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.words(ids) + self.places[:length]
        q, k, v = (each.view(batch, length, 2, -1).transpose(1, 2) for each in self.mixed(self.norm(x)).chunk(3, -1))
        scores = (q @ k.mT * k.size(-1) ** -0.5).masked_fill(torch.ones(length, length).tril() == 0, -torch.inf)
        return self.head(x + (scores.softmax(-1) @ v).transpose(1, 2).contiguous().view(x.shape)) / length


COMPILERS = {
    "optimize": ft.optimize,
    "compile": lambda model: torch.compile(model, backend="fastnorm", dynamic=True),
    "freeze": lambda model: torch.compile(model, backend="fastnorm", dynamic=True, options={"freeze": True}),
}


@pytest.mark.parametrize("how", COMPILERS)
@torch.no_grad()
def test_one_trace_serves_every_size_and_follows_the_weights(how, traces, operators_run):
    model = Transformer().eval()
    fast = COMPILERS[how](model)
    for size in (3, 3) if how == "optimize" else (3, 7), (2, 5), (9, 16):
        ids = torch.randint(20, size)
        assert_close(fast(ids), model(ids), **CLOSE)
    for each in {fast, model} if how == "optimize" else [model]:
        each.head.weight.mul_(2)
        each.places.add_(1)
    assert_close(fast(ids), model(ids), **CLOSE)
    assert traces() == 1 and not {"linear", "embedding", "softmax", "add"} & operators_run(lambda: fast(ids))
    with pytest.raises(IndexError):
        fast(ids + 20)


@pytest.mark.parametrize("freeze", [False, True])
def test_the_backend_trains_and_then_infers(freeze, traces, kernels_at_every_size):
    model = randomised(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(16, 2)))
    twin, x = copy.deepcopy(model), torch.randn(3, 3, 4, 4)
    results = []
    for each in torch.compile(twin, backend="fastnorm", options={"freeze": freeze}), model:
        results.append([])
        for _ in range(2):
            each.train()(x).square().mean().backward()
            torch.optim.SGD(each.parameters(), 0.1).step()
            with torch.no_grad():
                results[-1].append(each.eval()(x))
    assert_close(*results, **CLOSE)
    assert_close(twin.state_dict(), model.state_dict(), **CLOSE)


def test_the_backend_refuses_an_unknown_option(traces):
    with pytest.raises(Exception, match="expected only 'freeze'"):
        torch.compile(torch.relu, backend="fastnorm", options={"frozen": True})(torch.ones(2))


MODES = {
    "no_grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu"),
    "no autocast": lambda: torch.autocast("cpu", enabled=False),
    "inference": torch.inference_mode,
}


@pytest.mark.parametrize("mode", MODES)
def test_a_refusal_within_a_mode_leaves_it(mode, traces):
    def forward(self, x):
        with MODES[mode]():
            return self.dense(x).erfinv()

    fast, x = ft.optimize(model := model_of(forward)), torch.zeros(2, 4)
    assert_close(fast(x), model(x), rtol=0.02, atol=0.01)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu") and not torch.is_inference_mode_enabled()
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_a_switch_of_gradients_lasts(traces):
    fast = ft.optimize(model_of(lambda self, x: (torch.set_grad_enabled(False), self.dense(x).relu())[1]))
    for _ in range(2):
        with torch.enable_grad():
            fast(torch.ones(2, 4))
            assert not torch.is_grad_enabled()


def test_what_cannot_be_traced_is_tried_again_only_after_a_change(traces, capsys):
    fast = ft.optimize(model_of(lambda self, x: (self.is_chatty and print("."), self.dense(x).relu())[1]))
    for _ in range(30):
        fast(x := torch.ones(2, 4))
    assert traces() == 1 and capsys.readouterr().out == ".\n" * 30 and "Dynamo cannot trace it" in ft.report(fast)
    fast.is_chatty = False
    for _ in range(130):
        fast(x)
    assert ft.report(fast).startswith("graph")


def test_a_block_that_counts_its_calls_is_soon_left_alone(traces):
    def forward(self, x):
        self.count += 1
        return self.dense(x) * self.count

    fast, x = ft.optimize(model := model_of(forward)), torch.ones(2, 4)
    assert_close([fast(x) for _ in range(20)], [model(x) for _ in range(20)], **CLOSE)
    assert traces() <= 5


def test_a_buffer_that_each_call_replaces_is_soon_an_argument(traces, operators_run):
    def forward(self, x):
        self.total = self.total + self.dense(x).mean(0)
        return self.total * x

    fast, x = ft.optimize(model := model_of(forward)), torch.ones(2, 4)
    assert_close([fast(x) for _ in range(6)], [model(x) for _ in range(6)], **CLOSE)
    assert not any(map(str.islower, operators_run(lambda: fast(x))))


def test_a_traced_model_is_freed_with_its_weights_and_its_hooks_owner(traces):
    class Owner:
        def keep(self, module, inputs, y):
            self.y = y

    owner = Owner()
    owner.model = ft.optimize(model_of(lambda self, x: self.dense(x).relu() + self.total))
    owner.model.dense.register_forward_hook(owner.keep)
    owner.model(torch.ones(2, 4))
    assert type(owner.y) is torch.Tensor and ft.report(owner.model).startswith("graph")
    alive = [weakref.ref(each) for each in (owner.model, owner.model.total, owner.model.dense.weight)]
    del owner
    gc.collect()
    gc.collect()
    assert [each() is None for each in alive] == [True] * 3
