"""The models of `examples/`, which call fastnorm from NumPy, and their peers."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import fastnorm.reference

from ..contenders import numpy_models
from . import contest, hub
from .contest import OURS
from .models import Entry, Model
from .timing import fastest

MINILM_GRAPHS = "Xenova/all-MiniLM-L6-v2"
DECODED_TOKENS = 32
ANSWER = (
    "The sky looks blue because the molecules of the air scatter the short waves of sunlight much more than the long "
    "ones, so that blue light reaches our eyes from every direction."
)
COMPARED_LOSSES = 20


def _example(name: str) -> ModuleType:
    """Load an example by its path, since asv does not put the checkout on `sys.path`."""
    spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[2] / "examples" / f"{name}.py")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _minilm(batch: int, length: int, library: str, quantize: str | None = None) -> Entry:
    example = _example("minilm")
    first, *text, last = hub.tokenizer(example.MODEL).encode(" ".join(example.SENTENCES)).ids
    ids = np.pad(np.resize(text, (batch, length - 2)), ((0, 0), (1, 1)), constant_values=(first, last))
    if library in ("onnxruntime", "openvino"):
        graph = hub.download(MINILM_GRAPHS, "onnx/model_quantized.onnx" if quantize else "onnx/model.onnx")
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return Entry(contest.contender(library).run(graph, feed))
    weights = hub.weights(example.MODEL)
    model = example.MiniLM(weights, quantize=quantize) if library == OURS else numpy_models.MiniLM(weights)
    return Entry(partial(model, ids, np.ones(ids.shape, bool)))


def _smollm(library: str, quantize: str | None = None) -> Entry:
    """Every library decodes the same answer, whatever token it picks, so that work and logits can be compared."""
    example = _example("smollm")
    weights, tokenizer = hub.weights(example.MODEL), hub.tokenizer(example.MODEL)
    prompt = tokenizer.encode(example.CHAT.format(example.QUESTION)).ids
    answer, capacity = tokenizer.encode(ANSWER).ids[:DECODED_TOKENS], len(prompt) + DECODED_TOKENS

    def decoding(model: Callable[[list[int], int], np.ndarray]) -> Entry:
        def steps() -> Iterator[np.ndarray]:
            return (model([token], position) for position, token in enumerate(answer, len(prompt)))

        def probabilities() -> np.ndarray:
            return np.array([fastnorm.reference.softmax(logits) for logits in steps()])

        model(prompt, 0)
        return Entry(lambda: [logits.argmax() for logits in steps()], probabilities)

    if library == "llama_cpp":
        config = hub.config(example.MODEL)
        entries = list(map(decoding, contest.contender(library).decoders(weights, config, capacity, quantize)))
        quickest = fastest(*(entry.call for entry in entries))
        return next(entry for entry in entries if entry.call is quickest)
    if library == OURS:
        return decoding(example.SmolLM(weights, capacity, quantize=quantize))
    return decoding(numpy_models.SmolLM(weights, capacity))


def _unet(library: str) -> Entry:
    example = _example("unet3d")
    if library == OURS:
        return Entry(partial(example.decode, *example.seeded()))
    return Entry(contest.contender(library).unet_stage(*example.seeded()))


def _gpt(library: str) -> tuple[Any, Iterator[Any], Callable[..., Iterator[float]]]:
    """Return the untrained model, its batches and its training loop."""
    example = _example("train_gpt")
    tokens, vocabulary = example.encode((Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8"))
    weights, batches = example.initial_weights(vocabulary), example.batches(tokens)
    if library == OURS:
        return example.GPT(weights), batches, example.train
    contest.contender(library)  # skips the model if PyTorch is missing
    from ..contenders import torch_gpt

    train = partial(torch_gpt.train, rate=example.RATE, betas=example.BETAS, eps=example.EPS)
    return torch_gpt.GPT(weights, example.HEADS), batches, train


def _gpt_losses(library: str) -> np.ndarray:
    model, batches, train = _gpt(library)
    return np.array(list(itertools.islice(train(model, batches), COMPARED_LOSSES)))


def _gpt_passes(library: str) -> Entry:
    model, batches, _ = _gpt(library)
    batch = next(batches)
    return Entry(lambda: (model.forward(*batch), model.backward(*batch)), partial(_gpt_losses, library))


def _resnet(batch: int, library: str) -> Entry:
    example = _example("resnet")
    weights = hub.weights(example.MODEL)
    images = np.random.default_rng(0).standard_normal((batch, example.CROPPED, example.CROPPED, 3), np.float32)
    if library == OURS:
        return Entry(partial(example.ResNet(weights), images))
    return Entry(contest.contender(library).resnet(images, *example.layers(weights)))


def _in(precision: str, *libraries: str) -> dict[str, str]:
    return dict.fromkeys(libraries, precision)


def _minilm_model(batch: int, length: int, quantize: str | None = None) -> Model:
    build = partial(_minilm, batch, length, quantize=quantize)
    precisions = _in(quantize or "float32", OURS, "onnxruntime", "openvino") | (
        {} if quantize else {"numpy": "float32"}
    )
    return Model(f"MiniLM, {batch} x {length} tokens", build, precisions, reference="numpy")


def _smollm_model(quantize: str | None = None) -> Model:
    precisions = _in(quantize or "bfloat16", OURS, "llama_cpp") | ({} if quantize else {"numpy": "float32"})
    title = f"SmolLM2-135M, decoding {DECODED_TOKENS} tokens"
    return Model(title, partial(_smollm, quantize=quantize), precisions, reference="numpy")


_CONVOLVERS = _in("float32", OURS, "torch", "onednn", "onnxruntime", "openvino")
MODELS = {
    "minilm-1x13": _minilm_model(1, 13),
    "minilm-8x96": _minilm_model(8, 96),
    "minilm-16x64": _minilm_model(16, 64),
    "minilm-1x13-int8": _minilm_model(1, 13, "int8"),
    "minilm-16x64-int8": _minilm_model(16, 64, "int8"),
    "smollm-bfloat16": _smollm_model(),
    "smollm-q8_0": _smollm_model("q8_0"),
    "smollm-q4_0": _smollm_model("q4_0"),
    "resnet-1": Model("ResNet-50, 1 image", partial(_resnet, 1), _CONVOLVERS),
    "resnet-8": Model("ResNet-50, 8 images", partial(_resnet, 8), _CONVOLVERS),
    "unet3d": Model("3-D U-Net stage", _unet, _CONVOLVERS),
    "train_gpt": Model("Character GPT, forward and backward", _gpt_passes, _in("float32", OURS, "torch")),
}
