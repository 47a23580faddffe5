"""ONNX files in `fastnorm.onnx.InferenceSession` and in the graph runtimes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from . import contest, hub
from .contest import OURS
from .models import Entry, Model
from .pytorch_models import RUNTIMES

File = tuple[str | bytes, dict[str, np.ndarray]]  # with its feed


def _minilm(file: str, batch: int, length: int, shortest: int) -> File:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    mask = (np.arange(length) < np.linspace(length, shortest, batch)[:, None]).astype(np.int64)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    return hub.download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), feed


def _piper(phonemes: int) -> File:
    """Without noise, so that the runtimes agree."""
    ids = np.random.default_rng(0).integers(14, 60, (1, phonemes))
    feed = {"input": ids, "input_lengths": np.array([phonemes]), "scales": np.float32([0, 1, 0])}
    return hub.download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), feed


def _exported(job: str, *arguments: Any) -> File:
    return getattr(contest.optional("..contenders.torch_tasks"), job)(*arguments).exported()


def _entry(make: Callable[[], File], is_padded: bool, library: str) -> Entry:
    file, feed = make()
    if library == OURS:
        call = partial(contest.optional("fastnorm.onnx").InferenceSession(file, skip_padding=is_padded).run, None, feed)
    else:
        call = contest.contender(library).run(file, feed)
    return Entry(call, lambda: call()[0] * (feed["attention_mask"][..., None] if is_padded else 1))


def _model(title: str, *make: Any, precision: str = "float32", is_padded: bool = False, tolerance: float = 0) -> Model:
    precisions = dict.fromkeys([OURS, *RUNTIMES], precision)
    return Model(title, partial(_entry, partial(*make), is_padded), precisions, "onnxruntime", tolerance)


PUBLISHED: dict[str, Callable[[], File]] = {
    "minilm": partial(_minilm, "model", 1, 13, 13),
    "piper": partial(_piper, 60),
}
MODELS = {
    "minilm-1x13": _model("MiniLM, 1 x 13 tokens", _minilm, "model", 1, 13, 13),
    "minilm-16x64": _model("MiniLM, 16 x 64 tokens", _minilm, "model", 16, 64, 64),
    "minilm-padded": _model("MiniLM, 16 x 96 tokens, half padding", _minilm, "model", 16, 96, 4, is_padded=True),
    "int8-1x13": _model("MiniLM in int8, 1 x 13 tokens", _minilm, "model_quantized", 1, 13, 13, precision="int8"),
    "int8-16x64": _model("MiniLM in int8, 16 x 64 tokens", _minilm, "model_quantized", 16, 64, 64, precision="int8"),
    "resnet": _model("ResNet-50, 1 image", _exported, "resnet"),
    "unet": _model("3-D U-Net, 64 x 64 x 64 voxels", _exported, "unet", 64),
    "piper": _model("Piper, speaking 60 phonemes", _piper, 60, tolerance=1e-2),
}
