"""The adapter under PyTorch's compilers, tracers, transforms and kinds of tensor."""

import copy
import io

import pytest
from torch_cases import each_case, randomised, tensors_of

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastnorm.torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx

pytestmark = [
    pytest.mark.usefixtures("kernels_at_every_size"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"),
]
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fastnorm":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def check_operators(function):
    with Recorder() as recorder:
        function().sum().backward()
    (forward, arguments), (backward, saved) = recorder.calls
    torch.library.opcheck(forward, arguments)
    detached = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), saved)
    torch.library.opcheck(backward, detached, test_utils=("test_schema", "test_faketensor"))


@each_case
def test_operators_pass_opcheck(name, shapes, options):
    check_operators(lambda: getattr(ft, name)(**tensors_of(shapes), **options))


@pytest.mark.parametrize(
    "function",
    [
        ft.dropout,
        lambda x: ft.scaled_dot_product_attention(x, x, x, dropout_p=0.2),
        lambda x: ft.DeepNorm(5, alpha=2.0)(x, x),
        ft.BatchNorm2d(3).eval(),
        lambda x: ft.Conv2d(3, 4, 2)(x.contiguous(memory_format=torch.channels_last)),
    ],
)
def test_further_operators_pass_opcheck(function):
    check_operators(lambda: function(torch.randn(2, 3, 4, 5, requires_grad=True)))


@each_case
def test_meta_tensors_give_shapes(name, shapes, options):
    tensors = tensors_of(shapes)
    meta = {key: each.to("meta") if torch.is_tensor(each) else each for key, each in (tensors | options).items()}
    y = getattr(ft, name)(**meta)
    assert (y.shape, y.is_meta) == (getattr(F, name)(**tensors, **options).shape, True)


@each_case
def test_layouts_are_pytorchs(name, shapes, options):
    tensors = tensors_of(shapes, requires_grad=False)
    for key in list(tensors)[:2]:
        if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensors[key].dim()):
            arguments = tensors | {key: tensors[key].contiguous(memory_format=layout)} | options
            y, expected = (getattr(module, name)(**arguments) for module in (ft, F))
            assert_close(y, expected, **CLOSE)
            # Without a batch axis, or with a dilation, PyTorch's layout depends on which of its kernels runs.
            if y.dim() == tensors[key].dim() and "dilation" not in options:
                assert y.is_contiguous() == expected.is_contiguous()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2))
        self.middle = nn.Sequential(nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 8, 2), nn.AvgPool2d(2))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
        self.head = nn.Sequential(nn.RMSNorm(8), nn.Linear(8, 5), nn.Softmax(-1))

    def forward(self, x):
        return self.head(self.encoder(self.middle(self.stem(x)).flatten(2).transpose(1, 2)))


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file).module()


CAPTURES = {
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "export": lambda model, x: saved_and_loaded(torch.export.export(model, (x,))),
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx before dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "jit.trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "jit.script": lambda model, x: torch.jit.script(model),
}


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("how", [ft.convert, ft.optimize])
def test_a_captured_model_computes_from_its_input(how, capture):
    model, (example, x) = randomised(Network()).eval(), torch.randn(2, 2, 3, 6, 6)
    torch.compiler.reset()
    assert_close(CAPTURES[capture](how(copy.deepcopy(model)), example)(x), model(x), **CLOSE)


@pytest.mark.parametrize("how", [ft.convert, ft.optimize])
def test_symbolic_tracing(how):
    model, x = randomised(Network()).eval().stem, torch.randn(2, 3, 6, 6)
    assert_close(torch.fx.symbolic_trace(how(copy.deepcopy(model)))(x), model(x), **CLOSE)


def test_a_symbolic_trace_of_a_converted_model_follows_its_mode():
    model, x = randomised(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())), torch.randn(4, 3)
    assert_close(torch.fx.symbolic_trace(ft.convert(copy.deepcopy(model))).eval()(x), model.eval()(x), **CLOSE)


def test_tracing_takes_one_path_whatever_the_size_limits(monkeypatch):
    monkeypatch.undo()
    norm, (example, x) = ft.LayerNorm(8), torch.randn(2, 3, 8)
    assert_close(torch.jit.trace(norm, example)(x), norm(x))


def test_an_exported_model_takes_any_batch():
    model, x = randomised(Network()).eval(), torch.randn(5, 3, 6, 6)
    program = torch.export.export(
        ft.convert(copy.deepcopy(model)), (x[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    assert "fastnorm.convolution" in str(program.graph)
    assert_close(program.module()(x), model(x), **CLOSE)


def test_a_compiled_model_trains_as_before():
    plain, x = randomised(Network()), torch.randn(4, 3, 6, 6)
    converted = ft.convert(copy.deepcopy(plain))
    torch.compiler.reset()
    for model in plain, torch.compile(converted, fullgraph=True, dynamic=True, backend="aot_eager"):
        model(x).square().sum().backward()
    assert_close([p.grad for p in converted.parameters()], [p.grad for p in plain.parameters()], **CLOSE)
    assert_close(converted.state_dict(), plain.state_dict(), **CLOSE)


@pytest.mark.parametrize("how", [ft.convert, ft.optimize])
def test_the_onnx_exporter_records_the_layers(how):
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    model, (example, x), file = randomised(Network()).eval().stem, torch.randn(2, 2, 3, 6, 6), io.BytesIO()
    torch.onnx.export(how(copy.deepcopy(model)), (example,), file, input_names=["x"], dynamo=False)
    assert_close(torch.from_numpy(evaluator(file.getvalue()).run(None, {"x": x.numpy()})[0]), model(x), **CLOSE)


def dual(model, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x))).tangent


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x)


def with_default_device(model, x):
    with torch.device("meta"):
        return model(x)


USES = {
    "vmap": lambda model, x: torch.vmap(model)(x[None]),
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).square().sum())(x),
    "forward mode": dual,
    "batched backward": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "checkpoint": lambda model, x: torch.autograd.grad(
        torch.utils.checkpoint.checkpoint(model, x.requires_grad_(), use_reentrant=False).square().sum(), x
    ),
    "negated view": lambda model, x: model(torch.complex(x, x).conj().imag),
    "autocast": under_autocast,
    "default device": with_default_device,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("how", [ft.convert, ft.optimize])
def test_as_with_pytorchs_own_layers(how, use):
    layers = nn.Conv1d(3, 4, 2), nn.GELU(), nn.MaxPool1d(2), nn.LayerNorm(3), nn.Linear(3, 2)
    model, x = randomised(nn.Sequential(*layers)), torch.randn(2, 3, 7)
    close = {"rtol": 0.05, "atol": 0.1} if use == "autocast" else CLOSE
    assert_close(USES[use](how(copy.deepcopy(model)), x), USES[use](model, x), **close)


@pytest.mark.parametrize("how", [ft.convert, ft.optimize])
def test_a_subclass_sees_pytorchs_functions_and_runs_on_the_kernels(how, operators_run):
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    model, x = nn.Sequential(nn.Conv1d(3, 4, 2), nn.LayerNorm(6)), torch.randn(2, 3, 7).as_subclass(Logged)
    ours = how(copy.deepcopy(model))
    y = ours(x)
    assert type(y) is Logged
    assert {F.conv1d, F.layer_norm} <= set(seen)
    assert_close(y, model(x), **CLOSE)
    assert not {"convolution", "layer_norm"} & operators_run(lambda: ours(x))


@pytest.mark.parametrize("how", [ft.convert, ft.optimize])
def test_other_kinds_of_tensor_run_on_pytorch(how):
    model, rows = nn.Sequential(nn.Linear(4, 3), nn.GELU(), nn.LayerNorm(3)), [torch.randn(2, 4), torch.randn(3, 4)]
    ours = how(copy.deepcopy(model))
    for layout in torch.strided, torch.jagged:
        x = torch.nested.nested_tensor(rows, layout=layout)
        assert_close(ours(x).unbind(), model(x).unbind(), **CLOSE)
    assert_close(ours(rows[0].to_sparse()), model(rows[0]), **CLOSE)
    assert ours.to("meta")(rows[0].to("meta")).shape == (2, 3)
