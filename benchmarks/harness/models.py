"""The example models and their peers, as calls to time."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..contenders import numpy_models
from . import contest
from .contest import OPTIONAL_PEERS, OURS
from .timing import Call, interleave, keep_freed_memory

LIBRARIES = (OURS, "numpy", "torch", "onnxruntime", "openvino")
MINILM_GRAPH = "Xenova/all-MiniLM-L6-v2"
DECODED_TOKENS = 32
COMPARED_LOSSES = 20


class Model(NamedTuple):
    """How to build each library's call, and by how much each peer's result may differ from ours."""

    title: str
    build: Callable[[str], Call]
    tolerances: dict[str, float]
    outcome: Callable[[str], np.ndarray] | None = None  # what to compare, if not the timed call's result


def _example(name: str) -> ModuleType:
    """Load an example by its path, since asv does not put the checkout on `sys.path`."""
    spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[2] / "examples" / f"{name}.py")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _download(repository: str, file: str) -> str:
    try:
        from huggingface_hub import hf_hub_download

        return hf_hub_download(repository, file)
    except (ImportError, OSError) as error:
        raise NotImplementedError(f"cannot get {file} of {repository}: {error}") from error


def _weights(repository: str) -> dict[str, np.ndarray]:
    try:
        from safetensors.numpy import load_file
    except ImportError as error:
        raise NotImplementedError(f"{error.name} is not installed") from error
    return load_file(_download(repository, "model.safetensors"))


def _published(repository: str) -> tuple[dict[str, np.ndarray], Any]:
    """Return a model's weights and tokenizer."""
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise NotImplementedError(f"{error.name} is not installed") from error
    tokenizer = Tokenizer.from_file(_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return _weights(repository), tokenizer


def _minilm(batch: int, length: int, library: str) -> Call:
    example = _example("minilm")
    weights, tokenizer = _published(example.MODEL)
    first, *text, last = tokenizer.encode(" ".join(example.SENTENCES)).ids
    ids = np.pad(np.resize(text, (batch, length - 2)), ((0, 0), (1, 1)), constant_values=(first, last))
    if library == "onnxruntime":
        session = contest.contender(library).session(_download(MINILM_GRAPH, "onnx/model.onnx"))
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return partial(session.run, ["last_hidden_state"], feed)
    return partial((example if library == OURS else numpy_models).MiniLM(weights), ids, np.ones(ids.shape, bool))


def _smollm(library: str) -> Call:
    example = _example("smollm")
    weights, tokenizer = _published(example.MODEL)
    *head, last = tokenizer.encode(example.CHAT.format(example.QUESTION)).ids
    model = (example if library == OURS else numpy_models).SmolLM(weights, len(head) + DECODED_TOKENS)
    model(head, 0)  # only decoding is timed
    return lambda: np.array(list(example.generate(model, [last], DECODED_TOKENS, start=len(head))))


def _unet(library: str) -> Call:
    example = _example("unet3d")
    if library == OURS:
        return partial(example.decode, *example.seeded())
    return contest.contender(library).unet_stage(*example.seeded())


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


def _gpt_passes(library: str) -> Call:
    model, batches, _ = _gpt(library)
    batch = next(batches)
    return lambda: (model.forward(*batch), model.backward(*batch))


def _gpt_losses(library: str) -> np.ndarray:
    model, batches, train = _gpt(library)
    return np.array(list(itertools.islice(train(model, batches), COMPARED_LOSSES)))


def _resnet(batch: int, library: str) -> Call:
    example = _example("resnet")
    weights = _weights(example.MODEL)
    images = np.random.default_rng(0).standard_normal((batch, example.CROPPED, example.CROPPED, 3), np.float32)
    if library == OURS:
        return partial(example.ResNet(weights), images)
    return contest.contender(library).resnet(images, *example.layers(weights))


_RESNET_TOLERANCES = dict.fromkeys(["torch", "onnxruntime", *filter(importlib.util.find_spec, OPTIONAL_PEERS)], 1e-3)
_MINILM_TOLERANCES = {"onnxruntime": 1e-3, "numpy": 1e-4}
MODELS = {
    "minilm-1x13": Model("MiniLM, 1 x 13 tokens", partial(_minilm, 1, 13), _MINILM_TOLERANCES),
    "minilm-16x64": Model("MiniLM, 16 x 64 tokens", partial(_minilm, 16, 64), _MINILM_TOLERANCES),
    "smollm": Model(f"SmolLM2-135M, decoding {DECODED_TOKENS} tokens", _smollm, {"numpy": 0}),
    "resnet-1": Model("ResNet-50, 1 image", partial(_resnet, 1), _RESNET_TOLERANCES),
    "resnet-8": Model("ResNet-50, 8 images", partial(_resnet, 8), _RESNET_TOLERANCES),
    "unet3d": Model("3-D U-Net stage", _unet, {"torch": 1e-3, "onnxruntime": 1e-3}),
    "train_gpt": Model("Character GPT, forward and backward", _gpt_passes, {"torch": 1e-3}, _gpt_losses),
}


def measure(model: Model, rounds: int) -> tuple[dict[str, float], float]:
    """Return each library's time and the largest difference from a peer, or raise `NotImplementedError` to skip."""
    keep_freed_memory()
    calls = {library: model.build(library) for library in (*model.tolerances, OURS)}
    results = {library: call() for library, call in calls.items()}  # which also warms each up
    if model.outcome:
        results = {library: model.outcome(library) for library in calls}
    ours, differences = results[OURS], []
    for peer, tolerance in model.tolerances.items():
        (theirs,) = map(contest.as_float64, contest.parts(results[peer]))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=f"{model.title} against {peer}")
        differences.append(np.abs(ours - theirs).max())
    return interleave(calls, rounds), max(differences)
