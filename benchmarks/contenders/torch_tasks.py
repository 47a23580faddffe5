"""What users do with PyTorch models. Each function returns the same weights and inputs on every call."""

import contextlib
import copy
import io
import warnings
from typing import Any

import torch
from torch import Tensor, nn

import fastnorm.torch

from ..harness import hub
from ..harness.contest import optional
from ..harness.models import Entry

PROMPT = "The history of the printing press begins"


class _FirstResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return _first(self.model(*inputs))


def _first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def _compile(function: Any) -> Any:
    torch.compiler.reset()  # or it would take the last task's shapes for a reason to compile for any
    optional("torch._inductor.config").freezing = True  # folds and packs the weights, wherever autograd is off
    return torch.compile(function)


class _Task:
    def __init__(self, model: nn.Module, x: Tensor) -> None:
        self.model, self.x = model, x

    def compiled(self) -> Any:
        return _compile(self.model)


class Inference(_Task):
    """A forward pass, without autograd."""

    def __init__(self, model: nn.Module, x: Tensor, *masks: Tensor) -> None:
        super().__init__(model.eval(), x)
        self.inputs = x, *masks

    def with_fastnorm(self) -> Any:
        return fastnorm.torch.optimize(self.model)

    def exported(self) -> tuple[bytes, dict[str, Any]]:
        """Return the ONNX model and its feed."""
        file, feed = io.BytesIO(), {f"x{index}": x.numpy() for index, x in enumerate(self.inputs)}
        with warnings.catch_warnings(action="ignore"):  # that tracing fixes the shapes
            torch.onnx.export(_FirstResult(self.model).eval(), self.inputs, file, input_names=list(feed), dynamo=False)
        return file.getvalue(), feed

    def entry(self, model: Any) -> Entry:
        return Entry(torch.inference_mode()(lambda: _first(model(*self.inputs))))


class _MeanOfTokens(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return (self.model(ids, mask)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Embedding(Inference):
    """Of a padded batch, by a model that returns every position."""

    def with_fastnorm(self) -> Any:
        return fastnorm.torch.optimize(self.model, skip_padding=True)


class DecodingStep(Inference):
    """One token after a prompt, with quantised weights."""

    def with_fastnorm(self) -> Any:
        return fastnorm.torch.optimize(self.model, quantize="q4_0")

    def entry(self, model: Any) -> Entry:
        with torch.no_grad():
            cache = model(self.x)[1]
        return Entry(torch.no_grad()(lambda: model(self.x[:, :1], None, None, copy.deepcopy(cache))[0]))


class Generation(Inference):
    """Greedy decoding of a fixed number of tokens, which must be the same in every library."""

    def __init__(self, model: nn.Module, prompt: Tensor, tokens: int) -> None:
        super().__init__(model, prompt)
        self.options = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": tokens, "max_new_tokens": tokens}

    def compiled(self) -> nn.Module:
        self.options["cache_implementation"] = "static"  # with which every step has the same shapes
        self.model.forward = _compile(self.model.forward)
        return self.model

    def entry(self, model: Any) -> Entry:
        return Entry(lambda: model.generate(self.x, do_sample=False, **self.options))


class Training(_Task):
    """A forward and a backward pass. The gradients are compared with dropout off, since the masks would differ."""

    def __init__(self, model: nn.Module, x: Tensor, target: Tensor) -> None:
        super().__init__(model.train(), x)
        self.target = target

    def with_fastnorm(self) -> Any:
        return fastnorm.torch.convert(self.model)

    def entry(self, model: nn.Module) -> Entry:
        def step() -> None:
            model.zero_grad()
            nn.functional.mse_loss(model(self.x), self.target).backward()

        def gradients() -> Tensor:
            model.eval()
            step()
            model.train()
            return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

        return Entry(step, gradients)


def _published(repository: str, kind: str = "AutoModel") -> nn.Module:
    folder, transformers = hub.folder(repository), optional("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)
    torch.manual_seed(0)
    return model


def _unet() -> nn.Module:
    torch.manual_seed(0)
    with contextlib.redirect_stdout(None):  # it prints its sizes
        return optional("monai.networks.nets").BasicUNet(3, 1, 3, features=(16, 16, 32, 64, 128, 16))


def minilm(batch: int, length: int) -> Inference:
    return Inference(_published("sentence-transformers/all-MiniLM-L6-v2"), torch.randint(1000, 20000, (batch, length)))


def _padded(batch: int, length: int) -> tuple[Tensor, Tensor]:
    mask = (torch.arange(length) < torch.linspace(length, 4, batch)[:, None]).long()
    return torch.randint(1000, 20000, mask.shape) * mask, mask


def padded_minilm(batch: int, length: int) -> Embedding:
    return Embedding(_MeanOfTokens(_published("sentence-transformers/all-MiniLM-L6-v2")), *_padded(batch, length))


def reranker(batch: int, length: int) -> Inference:
    model = _published("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification")
    return Inference(model, *_padded(batch, length))


def resnet(batch: int = 1) -> Inference:
    model = _published("microsoft/resnet-50", "AutoModelForImageClassification")
    return Inference(model, torch.randn(batch, 3, 224, 224))


def untrained(kind: str) -> Inference:
    transformers = optional("transformers")
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()  # or the values shrink to subnormals
    return Inference(model, torch.randn(1, 3, 224, 224))


def decoding_step(prompt: int) -> DecodingStep:
    model = _published("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM")
    return DecodingStep(model, torch.randint(1000, 20000, (1, prompt)))


def t5(tokens: int) -> Generation:
    text = "translate English to German: The ferry leaves at dawn, if the wind allows it, and returns before the tide."
    prompt = torch.tensor([hub.tokenizer("google-t5/t5-small").encode(text).ids])
    return Generation(_published("google-t5/t5-small", "AutoModelForSeq2SeqLM"), prompt, tokens)


def smollm(tokens: int) -> Generation:
    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = torch.tensor([hub.tokenizer(repository).encode(PROMPT).ids])
    return Generation(_published(repository, "AutoModelForCausalLM"), prompt, tokens)


def unet(side: int) -> Inference:
    return Inference(_unet(), torch.randn(1, 1, side, side, side))


def unet_training(batch: int, side: int) -> Training:
    return Training(_unet(), *(torch.randn(batch, channels, side, side, side) for channels in (1, 3)))


def encoder_training(batch: int, length: int) -> Training:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.1, activation="gelu", batch_first=True)
    return Training(nn.TransformerEncoder(layer, 4), *torch.randn(2, batch, length, 256))
