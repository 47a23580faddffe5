"""A library's model is recorded without Dynamo, and still does what its Python says."""

import copy
import gc
import importlib
import pickle
import weakref

import pytest
from torch_cases import randomised

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
ft = pytest.importorskip("fastnorm.torch")
from language_models import HEADS, IDS, SIZES, TOKENS, decoder  # noqa: E402

nn = torch.nn
CLOSE = {"rtol": 1e-3, "atol": 1e-3}


def assert_same(got, expected, **options):
    def tensors(result):
        return [each for each in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(each)]

    assert type(got) is type(expected)
    torch.testing.assert_close(tensors(got), tensors(expected), **CLOSE | options)


def is_whole(model):
    return ft.report(model).startswith("graph") and "(the model)" in ft.report(model).splitlines()[0]


def built(auto, kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    return randomised(getattr(transformers, auto).from_config(config)).eval()


def text(batch, length, labels=None):
    ids, mask = torch.randint(3, 70, (batch, length)), torch.arange(length) < length - torch.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()} | ({"labels": labels(ids)} if labels else {})


def images(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 4 * length, 4 * length)}


TEXT = SIZES | HEADS | TOKENS
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
ARCHITECTURES = {
    "bert": (
        "AutoModelForSequenceClassification",
        TEXT | {"problem_type": "single_label_classification"},
        lambda *size: text(*size, lambda ids: ids[:, 0] % 2),
    ),
    "deberta-v2": ("AutoModelForTokenClassification", TEXT, lambda *size: text(*size, lambda ids: ids % 2)),
    "convbert": ("AutoModel", TEXT | {"embedding_size": 64}, text),
    "gpt2": ("AutoModelForCausalLM", {"vocab_size": 70, "n_embd": 32, "n_layer": 1, "n_head": 2} | TOKENS, text),
    "bloom": ("AutoModelForCausalLM", {"vocab_size": 70, "n_layer": 1}, text),
    "gemma2": ("AutoModelForCausalLM", TEXT | {"head_dim": 16, "sliding_window": 4}, lambda *size: text(*size, abs)),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"vocab_size": 70, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0},
        lambda *size: text(*size, abs),
    ),
    "resnet": ("AutoModelForImageClassification", STAGES | {"embedding_size": 8}, images),
    "convnext": ("AutoModel", STAGES | {"num_stages": 2}, images),
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
@torch.inference_mode()
def test_an_architecture_runs_whole_at_any_size(kind):
    auto, options, inputs = ARCHITECTURES[kind]
    with torch.inference_mode(False):
        model = built(auto, kind, **options)
    fast = ft.optimize(model)
    for size in (1, 5), (3, 9), (2, 7):
        assert_same(fast(**(given := inputs(*size))), model(**given))
        assert is_whole(fast), ft.report(fast)


def doubled(module, inputs, y):
    return 2 * y


CHANGES = {
    "hook": lambda model: model.model.layers[0].mlp.register_forward_hook(doubled),
    "pre-hook": lambda model: model.lm_head.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "layer": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.Tanh()),
    "forward": lambda model: setattr(model.model.norm, "forward", torch.tanh),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 0),
    "attention": lambda model: model.set_attn_implementation("eager"),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.numpy().fill(0.5),
    "weight": lambda model: model.model.norm.weight.data.mul_(2),
    "new memory": lambda model: setattr(model.model.norm.weight, "data", torch.arange(64.0)),
    "type": lambda model: model.double(),
    "vocabulary": lambda model: model.resize_token_embeddings(40),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_later_change_takes_effect(change):
    fast = ft.optimize(model := decoder())
    fast(IDS)
    for each in fast, model:
        CHANGES[change](each)
    for _ in range(2):
        assert_same(fast(IDS), model(IDS))


@pytest.mark.parametrize("place", ["method", "global", "function", "registry", "every module"])
@torch.no_grad()
def test_a_later_patch_takes_effect(place, monkeypatch, request):
    fast = ft.optimize(model := decoder())
    before, code = fast(IDS).logits, transformers.models.llama.modeling_llama
    if place == "method":
        monkeypatch.setattr(code.LlamaMLP, "forward", lambda self, x: x)
    elif place == "global":
        monkeypatch.setattr(code, "rotate_half", lambda x: x)
    elif place == "function":
        monkeypatch.setattr(torch, "rsqrt", torch.sqrt)
    elif place == "registry":
        monkeypatch.setitem(code.ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", lambda _, q, *a, **k: (q, None))
    else:
        hook = lambda module, inputs, y: 2 * y if isinstance(module, nn.Linear) else y  # noqa: E731
        request.addfinalizer(nn.modules.module.register_module_forward_hook(hook).remove)
    assert not torch.allclose(before, model(IDS).logits, **CLOSE)
    assert_same(fast(IDS), model(IDS))


def test_a_hook_that_a_library_wrote_runs_at_each_call_and_its_removal_is_noticed():
    fast = ft.optimize(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    fast[0].activation_post_process = observer = torch.ao.quantization.MinMaxObserver()
    handle = fast[0].register_forward_hook(
        importlib.import_module("torch.ao.quantization.quantize")._observer_forward_hook
    )
    assert "python     1 x Sequential: a Linear has a hook" in ft.report(fast)
    for scale in 1, 100:
        fast(x := scale * torch.ones(1, 4))
    assert observer.max_val == fast[0](x).max()
    handle.remove()
    for _ in range(4):
        fast(x)
    assert is_whole(fast)


@torch.no_grad()
def test_results_share_memory_as_the_originals_do_and_with_no_other_call():
    model = built("AutoModel", "dinov2", hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    fast, x = ft.optimize(model), torch.randn(2, 3, 28, 28)
    first, second = fast(x), fast(x)
    second.last_hidden_state.zero_()
    assert is_whole(fast) and not second.pooler_output.any()
    assert_same(first, model(x), check_stride=True)


def test_a_result_has_the_layout_of_its_own_input():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU()).requires_grad_(False)
    fast, x = ft.optimize(model), torch.randn(2, 3, 4, 6)
    for given in x.contiguous(memory_format=torch.channels_last), x[..., :3], x, x[:1, :, :1, :1], x.mT:
        assert_same(fast(given), model(given), check_stride=True)


def test_a_model_may_be_given_its_own_tensor():
    model = nn.Sequential(nn.LayerNorm(4), nn.Tanh()).requires_grad_(False)
    model[0].weight.normal_()
    fast, x = ft.optimize(model), nn.Parameter(torch.randn(4), requires_grad=False)
    assert_same([fast(fast[0].weight), fast(x)], [model(model[0].weight), model(x)])


@torch.no_grad()
def test_a_bad_call_raises_the_originals_error_and_leaves_the_cache_whole():
    fast = ft.optimize(model := decoder())
    caches = [each(IDS).past_key_values for each in (fast, model)]
    for ids in IDS[:, :1], IDS[:, 1:2]:
        assert_same(*(each(ids, past_key_values=cache) for each, cache in zip((fast, model), caches, strict=True)))
        for bad, error in (ids + 70, IndexError), (-ids, IndexError), (ids.float(), RuntimeError):
            with pytest.raises(error):
                fast(bad, past_key_values=caches[0])
    assert caches[0].get_seq_length() == 11


def test_a_branch_on_data_is_taken_anew():
    model = randomised(nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2)).eval()
    fast, x = ft.optimize(model), torch.randn(2, 4, 16)
    for hidden in [0, 0, 1, 1], [0, 1, 0, 0], [0, 0, 0, 1]:  # PyTorch gives zeros only for padding at the end
        padding = torch.tensor([[0] * 4, hidden]).bool()
        with torch.no_grad():
            assert_same(fast(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))
        assert is_whole(fast)


@torch.no_grad()
def test_the_generator_moves_on_as_in_the_original():
    sizes = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [3], "num_conv_pos_embeddings": 4}
    model = built("AutoModel", "wav2vec2", **TEXT | sizes)  # it draws a number for each layer, even in inference
    fast, x, draws = ft.optimize(model), torch.randn(1, 20), []
    for each in model, fast, fast:
        torch.manual_seed(1)
        draws.append((each(x), torch.rand(()))[1])
    assert is_whole(fast) and draws[0] == draws[1] == draws[2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_a_model_of_sixteen_bits_is_as_accurate_as_pytorchs(dtype):
    fast = ft.optimize(model := decoder().to(dtype))
    for ids in IDS, IDS[:1, :5]:
        got, own, exact = (each(ids).logits for each in (fast, model, copy.deepcopy(model).double()))
        assert is_whole(fast) and got.dtype == dtype
        assert (got - exact).norm() < 2 * (own - exact).norm()


def test_each_mode_has_its_own_meaning():
    fast, outcomes = ft.optimize(model := decoder()), {}
    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu"):
        for each in fast, model:
            with mode():
                y = each(inputs_embeds=torch.ones(1, 3, 64, requires_grad=True)).logits
            outcomes[each] = y.dtype, y.is_inference(), y.requires_grad
        assert outcomes[fast] == outcomes[model]


@torch.no_grad()
def test_a_copy_goes_its_own_way_and_a_model_is_freed():
    fast = ft.optimize(decoder())
    expected = fast(IDS).logits
    for other in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        assert torch.equal(other(IDS).logits, expected) and is_whole(other)
        other.lm_head.weight.zero_()
        assert not other(IDS).logits.any() and torch.equal(fast(IDS).logits, expected)
    alive = weakref.ref(fast), weakref.ref(fast.model.norm.weight)
    del fast
    gc.collect()
    assert not any(each() is not None for each in alive)


@torch.no_grad()
def test_a_thin_wrapper_stays_python_around_a_whole_model():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.calls = decoder().model, nn.Linear(64, 2), 0

        def forward(self, ids):
            self.calls += 1
            return self.head(self.body(ids).last_hidden_state.mean(1))

    fast = ft.optimize(model := Wrapper())
    assert_same([fast(IDS), fast(IDS)], [model(IDS), model(IDS)])
    verdicts = [line.split(":")[0].split() for line in ft.report(fast).splitlines()[:2]]
    assert fast.calls == 2 and verdicts == [["graph", "1", "x", "LlamaModel"], ["python", "1", "x", "Wrapper"]]


@torch.no_grad()
def test_the_report_follows_the_latest_call():
    fast = ft.optimize(decoder())
    assert ft.report(fast).startswith("planned")
    with fast.model.layers[0].mlp.register_forward_hook(doubled):
        fast(IDS)
    assert "LlamaForCausalLM: a LlamaMLP has a hook" in ft.report(fast)
    assert "graph      1 x LlamaMLP" in ft.report(fast)
    for _ in range(3):
        fast(IDS)
    assert is_whole(fast) and "LlamaMLP" not in ft.report(fast)
