"""What users do with PyTorch models. Each function returns the same weights and inputs on every call."""

import contextlib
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

    def forward(self, x: Tensor) -> Tensor:
        return _first(self.model(x))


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

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        super().__init__(model.eval(), x)

    def with_fastnorm(self) -> Any:
        return fastnorm.torch.optimize(self.model)

    def exported(self) -> tuple[bytes, dict[str, Any]]:
        """Return the ONNX model and its feed."""
        file = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):  # that tracing fixes the shapes
            torch.onnx.export(_FirstResult(self.model).eval(), (self.x,), file, input_names=["x"], dynamo=False)
        return file.getvalue(), {"x": self.x.numpy()}

    def entry(self, model: Any) -> Entry:
        return Entry(torch.inference_mode()(lambda: _first(model(self.x))))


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


def resnet() -> Inference:
    return Inference(_published("microsoft/resnet-50", "AutoModelForImageClassification"), torch.randn(1, 3, 224, 224))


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
