"""A GGUF file's settings as those of `transformers`. What a file leaves unsaid is as llama.cpp takes it."""

import math
from typing import Any, cast

import numpy as np
import transformers
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING

from fastnorm.torch._gguf.file import TOKENS, GgufFile

_MODEL_TYPES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2", "phi3")}
_MODEL_TYPES |= {"gemma3": "gemma3_text", "qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe"}
# The tables of `transformers` name most keys alike for all these, though each leaves out some that matter.
_NAMES = {key: name for key, name in cast(Any, GGUF_CONFIG_MAPPING)["gemma2"].items() if name} | {
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_REQUIRED = "block_count", "embedding_length", "attention.head_count"
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # that size scales its queries in another way
_ENDS_OF_TURNS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"}
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}

ROTATION_TENSORS = _FACTORS, _SHORT, _LONG = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)


def _model_type(file: GgufFile) -> str:
    if file.architecture not in _MODEL_TYPES:
        raise ValueError(f"its architecture is {file.architecture!r}, expected one of {sorted(_MODEL_TYPES)}")
    if file.architecture == "llama" and file.setting("expert_count"):
        return "mixtral"
    is_mistral = file.architecture == "llama" and "mistral" in str(file.entries.get("general.name")).lower()
    return "mistral" if is_mistral else _MODEL_TYPES[file.architecture]


def _numbers(file: GgufFile) -> dict[str, Any]:
    given = {key: value for key in _NAMES if (value := file.setting(key)) is not None}
    for key in *_REQUIRED, *given:
        value = file.setting(key)
        if type(value) not in (int, float) or not 0 <= value < math.inf or (key in _REQUIRED and not value):
            raise ValueError(f"{file.architecture}.{key} is {value!r}, expected a positive number")
    if given["block_count"] > len(file.tensors):
        raise ValueError(f"it has {len(file.tensors)} tensors for {given['block_count']} layers")
    return {_NAMES[key]: value for key, value in given.items() if value}


def _frequency_factors(factors: np.ndarray, theta: float, context: int) -> dict[str, Any]:
    """A divisor for each frequency. Those of Llama 3 have a name, under which they do not depend on the length."""
    waves = _LLAMA_3["original_max_position_embeddings"] / (
        2 * math.pi * theta ** np.linspace(0, 1, len(factors), False)
    )
    kept = np.interp(waves, [_LLAMA_3["low_freq_factor"], _LLAMA_3["high_freq_factor"]], [0, 1])
    if factors[-1] > 1 and np.allclose(factors * (kept + (1 - kept) / factors[-1]), 1, rtol=0, atol=1e-5):
        return {"rope_type": "llama3", "factor": float(factors[-1]), **_LLAMA_3}
    return _long_rope(factors, factors, context, 1.0, 1.0)


def _long_rope(short: np.ndarray, long: np.ndarray, trained: int, factor: float, gain: Any) -> dict[str, Any]:
    lists = {"short_factor": short.tolist(), "long_factor": long.tolist(), "original_max_position_embeddings": trained}
    return {"rope_type": "longrope", "factor": factor, "attention_factor": gain, **lists}


def _scaling(file: GgufFile, theta: float, width: int) -> dict[str, Any]:
    def factors(name: str) -> np.ndarray:
        if (values := file.tensor(name).floats()).shape != (width // 2,) or not (values > 0).all():
            raise ValueError(f"{name} has the shape {values.shape}, expected {width // 2} positive numbers")
        return values

    context, kind = file.setting("context_length", 2048), file.setting("rope.scaling.type", "linear")
    trained = file.setting("rope.scaling.original_context_length") or context
    factor = file.setting("rope.scaling.factor") or file.setting("rope.scale_linear") or 1.0
    if _FACTORS in file.tensors:
        return _frequency_factors(factors(_FACTORS), theta, context)
    if _LONG in file.tensors:
        gain = file.setting("rope.scaling.attn_factor")
        return _long_rope(factors(_SHORT), factors(_LONG), trained, context / trained, gain)
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    if kind not in ("linear", "yarn"):
        raise ValueError(f"its rotation's scaling is {kind!r}, expected 'none', 'linear' or 'yarn'")
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    betas = {name: value for name in ("beta_fast", "beta_slow") if (value := file.setting(f"rope.scaling.yarn_{name}"))}
    return {"rope_type": kind, "factor": factor, "original_max_position_embeddings": trained, **betas}


def _rotation(file: GgufFile, theta: float, head: int) -> dict[str, Any]:
    width = file.setting("rope.dimension_count", head)
    rotation = {"rope_theta": theta, **_scaling(file, theta, width)}
    if file.architecture == "phi3":
        trained = {name: value for name, value in rotation.items() if name == "original_max_position_embeddings"}
        return {"rope_parameters": rotation | {"partial_rotary_factor": width / head}, **trained}
    if width != head:
        raise ValueError(f"it rotates {width} features of a head, expected all {head}")
    if file.architecture == "gemma3":
        near = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base_swa", 10000.0)}
        rotation = {"full_attention": rotation, "sliding_attention": near}
    return {"rope_parameters": rotation}


def _own_options(file: GgufFile, kind: str, options: dict[str, Any]) -> dict[str, Any]:
    own: dict[str, Any] = {}
    if kind in ("mistral", "mixtral"):
        own["sliding_window"] = options.get("sliding_window")
    if kind in ("llama", "qwen3", "qwen3_moe"):
        own["attention_bias"] = "blk.0.attn_q.bias" in file.tensors
    if kind == "llama":
        own["mlp_bias"] = "blk.0.ffn_up.bias" in file.tensors
    if file.architecture in _LAYERS_OF_27B:
        is_27b = options["num_hidden_layers"] == _LAYERS_OF_27B[file.architecture]
        per_head = options["hidden_size"] // options["num_attention_heads"]
        own["query_pre_attn_scalar"] = per_head if is_27b else options["head_dim"]
    if kind == "gemma2" and "attn_logit_softcapping" in options:
        own["attn_implementation"] = "eager"  # "sdpa" leaves the cap out
    if experts := file.setting("expert_count"):
        own["num_experts" if kind == "qwen2_moe" else "num_local_experts"] = experts
    if kind == "qwen3_moe":
        own["norm_topk_prob"] = True
    return own


def _token(file: GgufFile, role: str) -> int | None:
    token = file.entries.get(f"tokenizer.ggml.{role}_token_id")
    return token if type(token) is int and 0 <= token < file.tensor("token_embd.weight").shape[0] else None


def config_of(file: GgufFile) -> Any:
    kind, options = _model_type(file), _numbers(file)
    options.setdefault("num_key_value_heads", options["num_attention_heads"])
    options.setdefault("head_dim", options["hidden_size"] // options["num_attention_heads"])
    options |= _rotation(file, options.pop("rope_theta", 1e6 if kind == "gemma3_text" else 1e4), options["head_dim"])
    options |= _own_options(file, kind, options) | {
        "vocab_size": file.tensor("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": _token(file, "bos"),
        "eos_token_id": _token(file, "eos"),
        "pad_token_id": _token(file, "padding"),
    }
    return transformers.AutoConfig.for_model(kind, **options)


def stop_tokens(file: GgufFile) -> list[int]:
    """Many files for chat name only the end of a text, so the end of a turn is found by its spelling."""
    named = (_token(file, role) for role in ("eos", "eot", "eom"))
    spelled = (token for token, text in enumerate(file.entries.get(TOKENS, ())) if text in _ENDS_OF_TURNS)
    return list(dict.fromkeys(token for token in (*named, *spelled) if token is not None))
