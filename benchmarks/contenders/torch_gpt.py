"""The model of `examples/train_gpt.py` in eager PyTorch, behind the same interface."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


class GPT:
    """Starts from a copy of the example's weights."""

    def __init__(self, weights: dict[str, np.ndarray], heads: int) -> None:
        self.weights = {name: torch.tensor(weight, requires_grad=True) for name, weight in weights.items()}
        self.heads, self.layers = heads, sum(name.endswith(".qkv") for name in weights)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.weights[name], self.weights[f"{name}.bias"])

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], self.weights[name], self.weights[f"{name}.bias"])

    def forward(self, tokens: np.ndarray, targets: np.ndarray) -> float:
        """Return the mean loss."""
        x = functional.embedding(torch.from_numpy(tokens), self.weights["tokens"]) + self.weights["positions"]
        for i in range(self.layers):
            qkv = self._linear(f"{i}.qkv", self._norm(f"{i}.norm1", x))
            q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in qkv.chunk(3, -1))
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self._linear(f"{i}.mix", mixed.transpose(1, 2).flatten(2))
            x = x + self._linear(f"{i}.down", functional.gelu(self._linear(f"{i}.up", self._norm(f"{i}.norm2", x))))
        logits = self._linear("head", self._norm("norm", x))
        self._loss = functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(targets).flatten())
        return self._loss.item()

    def backward(self, tokens: np.ndarray, targets: np.ndarray) -> None:
        """Set each weight's `grad`, after `forward` on the same batch."""
        for weight in self.weights.values():
            weight.grad = None
        self._loss.backward()


def train(
    model: GPT, data: Iterator[tuple[np.ndarray, np.ndarray]], rate: float, betas: tuple[float, float], eps: float
) -> Iterator[float]:
    """Take a step of Adam for each batch, and yield the loss before it."""
    adam = torch.optim.Adam(model.weights.values(), rate, betas, eps)
    for batch in data:
        loss = model.forward(*batch)
        model.backward(*batch)
        adam.step()
        yield loss
