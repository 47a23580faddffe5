"""`load_gguf`, against the models from which the files were written."""

import pickle
import struct

import numpy as np
import pytest

torch = pytest.importorskip("torch")
gguf = pytest.importorskip("gguf")
transformers = pytest.importorskip("transformers")
ft = pytest.importorskip("fastnorm.torch")
from language_models import IDS, decoder, formats  # noqa: E402

assert_close, Type = torch.testing.assert_close, gguf.GGMLQuantizationType
SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}


def tensors_of(model, architecture):
    """As llama.cpp's converter names and arranges them."""
    (arch,) = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(arch, model.config.num_hidden_layers), {}
    for name, weight in model.named_parameters():
        values = weight.numpy() + np.float32(architecture.startswith("gemma") and "norm" in name)
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            values = values.reshape(-1, 2, 8, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 3:
            roles = ["gate", "up"] if "gate" in name else ["down"]
            for role, part in zip(roles, np.split(values, len(roles), 1), strict=True):
                tensors[f"blk.{name.split('.')[2]}.ffn_{role}_exps.weight"] = part.copy()
        else:
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values.squeeze()
    return tensors


def write(path, model, architecture="llama", settings=(), tensors=(), kind=Type.F32, **options):
    """`tensors` adds floats or (blocks, type), or takes one away with None."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_name(model.config.model_type)
    known = {key: getattr(model.config, name, None) for key, name in SETTINGS.items()}
    for key, value in (known | dict(settings)).items():
        if value is not None:
            add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
            add(f"{architecture}.{key}", value)
    writer.add_token_list([*map(str, range(69)), "<|im_end|>"])
    writer.add_token_merges(["1 2", "3 4"])
    writer.add_eos_token_id(2)
    for name, values in (tensors_of(model, architecture.replace("rwkv6", "llama")) | dict(tensors)).items():
        if isinstance(values, np.ndarray):
            values = (gguf.quantize(values, kind), kind) if values.ndim > 1 else (values, Type.F32)
        if values:
            writer.add_tensor(name, values[0], raw_dtype=values[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def source(kind="llama", **options):
    model = decoder(kind, **options)
    for weight in model.parameters():
        if weight.dim() == 1:  # these start as constants
            weight += 0.3 * torch.randn_like(weight)
    return model


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


def trained_on(length):
    return {"original_max_position_embeddings": length}


GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
FACTORS = np.arange(1, 9, dtype=np.float32)
LONG_ROPE = {"short_factor": FACTORS[:4].tolist(), "long_factor": FACTORS[4:].tolist(), "attention_factor": 1.25}
# The architecture, the model's type and options, and the file's further settings and tensors.
FAMILIES = {
    "llama": ("llama", "llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "mistral": ("llama", "mistral", {"sliding_window": None}),
    "mixtral": ("llama", "mixtral", {"num_local_experts": 4}, {"rope.freq_base": 1e6}),
    "qwen2 with yarn": (
        "qwen2",
        "qwen2",
        rope("yarn", factor=4.0, **trained_on(8192)),
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 8192},
    ),
    "qwen3": ("qwen3", "qwen3", {"head_dim": 32}),
    "qwen2moe": (
        "qwen2moe",
        "qwen2_moe",
        EXPERTS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 48},
    ),
    "qwen3moe": ("qwen3moe", "qwen3_moe", EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True}),
    "gemma": ("gemma", "gemma", {"head_dim": 32}),
    "gemma2": ("gemma2", "gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "attn_implementation": "eager"}),
    "gemma3": (
        "gemma3",
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    ),
    "phi3": ("phi3", "phi3", {"sliding_window": 4}),
    "phi3 with long rope": (
        "phi3",
        "phi3",
        rope("longrope", partial_rotary_factor=0.5, **LONG_ROPE) | trained_on(6),
        {"rope.dimension_count": 8, "rope.scaling.attn_factor": 1.25, "rope.scaling.original_context_length": 6},
        {"rope_factors_short.weight": FACTORS[:4], "rope_factors_long.weight": FACTORS[4:]},
    ),
}


def assert_same_logits(fast, model, tolerance=1e-4):
    for ids in IDS, IDS[:, :5]:
        got, expected = fast(ids).logits, model(ids).logits
        assert (got - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_the_model_that_was_written(family, tmp_path):
    architecture, kind, options, *rest = FAMILIES[family]
    model = source(kind, **options)
    fast = ft.load_gguf(write(tmp_path / "model.gguf", model, architecture, *rest))
    assert isinstance(fast, type(model))
    assert [name for name, _ in fast.named_parameters()] == [name for name, _ in model.named_parameters()]
    assert_close(fast.state_dict(), model.state_dict())
    assert_same_logits(fast, model)
    assert ft.report(fast).startswith("graph")


@pytest.mark.parametrize("kind", ["llama3", "longrope"])
def test_a_tensor_of_factors_scales_the_frequencies(kind, tmp_path):
    llama_3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | trained_on(8192)
    plain, options = source(), llama_3 if kind == "llama3" else {"short_factor": [3.0] * 8, "long_factor": [3.0] * 8}
    model = source(**rope(kind, **options))
    factors = (plain.model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq).numpy()
    fast = ft.load_gguf(write(tmp_path / "model.gguf", model, tensors={"rope_freqs.weight": factors}))
    assert fast.config.rope_parameters["rope_type"] == kind
    assert_close(fast.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq, rtol=1e-5, atol=0)
    assert_same_logits(fast, model)


def test_each_type_keeps_its_values_and_its_size(rng, tmp_path):
    model = source(hidden_size=256, intermediate_size=256, num_attention_heads=16)
    plain = tensors_of(model, "llama")
    types = {"token_embd": "Q5_0", "attn_k": "Q8_0", "attn_v": "BF16", "attn_output": "F16", "ffn_up": "TQ2_0"}
    blocks = rng.integers(0, 256, (256, 144), np.uint8)
    blocks[:, :4] = np.float16([0.001, 0.002]).view(np.uint8)
    tensors = {"blk.0.attn_q.weight": (blocks, Type.Q4_K)}
    for role, kind in types.items():
        (name,) = (each for each in plain if f"{role}." in each)
        tensors[name] = gguf.quantize(plain[name], Type[kind]), Type[kind]
    fast = pickle.loads(pickle.dumps(ft.load_gguf(str(write(tmp_path / "model.gguf", model, tensors=tensors)))))
    pytest.importorskip("accelerate")  # which transformers needs to read the file itself
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf", dtype=torch.float32)
    assert_close(fast.state_dict(), theirs.state_dict(), rtol=1e-6, atol=1e-7)
    quantized = {name: format for name, format in formats(fast).items() if format}
    assert quantized == {"embed_tokens": "q5_0", "q_proj": "q4_k", "k_proj": "q8_0"}
    attention = fast.model.layers[0].self_attn
    assert [each.weight.store.packed().dtype.name for each in (attention.v_proj, attention.o_proj)] == [
        "bfloat16",
        "float16",
    ]
    assert "Linear: packed, dequantised from TQ2_0 (model.layers.0.mlp.up_proj)" in ft.report(fast)


def test_quantised_experts_in_a_split_file(tmp_path):
    model = source("mixtral", num_local_experts=4)
    router = {"blk.0.ffn_gate_inp.weight": (model.model.layers[0].mlp.gate.weight.numpy(), Type.F32)}
    write(tmp_path / "model.gguf", model, "llama", {"rope.freq_base": 1e6}, router, Type.Q8_0, split_max_tensors=5)
    first, second, *_ = sorted(tmp_path.iterdir())
    fast = ft.load_gguf(first)
    assert formats(fast)["gate_up_proj"] == "q8_0"
    assert_close(fast.state_dict(), model.state_dict(), rtol=0, atol=0.005)
    with pytest.raises(ValueError, match="parts, expected the first"):
        ft.load_gguf(second)


def test_it_generates_and_stops_at_the_end_of_a_turn(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    model = source()
    fast = ft.load_gguf(write(tmp_path / "model.gguf", model))
    assert fast.generation_config.eos_token_id == [2, 69]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in range(70)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    model.generation_config.eos_token_id = [2, 69]
    ours, theirs = (transformers.pipeline("text-generation", each, tokenizer=tokenizer) for each in (fast, model))
    assert ours("5 6 7", max_new_tokens=8, do_sample=False) == theirs("5 6 7", max_new_tokens=8, do_sample=False)


ONES = np.ones((64, 64), np.float32)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": "rwkv6"}, "architecture is 'rwkv6', expected one of"),
        ({"settings": {"block_count": None}}, r"llama\.block_count is None"),
        ({"settings": {"block_count": 1 << 30}}, "tensors for 1073741824 layers"),
        ({"settings": {"feed_forward_length": 64}}, r"ffn_gate.weight has the shape \(96, 64\)"),
        ({"settings": {"attention.head_count": 5}}, "settings make no model"),
        ({"settings": {"rope.scaling.type": "new", "rope.scaling.factor": 2.0}}, "scaling is 'new'"),
        ({"tensors": {"blk.0.attn_v.weight": None}}, "lacks the tensor blk.0.attn_v.weight"),
        ({"tensors": {"blk.0.new.weight": ONES}}, "blk.0.new.weight, for which"),
        ({"tensors": {"blk.0.attn_q.weight": (ONES.astype(np.int8), Type.I8)}}, "attn_q.weight has the type I8"),
        ({"tensors": {"blk.0.attn_q.weight": (np.full((64, 68), 255, np.uint8), Type.Q8_0)}}, "attn_q.*not finite"),
    ],
)
def test_a_file_that_makes_no_model_names_the_cause(options, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"model\.gguf.*{cause}"):
        ft.load_gguf(write(tmp_path / "model.gguf", source(), **options))


def test_a_damaged_file_names_the_cause(tmp_path):
    data = (path := write(tmp_path / "model.gguf", source())).read_bytes()
    rank = data.index(b"blk.0.attn_q.weight") + len("blk.0.attn_q.weight")

    def with_number(at, number):
        return data[:at] + struct.pack("<I", number) + data[at + 4 :]

    for damaged, cause in [
        (b"", "magic"),
        (b"<html>" + data, "magic"),
        (with_number(4, 9), "version 9"),
        (data[:200], "ends within its header"),
        (with_number(28, 1 << 30), "ends within its header"),
        (data[:-100], "output.weight ends at byte.*truncated"),
        (with_number(rank, 9), "9 axes"),
        (with_number(rank + 20, 200), "unknown type 200"),
        (with_number(rank + 24, 32), "overlaps"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=cause):
            ft.load_gguf(path)
