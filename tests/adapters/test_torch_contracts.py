"""A converted model keeps what PyTorch's tools and ``transformers`` expect of it, and the report tells the truth."""

import copy
import pickle

import numpy as np
import pytest
from processes import run_python
from torch_cases import each_case, tensors_of

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastnorm.torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
FlopCounterMode = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode

pytestmark = pytest.mark.usefixtures("kernels_at_every_size")
CLOSE = {"rtol": 1e-3, "atol": 1e-4}
TOKENS = torch.arange(3, 15).view(2, 6)


def recorded(name, shapes, options):
    """The graph of our function, PyTorch's function, and their arguments."""

    def function_of(module):
        return lambda *tensors: getattr(module, name)(**dict(zip(shapes, tensors, strict=True)), **options)

    tensors = tuple(tensors_of(shapes, requires_grad=False).values())
    graph = make_fx(function_of(ft))(*tensors)
    assert "torch.ops.fastnorm" in graph.code
    return graph, function_of(F), tensors


@each_case
def test_a_recorded_operator_carries_tangents(name, shapes, options):
    graph, theirs, tensors = recorded(name, shapes, options)
    tangents = tuple(map(torch.randn_like, tensors))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_close(*(torch.func.jvp(each, tensors, tangents) for each in (graph, theirs)), **CLOSE)


def test_recorded_dropout_gives_its_tangent_the_same_mask():
    x = torch.rand(5, 20) + 1
    y, tangent = torch.func.jvp(make_fx(lambda x: ft.dropout(x, 0.5))(x), (x,), (3 * x,))
    assert_close(tangent, 3 * y)
    assert (y / x).round().unique().tolist() == [0, 2]


def test_a_recorded_gradient_is_differentiated_or_refuses():
    x = torch.randn(5, requires_grad=True)

    def gradient(x):
        return torch.ops.fastnorm.silu_backward(torch.ones(5), [x], [True])[0]

    (slope,) = torch.autograd.grad(F.silu(x).sum(), x, create_graph=True)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (gradient(x), slope)))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(gradient, (x.detach(),), (x.detach(),))


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_recorded_operator_follows_autocast(name, shapes, options, dtype):
    graph, theirs, tensors = recorded(name, shapes, options)
    tensors = [each.to(dtype) for each in tensors]
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(graph(*tensors), theirs(*tensors), rtol=0.05, atol=0.1)


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function().sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("wants_gradient", [False, True])
@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(6, 5), lambda: nn.Conv2d(3, 4, 3, 2), lambda: nn.ConvTranspose2d(3, 4, 2, 3)]
)
def test_flops_are_counted_as_pytorchs(make, wants_gradient):
    plain, x = make(), torch.randn(2, 3, 7, 6, requires_grad=wants_gradient)
    ours = ft.convert(copy.deepcopy(plain))
    assert flops(lambda: ours(x)) == flops(lambda: plain(x)) > 0


def test_attention_counts_two_products_forward_and_five_backward():
    q, k = torch.randn(2, 4, 3, 6, requires_grad=True), torch.randn(2, 2, 5, 6)
    assert flops(lambda: ft.scaled_dot_product_attention(q, k, k, enable_gqa=True)) == 7 * 2 * q.numel() * 5


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, scale=self.scale) * self.scale


@pytest.mark.parametrize("how", [ft.convert, ft.optimize])
@pytest.mark.parametrize("scale", [1 / np.sqrt(6), np.float32(0.3), np.int64(2)], ids=repr)
def test_an_attribute_may_be_a_numpy_scalar(how, scale):
    x = torch.randn(2, 3, 6)
    assert_close(how(Scaled(scale))(x), Scaled(scale)(x), **CLOSE)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("how", [ft.convert, ft.optimize])
def test_a_child_may_be_torchscript(how):
    x = torch.randn(2, 6)
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), torch.jit.script(nn.Linear(6, 6)), torch.jit.trace(nn.Tanh(), x))
    expected, ours = model(x), how(model)
    assert_close(ours(x), expected, **CLOSE)
    assert "it is TorchScript" in ft.report(ours)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "holder", [torch.clone, lambda x: nn.Parameter(x, requires_grad=False)], ids=["plain", "parameter"]
)
def test_a_batch_norms_statistics_need_not_be_buffers(holder, training):
    plain, x = nn.BatchNorm1d(3).train(training), torch.randn(5, 3)
    for name, value in dict(plain.named_buffers()).items():
        delattr(plain, name)
        setattr(plain, name, holder(value + 1))
    ours = ft.convert(copy.deepcopy(plain))
    assert_close(*([each(x), each.running_var, each.num_batches_tracked] for each in (ours, plain)))


@pytest.mark.parametrize(
    ("make", "verdict", "reason"),
    [
        (nn.CrossEntropyLoss, "replaced", "on the kernels"),
        (lambda: nn.CrossEntropyLoss(torch.ones(3)), "left", "class weights"),
        (lambda: nn.CrossEntropyLoss(label_smoothing=0.1), "left", "label smoothing"),
        (lambda: nn.MaxPool2d(2, dilation=(1, 2)), "left", "dilation"),
        (lambda: nn.MaxPool1d(2, return_indices=True), "left", "indices"),
        (lambda: nn.AvgPool2d(2, divisor_override=1), "left", "divisor_override"),
        (lambda: nn.InstanceNorm1d(2, track_running_stats=True), "left", "running statistics"),
        (lambda: nn.MultiheadAttention(4, 2, add_zero_attn=True), "left", "add_zero_attn"),
        (lambda: nn.SiLU(inplace=True), "left", "in place"),
    ],
)
def test_the_report_gives_the_true_reason(make, verdict, reason):
    (line,) = (line for line in ft.report(ft.convert(make())).splitlines() if "(the model)" in line)
    assert line.startswith(verdict)
    assert reason in line


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, initializer_range=0.3, **sizes))


def test_only_the_converted_model_changes_and_it_keeps_its_config(operators_run):
    plain = llama()
    ours = ft.convert(copy.deepcopy(plain))
    assert ours.model.layers[0].self_attn.config is ours.config
    assert ours.config.to_dict() == plain.config.to_dict()
    assert ours.config._attn_implementation == "sdpa"
    assert "scaled_dot_product_attention" not in operators_run(lambda: ours(TOKENS))
    assert "scaled_dot_product_attention" in operators_run(lambda: plain(TOKENS))


@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("mapping", ["_local_mapping", "_global_mapping"])
def test_a_users_own_sdpa_runs(monkeypatch, mapping, converts_first):
    plain = llama()
    registry = pytest.importorskip("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS
    ours = ft.convert(copy.deepcopy(plain)) if converts_first else None
    monkeypatch.setitem(getattr(registry, mapping), "sdpa", lambda module, q, k, v, *_, **__: (v.transpose(1, 2), None))
    ours = ours or ft.convert(copy.deepcopy(plain))
    assert_close(ours(TOKENS).logits, plain(TOKENS).logits, **CLOSE)
    assert "another function is registered" in ft.report(ours)


def test_a_compiled_language_model_reaches_the_kernel():
    plain, graphs = llama(), []
    torch.compiler.reset()
    ours = torch.compile(ft.convert(copy.deepcopy(plain)), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert_close(*(each(TOKENS, use_cache=False).logits for each in (ours, plain)), **CLOSE)
    assert "fastnorm.attention" in graphs[0].code


def test_a_pickle_reaches_the_kernel_in_a_new_process(tmp_path):
    (tmp_path / "layer").write_bytes(pickle.dumps(ft.convert(llama().model.layers[0].self_attn)))
    code = "import pickle, sys, fastnorm.torch as ft; print(ft.report(pickle.load(open(sys.argv[1], 'rb'))))"
    assert "LlamaAttention: attention" in run_python("-c", code, str(tmp_path / "layer"))


def test_a_stored_stand_in_for_a_config_opens_as_the_config():
    stored = b"cfastnorm.torch._huggingface\nAttentionConfig\n(Vthe config\ntR."
    assert pickle.loads(stored) == "the config"
