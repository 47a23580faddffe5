"""`convert` and `optimize` change a model's speed and nothing else."""

import copy
import io
import pickle

import pytest
from torch_cases import randomised

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastnorm.torch")
prune = pytest.importorskip("torch.nn.utils.prune")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close

pytestmark = pytest.mark.usefixtures("kernels_at_every_size")
both = pytest.mark.parametrize("how", [ft.convert, ft.optimize])
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def network():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    more = nn.InstanceNorm2d(8, affine=True), nn.Flatten(2), nn.LayerNorm(9), nn.Linear(9, 4), nn.GELU()
    return randomised(nn.Sequential(*layers, *more))


def images(count=2):
    return torch.randn(count, 3, 6, 6)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_convert_trains_as_before(momentum, operators_run):
    plain, x, calls = network(), images(4), []
    plain[1].momentum = momentum
    ours = copy.deepcopy(plain)
    optimisers = [torch.optim.SGD(model.parameters(), 0.1) for model in (plain, ours)]
    ours[0].register_forward_hook(lambda *_: calls.append(None))
    assert ft.convert(ours) is ours
    for model, optimiser in zip((plain, ours), optimisers, strict=True):
        for _ in range(3):
            optimiser.zero_grad()
            model(x).square().mean().backward()
            optimiser.step()
    assert len(calls) == 3
    assert_close(ours.state_dict(), plain.state_dict(), **CLOSE)
    assert_close(ours.eval()(x), plain.eval()(x), **CLOSE)
    theirs = {"convolution", "batch_norm", "max_pool2d", "instance_norm", "layer_norm", "linear", "gelu"}
    assert theirs <= operators_run(lambda: plain(x))
    assert not theirs & operators_run(lambda: ours(x).sum().backward())


def test_a_frozen_weight_keeps_no_input():
    layer, x = ft.Linear(4, 3).requires_grad_(False), torch.randn(2, 4, requires_grad=True)
    given = x.clone()
    y = layer(given)
    given.zero_()
    assert_close(torch.autograd.grad(y.sum(), x)[0], layer.weight.sum(0).expand(2, 4))


def test_optimize_is_a_copy_for_any_batch():
    model = network()
    frozen, inputs = ft.optimize(model), [images(count) for count in (1, 5)]
    assert model.training
    assert type(model[0]) is nn.Conv2d
    expected = [model.eval()(x) for x in inputs]
    for weight in model.parameters():
        nn.init.zeros_(weight)
    assert_close([frozen(x) for x in inputs], expected, **CLOSE)
    assert frozen[:4](images(0)).shape == (0, 8, 3, 3)


def test_an_optimised_model_shows_its_weights_and_changes_type():
    model, x = network().eval(), images()
    frozen = ft.optimize(model)
    assert_close(dict(frozen.state_dict()), dict(model.state_dict()), rtol=0, atol=0)
    assert_close(ft.optimize(frozen)(x), model(x), **CLOSE)
    assert frozen.double()[7].weight.dtype == torch.float64
    assert_close(frozen(x.double()), model(x).double(), **CLOSE)


@pytest.mark.parametrize(("quantize", "error"), [("int8", 0.03), ("q8_0", 0.03), ("q4_0", 0.2)])
def test_quantised_layers(quantize, error):
    model, x = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)), torch.randn(5, 64)
    frozen = ft.optimize(model, quantize=quantize)
    assert 1e-4 < (frozen(x) - model(x)).norm() / model(x).norm() < error
    assert len(pickle.dumps(frozen)) < len(pickle.dumps(model)) / 2.5
    assert f"packed as {quantize}" in ft.report(frozen)


def test_weights_of_sixteen_bit_values_are_packed_as_such():
    model, x = nn.Linear(64, 256).bfloat16().float(), torch.randn(5, 64)
    frozen = ft.optimize(model)
    assert len(pickle.dumps(frozen)) < len(pickle.dumps(model)) * 0.6
    assert_close(frozen(x), model(x))


def test_bad_arguments():
    with pytest.raises(ValueError, match="int4"):
        ft.optimize(nn.ReLU(), quantize="int4")
    for function in ft.convert, ft.optimize, ft.report:
        with pytest.raises(TypeError, match=r"dict.*Module"):
            function({})


@both
def test_bad_input_fails_as_in_pytorch(how):
    for x in torch.randn(2, 4, 6, 6), torch.randn(2, 3, 8, 8), torch.randn(3):
        with pytest.raises(RuntimeError):
            how(network().eval())(x)


@both
def test_the_whole_model_copies_and_saves(how):
    model, x, file = how(network().eval()), images(), io.BytesIO()
    expected = model(x)
    torch.save(copy.deepcopy(model), file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert_close(loaded(x), expected, rtol=0, atol=0)
    assert ft.report(loaded) == ft.report(model)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Standardised(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


class Mirrored(nn.Linear):
    def __init__(self):
        nn.Module.__init__(self)
        self.half_weight, self.bias = nn.Parameter(torch.randn(3, 6)), None

    @property
    def weight(self):
        return torch.cat([self.half_weight, -self.half_weight])


def with_a_buffer_for_a_weight():
    layer = nn.Linear(6, 6)
    del layer.weight
    layer.weight = nn.Buffer(torch.randn(6, 6))
    return layer


def patched():
    layer = nn.Linear(6, 6)
    layer.forward = torch.tanh
    return layer


LEFT = {
    "own forward": [lambda: Doubled(6, 6), lambda: Standardised(4, 4, 1), patched],
    "parametrised": [
        Mirrored,
        with_a_buffer_for_a_weight,
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
        lambda: prune.l1_unstructured(nn.Linear(6, 6), "weight", 0.5),
    ],
    "'reflect'": [lambda: nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect")],
    "no faster kernel": [nn.Tanh],
}


@both
@pytest.mark.parametrize(("reason", "make"), [(reason, make) for reason in LEFT for make in LEFT[reason]])
def test_what_is_left_on_pytorch_and_why(how, reason, make):
    model, x = nn.Sequential(make(), nn.ReLU()), torch.randn(2, 4, 6)
    kind, expected = type(model[0]).__name__, model(x)
    ours = how(model)
    assert_close(ours(x), expected, **CLOSE)
    lines = ft.report(ours).splitlines()
    is_named = any(line.startswith("left") and kind in line and reason in line for line in lines)
    assert is_named or (how is ft.optimize and lines[0].startswith("graph"))


class Zeroed(nn.Linear):
    def reset_parameters(self):
        nn.init.zeros_(self.weight)
        nn.init.ones_(self.bias)


@both
def test_a_subclass_that_computes_the_same_is_served(how, operators_run):
    layer = pickle.loads(pickle.dumps(how(Zeroed(3, 2))))
    assert isinstance(layer, Zeroed)
    assert layer(torch.randn(3)).tolist() == [1, 1]
    assert "linear" not in operators_run(lambda: layer(torch.randn(3)))


@both
def test_a_lazy_layer_stays_lazy(how):
    x = torch.randn(2, 6)
    assert_close(how(nn.LazyBatchNorm1d().eval())(x), nn.BatchNorm1d(6).eval()(x))


@both
def test_a_replica_as_data_parallel_makes_them(how):
    layer, x = how(nn.Linear(6, 6)), torch.randn(2, 6)
    replica = layer._replicate_for_data_parallel()
    for name, weight in layer.named_parameters():
        setattr(replica, name, weight.clone())
    assert_close(replica(x), layer(x))


def test_a_packed_linear_layer_takes_another_weight():
    frozen, x = ft.optimize(nn.Sequential(nn.Linear(6, 6), nn.ReLU())), torch.randn(2, 6)
    frozen(x)
    frozen[0].weight, frozen[0].bias = nn.Parameter(torch.eye(6)), None
    assert_close(frozen(x), x.relu())


def test_a_converted_layer_may_be_pruned_or_parametrised():
    x = torch.randn(2, 6)
    for change in nn.utils.parametrizations.orthogonal, lambda layer: prune.l1_unstructured(layer, "weight", 0.5):
        layer = change(ft.convert(nn.Linear(6, 6)))
        assert_close(layer(x), F.linear(x, layer.weight, layer.bias))


@both
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("masks", ["none", "padding", "both", "causal", "each head"])
@pytest.mark.parametrize("width", [None, 8, 5], ids=["self", "cross", "narrow keys"])
def test_multihead_attention(how, batch_first, masks, width, operators_run):
    model = randomised(nn.MultiheadAttention(8, 2, kdim=width, vdim=width, batch_first=batch_first)).eval()
    leading = (3, 4) if batch_first else (4, 3)
    query = torch.randn(*leading, 8)
    key = query if width is None else torch.randn(*leading, width)
    padding, later = torch.arange(4) > torch.tensor([[1], [3], [2]]), torch.ones(4, 4, dtype=torch.bool).triu(1)
    options = {
        "none": {},
        "padding": {"key_padding_mask": padding},
        "both": {"key_padding_mask": padding, "attn_mask": later, "is_causal": True},
        "causal": {"attn_mask": later, "is_causal": True},
        "each head": {"attn_mask": torch.randn(6, 4, 4)},
    }[masks]
    ours = how(copy.deepcopy(model))
    for need_weights in False, True:
        assert_close(*(m(query, key, key, need_weights=need_weights, **options) for m in (ours, model)), **CLOSE)
    run = operators_run(lambda: ours(query, key, key, need_weights=False, **options))
    assert not {"linear", "scaled_dot_product_attention"} & run


@both
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.filterwarnings("ignore:.*nested.tensor")
def test_a_transformer(how, norm_first, is_padded):
    model = randomised(
        nn.Transformer(8, 2, 2, 1, 16, activation="gelu", batch_first=True, norm_first=norm_first)
    ).eval()
    padding = torch.arange(5) > torch.tensor([[2], [4]]) if is_padded else None
    inputs = torch.randn(2, 5, 8), torch.randn(2, 3, 8)
    options = {"src_key_padding_mask": padding, "tgt_mask": model.generate_square_subsequent_mask(3)}
    with torch.no_grad():
        assert_close(how(copy.deepcopy(model))(*inputs, **options), model(*inputs, **options), **CLOSE)


TINY = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
LANGUAGE_MODELS = {
    "LlamaForCausalLM": ({"num_key_value_heads": 2, "tie_word_embeddings": True}, "rms_norm"),
    "GPT2LMHeadModel": ({}, "gelu"),
    "BertForMaskedLM": ({}, "attention"),
}


def from_transformers(name):
    kind = getattr(pytest.importorskip("transformers"), name)
    return randomised(kind(kind.config_class(**TINY, **LANGUAGE_MODELS[name][0], initializer_range=0.3))).eval()


@both
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_models_of_transformers(how, name, operators_run):
    model, tokens = from_transformers(name), torch.randint(3, 50, (2, 6))
    ours = pickle.loads(pickle.dumps(how(copy.deepcopy(model))))
    assert (LANGUAGE_MODELS[name][1] if how is ft.convert else "one graph") in ft.report(ours)
    assert (ours.config._attn_implementation, ours.dtype) == ("sdpa", torch.float32)
    for mask in None, (torch.arange(6) >= torch.tensor([[0], [2]])).long():
        results = [m(tokens, attention_mask=mask, output_hidden_states=True) for m in (ours, model)]
        assert_close(*([each[:, 2:] for each in (y.logits, *y.hidden_states)] for y in results), rtol=1e-3, atol=1e-3)
        if model.can_generate():
            options = {"attention_mask": mask, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
            assert torch.equal(ours.generate(tokens, **options), model.generate(tokens, **options))
    ours(tokens)
    assert not {"linear", "scaled_dot_product_attention", "rsqrt", "tanh"} & operators_run(lambda: ours(tokens))
    for each in ours, model:
        each.set_attn_implementation("eager")
    assert_close(*(m(tokens, output_attentions=True).attentions for m in (ours, model)), **CLOSE)


def test_a_language_model_gets_the_same_gradients():
    plain, tokens = from_transformers("LlamaForCausalLM").train(), torch.randint(3, 50, (2, 6))
    ours = ft.convert(copy.deepcopy(plain))
    ours.gradient_checkpointing_enable()
    for model in plain, ours:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in plain.parameters()], **CLOSE)
