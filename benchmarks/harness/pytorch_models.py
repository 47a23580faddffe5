"""PyTorch models as their users run them: eagerly, with fastnorm's one line, compiled, or exported."""

from functools import partial
from typing import Any

from . import contest
from .contest import OURS
from .models import Entry, Model

EAGER, COMPILED = "torch", "torch.compile"
RUNTIMES = "onnxruntime", "openvino"


def _entry(job: str, arguments: tuple[Any, ...], library: str) -> Entry:
    # Each library gets a model of its own, with the same weights.
    task = getattr(contest.optional("..contenders.torch_tasks"), job)(*arguments)
    if library in RUNTIMES:
        return Entry(contest.contender(library).run(*task.exported()))
    if library == OURS:
        return task.entry(task.with_fastnorm())
    return task.entry(task.compiled() if library == COMPILED else task.model)


def _model(title: str, job: str, *arguments: Any, peers: tuple[str, ...] = (), tolerance: float = 0) -> Model:
    precisions = dict.fromkeys([OURS, EAGER, COMPILED, *peers], "float32")
    return Model(title, partial(_entry, job, arguments), precisions, EAGER, tolerance)


MODELS = {
    "minilm-1x13": _model("MiniLM, 1 x 13 tokens", "minilm", 1, 13, peers=RUNTIMES),
    "minilm-16x64": _model("MiniLM, 16 x 64 tokens", "minilm", 16, 64, peers=RUNTIMES),
    "minilm-padded": _model("MiniLM, 16 x 96 tokens, half padding", "padded_minilm", 16, 96, peers=RUNTIMES),
    "reranker": _model("MiniLM reranker, the same batch", "reranker", 16, 96, peers=RUNTIMES),
    "mobilenet": _model("MobileNetV2, 1 image", "untrained", "mobilenet_v2", peers=RUNTIMES),
    "convnext": _model("ConvNeXt-T, 1 image", "untrained", "convnext", peers=RUNTIMES),
    "resnet": _model("ResNet-50, 1 image", "resnet", peers=RUNTIMES),
    "smollm": _model("SmolLM2-135M, generating 32 tokens", "smollm", 32),
    "t5": _model("T5-small, generating 32 tokens", "t5", 32),
    "unet": _model("3-D U-Net, 64 x 64 x 64 voxels", "unet", 64, peers=RUNTIMES),
    # Rounding flips some of its maxima and leaky ReLUs, and with each a part of the gradient.
    "unet-training": _model("3-D U-Net, training on 2 x 48 x 48 x 48 voxels", "unet_training", 2, 48, tolerance=2e-2),
    "encoder-training": _model("Transformer encoder, training on 8 x 128 tokens", "encoder_training", 8, 128),
}
