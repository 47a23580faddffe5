"""An optimised model's weights are what they seem: reading keeps nothing, and every write takes effect."""

import copy
import ctypes
import functools
import io
import os
import pickle
import re
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
from torch_cases import randomised

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastnorm.torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close

pytestmark = pytest.mark.usefixtures("kernels_at_every_size")
CLOSE = {"rtol": 1e-3, "atol": 1e-4}
EXACT = {"rtol": 0, "atol": 0}


class Network(nn.Module):
    """It has each kind of packed weight, and a folded batch norm."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.dense, self.attention = nn.Linear(16, 8), nn.MultiheadAttention(8, 2)
        self.own = Own()

    def forward(self, x):
        y = self.dense(self.stem(x).flatten(2))
        return self.own(self.attention(y, y.tanh(), y, need_weights=False)[0].flatten(0, 1))


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8, 6)), nn.Parameter(torch.randn(6))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight).relu()


def pair():
    """The optimised model has run, so it has packed and folded all that it will."""
    model, x = randomised(Network()).eval().requires_grad_(False), torch.randn(2, 3, 6, 6)
    fast = ft.optimize(model)
    fast(x)
    return model, fast, x


def tensors(model):
    return [each for each in model.state_dict(keep_vars=True).values() if each.is_floating_point()]


def through_the_address(weight):
    (ctypes.c_float * 1).from_address(weight.data_ptr())[0] = 3


def adding_to_the_data(weight):
    weight.data += 0.25


def in_inference_mode(weight):
    with torch.inference_mode():
        weight.contiguous().to("cpu").reshape(-1)[::2].mul_(2)


WRITES = {
    "in place": lambda weight: weight.mul_(1.5),
    "out": lambda weight: torch.add(weight, 0.5, out=weight),
    "item": lambda weight: weight.__setitem__(0, 0.5),
    "view": lambda weight: weight.view(-1)[::2].fill_(0.5),
    "transpose": lambda weight: weight.transpose(0, -1)[0].fill_(0.5),
    "detached": lambda weight: weight.detach().add_(0.25),
    "data": lambda weight: weight.data.add_(0.25),
    "data +=": adding_to_the_data,
    "data =": lambda weight: setattr(weight, "data", weight + 0.25),
    "data = an array": lambda weight: setattr(weight, "data", torch.from_numpy(weight.numpy() + 0.25)),
    "numpy": lambda weight: weight.numpy().__imul__(1.5),
    "asarray": lambda weight: np.asarray(weight).__imul__(1.5),
    "dlpack": lambda weight: torch.from_dlpack(weight).mul_(1.5),
    "address": through_the_address,
    "storage": lambda weight: weight.untyped_storage().copy_((weight + 0.25).untyped_storage()),
    "foreach": lambda weight: torch._foreach_mul_([weight], 1.5),
    "init": lambda weight: nn.init.constant_(weight, 0.1),
    "apply_": lambda weight: weight.apply_(abs),
    "shared memory": lambda weight: weight.share_memory_().mul_(1.5),
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_any_tensor_takes_effect(write):
    model, fast, x = pair()
    for plain, ours in zip(tensors(model), tensors(fast), strict=True):
        for weight in plain, ours:
            WRITES[write](weight)
        assert_close(fast(x), model(x), **CLOSE)
    assert_close(fast.state_dict(), model.state_dict(), **EXACT)


def assigned(weight):
    weight.data = values = weight.clone()
    return values


@pytest.mark.parametrize(
    "alias", [lambda w: w.data, lambda w: w.detach(), lambda w: w.numpy(), lambda w: w[1:], assigned]
)
def test_an_alias_stays_one_across_calls(alias):
    model, fast, x = pair()
    aliases = [alias(weight) for each in (model, fast) for weight in tensors(each)]
    for _ in range(2):
        assert_close(fast(x), model(x), **CLOSE)
        for each in aliases:
            each *= 1.25
    aliases.clear()
    assert_close(fast(x), model(x), **CLOSE)


def test_a_change_of_shape_in_place_is_refused_whole():
    model, fast, x = pair()
    with pytest.raises(RuntimeError, match="packed weight"):
        fast.dense.weight.t_()
    assert_close(fast(x), model(x), **CLOSE)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_a_state_dict(assign):
    (_, fast, x), (other, fast_other, _) = pair(), pair()
    for source in other, fast_other:
        loaded = copy.deepcopy(fast)
        loaded(x)
        loaded.load_state_dict(source.state_dict(), assign=assign)
        assert_close(loaded(x), other(x), **CLOSE)


def test_functional_call_uses_its_weights_and_leaves_the_model_alone():
    (model, fast, x), (other, _, _) = pair(), pair()
    for _ in range(6):
        assert_close(torch.func.functional_call(fast, copy.deepcopy(other.state_dict()), x), other(x), **CLOSE)
        assert_close(fast(x), model(x), **CLOSE)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_training_and_then_inferring(options):
    model, fast, x = pair()
    for each in model, fast:
        optimiser = torch.optim.SGD(each.train().requires_grad_().parameters(), 0.01, momentum=0.5, **options)
        for _ in range(2):
            optimiser.zero_grad()
            each(x).square().mean().backward()
            optimiser.step()
    assert_close(fast.state_dict(), model.state_dict(), **CLOSE)
    with torch.no_grad():
        assert_close(fast.eval()(x), model.eval()(x), **CLOSE)


def test_each_parameter_can_be_unfrozen_alone():
    model, fast, x = pair()
    for weights in zip(model.parameters(), fast.parameters(), strict=True):
        losses = [
            each(x).sum()
            for each, weight in zip((model, fast), weights, strict=True)
            if weight.requires_grad_() is weight
        ]
        assert_close(*map(torch.autograd.grad, losses, weights), **CLOSE)
        for weight in weights:
            weight.requires_grad_(False)


def llama(**options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.3, **options)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_an_adapter(safe_merge):
    peft, tokens = pytest.importorskip("peft"), torch.randint(50, (2, 6))
    tuned = peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    merged = ft.optimize(tuned).merge_and_unload(safe_merge=safe_merge)
    assert_close(merged(tokens).logits, tuned(tokens).logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_names_shapes_and_ties_are_the_originals(quantize, tmp_path):
    model, tokens = llama(tie_word_embeddings=True), torch.randint(50, (2, 6))
    fast = pickle.loads(pickle.dumps(copy.deepcopy(ft.optimize(model, quantize=quantize)))).to("cpu")
    first, second = ([(name, p.shape, p.dtype) for name, p in each.named_parameters()] for each in (fast, model))
    assert first == second
    assert fast.lm_head.weight is fast.model.embed_tokens.weight
    assert_close(fast.model.embed_tokens(tokens), fast.lm_head.weight.clone()[tokens], **EXACT)
    fast.lm_head.weight[3] = 1
    assert fast.model.embed_tokens(torch.tensor(3)).tolist() == [1] * 32
    fast.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path).state_dict(), fast.state_dict(), **EXACT)


def under_autocast(model, x):
    with torch.autocast("cpu"):
        model(x)


READS = {
    "state dict": lambda model, x: torch.save(model.state_dict(), io.BytesIO()),
    "addresses of a state dict": lambda model, x: [each.data_ptr() for each in model.state_dict().values()],
    "arithmetic": lambda model, x: torch.equal(model.weight, model.weight * 2),
    "printing": lambda model, x: repr(model.weight),
    "views": lambda model, x: (model.weight[0], model.weight.data, model.weight.numpy()),
    "a call beside a view": lambda model, x: (model.weight[0], model(x)),
    "to": lambda model, x: model.to("cpu", torch.float32).weight.to(torch.float64),
    "autocast": under_autocast,
    "gradient": lambda model, x: model(x.clone().requires_grad_()).sum().backward(),
}


@pytest.mark.parametrize("read", READS)
def test_reading_keeps_no_unpacked_copy_and_changes_no_bit(read):
    model, x = ft.optimize(nn.Linear(256, 256), quantize="q4_0"), torch.randn(2, 256)
    before, version = model(x), model.weight.store.version
    READS[read](copy.deepcopy(model), x)  # imports and compiles
    tracemalloc.start()
    try:
        READS[read](model, x)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < model.weight.nbytes / 4
    assert_close(model(x), before, **EXACT)
    assert model.weight.store.version == version


def test_a_state_dict_opens_as_plain_tensors():
    (model, fast, _), file = pair(), io.BytesIO()
    torch.save(fast.state_dict(), file)
    file.seek(0)
    assert_close(torch.load(file, weights_only=True), model.state_dict(), **EXACT)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_anybodys_product_reaches_the_packed_kernel(mode):
    layer, x = ft.optimize(nn.Linear(64, 8, bias=False), quantize="q8_0"), torch.randn(3, 64)
    expected, weight = layer(x), layer.weight
    assert not torch.equal(expected, F.linear(x, weight.clone()))  # the kernel rounds its input
    with mode():
        x.requires_grad_(torch.is_grad_enabled())
        for y in layer(x), F.linear(x, weight), x @ weight.T, torch.addmm(torch.zeros(8), x, weight.t()):
            assert_close(y, expected, **EXACT)


def test_a_quantised_weight_keeps_a_change_smaller_than_its_step():
    layer, x = ft.optimize(nn.Linear(64, 8), quantize="q4_0"), torch.randn(3, 64)
    layer.weight.mul_(2)
    assert "packed as q4_0" in ft.report(layer)
    expected = layer.weight + 1e-3
    layer.weight.add_(1e-3)
    assert_close(layer(x), F.linear(x, expected, layer.bias))
    assert_close(layer.weight, expected, **EXACT)


def test_a_quantised_weight_stays_so_in_a_narrower_type():
    layer, x = ft.optimize(nn.Linear(64, 8), quantize="q8_0"), torch.randn(3, 64)
    expected = layer(x)
    assert_close(layer.half()(x.half()), expected.half(), rtol=0, atol=0.02)
    assert "packed as q8_0" in ft.report(layer)


def formats(model):
    packed = ((name, getattr(weight, "store", None)) for name, weight in model.named_parameters(remove_duplicate=False))
    return {name.removesuffix(".weight"): store.packed().quantize for name, store in packed if store}


@pytest.mark.parametrize("quantize", ["int8", "q4_0"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_logits_keep_eight_bits_and_gpt2s_layers_are_quantised(quantize, is_tied):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, tie_word_embeddings=is_tied)
    chosen = formats(ft.optimize(transformers.GPT2LMHeadModel(config), quantize=quantize))
    assert chosen["lm_head"] == "q8_0"
    assert [format for name, format in chosen.items() if ".h." in name] == [quantize] * 4


@pytest.mark.parametrize("outputs", [40, 48])
def test_the_logits_of_ones_own_model_keep_eight_bits(outputs):
    model = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 40), nn.Linear(40, outputs))
    assert formats(ft.optimize(model, quantize="q4_0")) == {"1": "q4_0", "2": "q8_0"}


def test_patterns_choose_the_formats():
    patterns = {"*.out_proj": None, "attention": "int8", "own.weight": "q8_0", "*.weight": "q4_0"}
    model = Network()
    del model.stem
    expected = {"dense": "q4_0", "attention.in_proj_weight": "int8", "attention.out_proj": None, "own": "q8_0"}
    assert formats(fast := ft.optimize(model, quantize=patterns)) == expected
    assert formats(ft.optimize(fast, quantize={"own": "q4_0"})) == dict.fromkeys(expected) | {"own": "q4_0"}
    with pytest.raises(ValueError, match="lm_head"):
        ft.optimize(model, quantize={"lm_head": None, "*": "q4_0"})
    with pytest.raises(ValueError, match="int4"):
        ft.optimize(model, quantize={"*": None, "own": "int4"})


@pytest.mark.parametrize("size", [1e-6, 1e-12, 1e8, 1e34])
def test_weights_beyond_a_formats_range_keep_their_digits(size):
    layer, x = nn.Linear(64, 8, bias=False), torch.randn(5, 64)
    nn.init.uniform_(layer.weight, -size, size)
    assert_close(ft.optimize(layer, quantize="q8_0")(x) / size, layer(x) / size, rtol=0, atol=0.2)


def with_a_default(model):
    return lambda x, layer=model.norm: layer(x)


def over_a_list(model):
    layers = [model.norm]
    return lambda x: 2 * layers[0](x)


def recursive(model):
    def branch(x, depth=1):
        return branch(x, depth - 1) if depth else model.norm(x)

    return branch


def over_a_global(model):
    return eval("lambda x: identity(model.norm(x))", {"model": model, "identity": torch.clone})


def hooked(model):
    model.dense.register_forward_hook(lambda module, inputs, y: model.norm(y))
    return torch.clone


def in_a_container(model):
    model.table = {"steps": (lambda x: 2 * model.norm(x),)}
    return functools.partial(lambda table, x: table["steps"][0](x), model.table)


BRANCHES = {
    "lambda": lambda model: lambda x: 2 * model.norm(x),
    "bound method": lambda model: model.norm.forward,
    "bound closure": lambda model: (lambda self, x: model.norm(x)).__get__(model),
    "partial": lambda model: functools.partial(lambda scale, x: model.norm(x) * scale, 2),
    "decorated": lambda model: torch.no_grad()(model.norm.forward),
    "tensor's method": lambda model: model.norm.running_var.mul,
    "weak": lambda model: functools.partial(lambda reference, x: reference().norm(x), weakref.ref(model)),
    "default": with_a_default,
    "list": over_a_list,
    "recursive": recursive,
    "global": over_a_global,
    "hook": hooked,
    "container": in_a_container,
}


class Branched(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.dense, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.branch = make(self)

    def forward(self, x):
        return self.branch(self.dense(x))


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_function_that_refers_to_the_model_gets_the_copy(branch):
    model, x = Branched(BRANCHES[branch]), torch.randn(3, 4)
    state, fast = copy.deepcopy(model.state_dict()), ft.optimize(model)
    y = fast(x)
    assert_close(model.state_dict(), state, **EXACT)
    assert_close(y, model.eval()(x), **CLOSE)
    model.norm.running_var.mul_(4)
    assert_close(fast(x), y, **EXACT)


def test_a_hook_still_fills_its_owners_list():
    model, seen = nn.Sequential(nn.Linear(4, 4)), []
    model[0].register_forward_hook(lambda module, inputs, y: seen.append(module is model[0]))
    ft.optimize(model)(torch.randn(3, 4))
    assert seen == [True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("how", [ft.convert, ft.optimize])
def test_a_torchscript_child_runs_as_it_is(how):
    script = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(3, 4)
    later = how(copy.deepcopy(model)).append(script)
    model.append(script)
    assert_close([how(copy.deepcopy(model))(x), later(x), how(script)(x)], [model(x), model(x), script(x)], **CLOSE)


@pytest.mark.skipif(not os.access("/proc/self/pagemap", os.R_OK), reason="needs Linux's page map")
@pytest.mark.parametrize("is_written", [False, True])
def test_packing_in_place_lets_go_of_a_mapped_checkpoint_but_not_of_a_change(is_written, tmp_path):
    layer, path = nn.Linear(512, 512), tmp_path / "checkpoint.pt"
    torch.save(expected := copy.deepcopy(layer.state_dict()), path)
    layer.load_state_dict(mapped := torch.load(path, mmap=True), assign=True)
    if is_written:
        expected["weight"][200] = mapped["weight"][200] = 7
    ft.optimize(layer, inplace=True)
    resident_kib = re.search(r"Rss: +(\d+)", Path("/proc/self/smaps").read_text().split(str(path))[1])[1]
    assert (int(resident_kib) < 512) != is_written
    assert_close((mapped, layer.state_dict()), (expected, expected), **EXACT)
