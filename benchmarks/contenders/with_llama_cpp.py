"""llama.cpp, through the C interface that llama-cpp-python binds, on a GGUF file written from the published weights."""

import ctypes
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

import fastnorm

from ..harness.gguf_file import write_gguf

_QUIET = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_QUIET, None)
llama_cpp.llama_backend_init()


class _Decoder:
    """Called like `SmolLM` in `examples/smollm.py`. The logits last until the next call."""

    def __init__(self, model: Any, vocabulary: int, capacity: int, flash_attention: int) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.flash_attn_type = capacity, flash_attention
        options.n_threads = options.n_threads_batch = fastnorm.get_num_threads()
        self._context, self._vocabulary = llama_cpp.llama_init_from_model(model, options), vocabulary
        if not self._context:
            raise RuntimeError("llama.cpp cannot make a context")

    def __call__(self, tokens: list[int], start: int, everywhere: bool = False) -> np.ndarray:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, start, -1)
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(ids, len(ids))
        if everywhere:
            batch.logits = (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        if everywhere:
            return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (len(ids), self._vocabulary))
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), (self._vocabulary,))


def _load(path: Path) -> Any:
    options = llama_cpp.llama_model_default_params()
    options.n_gpu_layers = 0
    if not (model := llama_cpp.llama_model_load_from_file(bytes(path), options)):
        raise RuntimeError("llama.cpp cannot load the GGUF file")
    return model


def quantize_file(source: Path, path: Path, file_type: str) -> None:
    """Write the file that `llama-quantize` would, for a type such as Q4_K_M."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
    if status := llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama_model_quantize returned {status}")


def every_logit(path: Path, texts: np.ndarray, vocabulary: int) -> Iterator[np.ndarray]:
    """Yield the logits at each position of each row of tokens, which last until the next."""
    decoder = _Decoder(_load(path), vocabulary, texts.shape[1], llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED)
    return (decoder(text.tolist(), 0, everywhere=True) for text in texts)


def decoders(
    weights: dict[str, np.ndarray], config: dict[str, Any], capacity: int, quantize: str | None
) -> list[_Decoder]:
    """Return the model without and with flash attention, either of which may be faster."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.gguf")
        write_gguf(path, weights, config, quantize)
        model = _load(path)
    attentions = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED, llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    return [_Decoder(model, config["vocab_size"], capacity, attention) for attention in attentions]
