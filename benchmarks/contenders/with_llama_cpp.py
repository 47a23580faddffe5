"""llama.cpp, through the C interface that llama-cpp-python binds, on a GGUF file written from the published weights."""

import ctypes
import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

import fastnorm

_QUIET = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_QUIET, None)
llama_cpp.llama_backend_init()


def _interleaved(weight: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp rotates neighbouring features, where the published model takes one from each half of a head."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _write_gguf(path: Path, weights: dict[str, np.ndarray], config: dict[str, Any], quantize: str | None) -> None:
    """Every matrix takes the one format, as ours do."""
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in weights.items():
        kind = gguf.GGMLQuantizationType["F32" if weight.ndim == 1 else (quantize or "bf16").upper()]
        if (projection := name.split(".")[-2]) in heads:
            weight = _interleaved(weight, heads[projection])
        stored = gguf.quantize(weight.astype(np.float32), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Decoder:
    """Called like `SmolLM` in `examples/smollm.py`. The logits last until the next call."""

    def __init__(self, model: Any, vocabulary: int, capacity: int, flash_attention: int) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.flash_attn_type = capacity, flash_attention
        options.n_threads = options.n_threads_batch = fastnorm.get_num_threads()
        self._context, self._vocabulary = llama_cpp.llama_init_from_model(model, options), vocabulary
        if not self._context:
            raise RuntimeError("llama.cpp cannot make a context")

    def __call__(self, tokens: list[int], start: int) -> np.ndarray:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, start, -1)
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        if status := llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), (self._vocabulary,))


def decoders(
    weights: dict[str, np.ndarray], config: dict[str, Any], capacity: int, quantize: str | None
) -> list[_Decoder]:
    """Return the model without and with flash attention, either of which may be faster."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.gguf")
        _write_gguf(path, weights, config, quantize)
        options = llama_cpp.llama_model_default_params()
        options.n_gpu_layers = 0
        model = llama_cpp.llama_model_load_from_file(bytes(path), options)
    if not model:
        raise RuntimeError("llama.cpp cannot load the GGUF file")
    attentions = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED, llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    return [_Decoder(model, config["vocab_size"], capacity, attention) for attention in attentions]
