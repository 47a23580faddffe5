"""Train a small character-level GPT on a text file, and print the loss and the tokens per second.

    python examples/train_gpt.py input.txt --steps 1000

There is no autograd. `forward` keeps each activation under its layer's name, and `backward` visits the same layers in
reverse. Both write over the arrays of the step before, through ``out=``, so that no step waits for fresh memory.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import fastnorm

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 128, 16
RATE, BETAS, EPS = 1e-3, (0.9, 0.99), 1e-8  # of Adam

Arrays = dict[str, np.ndarray]
Batch = tuple[np.ndarray, np.ndarray]  # tokens of shape (batch, context), and the token after each


def initial_weights(vocabulary: int, layers: int = LAYERS, width: int = WIDTH, context: int = CONTEXT) -> Arrays:
    """Draw the weights, in PyTorch's layouts."""
    rng = np.random.default_rng(0)
    matrices, norms = {"head": (vocabulary, width)}, ["norm"]
    for i in range(layers):
        matrices |= {f"{i}.qkv": (3 * width, width), f"{i}.mix": (width, width)}
        matrices |= {f"{i}.up": (4 * width, width), f"{i}.down": (width, 4 * width)}
        norms += [f"{i}.norm1", f"{i}.norm2"]
    shapes = {"tokens": (vocabulary, width), "positions": (context, width)} | matrices
    weights = {name: 0.02 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights |= {name: np.ones(width, np.float32) for name in norms}
    return weights | {f"{name}.bias": np.zeros(len(weights[name]), np.float32) for name in [*matrices, *norms]}


class GPT:
    """GPT-2's architecture, with a head of its own. Every batch must have the same shape."""

    def __init__(self, weights: Arrays, heads: int = HEADS) -> None:
        self.weights, self.heads = weights, heads
        self.layers = sum(name.endswith(".qkv") for name in weights)
        self.gradients = {name: np.empty_like(weight) for name, weight in weights.items()}
        self.kept: dict[str, Any] = {}  # each layer's result
        self.spare: Arrays = {}  # the gradients of the activations, which all blocks share

    def forward(self, tokens: np.ndarray, targets: np.ndarray) -> float:
        """Return the mean loss."""
        # Each norm first adds the last branch to the residual stream. The first one so adds the two embeddings.
        branch = self.weights["tokens"][tokens]
        stream = np.broadcast_to(self.weights["positions"], branch.shape)
        for i in range(self.layers):
            x, stream = self.add_norm(f"{i}.norm1", branch, stream)
            x = self.attention(f"{i}.attention", self.linear(f"{i}.qkv", x))
            branch = self.linear(f"{i}.mix", x)
            x, stream = self.add_norm(f"{i}.norm2", branch, stream)
            x = self.gelu(f"{i}.gelu", self.linear(f"{i}.up", x))
            branch = self.linear(f"{i}.down", x)
        x, _ = self.add_norm("norm", branch, stream)
        return float(fastnorm.mean(fastnorm.cross_entropy(self.linear("head", x), targets)))

    def backward(self, tokens: np.ndarray, targets: np.ndarray) -> None:
        """Fill `gradients`, after `forward` on the same batch."""
        kept = self.kept
        dx = fastnorm.cross_entropy_backward(1 / targets.size, kept["head"], targets, out=kept["head"])
        dx = self.linear_backward("head", dx, kept["norm"][0])
        dstream = self.add_norm_backward("norm", dx, None)
        for i in reversed(range(self.layers)):
            dx = self.linear_backward(f"{i}.down", dstream, kept[f"{i}.gelu"])
            dx = fastnorm.gelu_backward(dx, kept[f"{i}.up"], out=dx)
            dx = self.linear_backward(f"{i}.up", dx, kept[f"{i}.norm2"][0])
            dstream = self.add_norm_backward(f"{i}.norm2", dx, dstream)
            dx = self.linear_backward(f"{i}.mix", dstream, kept[f"{i}.attention"][0])
            dx = self.attention_backward(f"{i}.attention", dx, kept[f"{i}.qkv"])
            dx = self.linear_backward(f"{i}.qkv", dx, kept[f"{i}.norm1"][0])
            dstream = self.add_norm_backward(f"{i}.norm1", dx, dstream)
        fastnorm.sum(dstream, 0, out=self.gradients["positions"])
        # With so few characters, a product with one-hot rows is faster than np.add.at.
        one_hot = (np.arange(len(self.weights["tokens"]))[:, None] == tokens.ravel()).astype(dstream.dtype)
        fastnorm.matmul(one_hot, dstream.reshape(tokens.size, -1), out=self.gradients["tokens"])

    def linear(self, name: str, x: np.ndarray) -> np.ndarray:
        """Project `x`."""
        self.kept[name] = fastnorm.linear(x, self.weights[name], self.weights[f"{name}.bias"], out=self.kept.get(name))
        return self.kept[name]

    def linear_backward(self, name: str, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Store the parameters' gradients, and return that of `x`."""
        out = self.spare_like(name, x), self.gradients[name], self.gradients[f"{name}.bias"]
        return fastnorm.linear_backward(dy, x, self.weights[name], out=out)[0]

    def add_norm(self, name: str, branch: np.ndarray, stream: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the norm of the sum, and the sum."""
        weight, bias = self.weights[name], self.weights[f"{name}.bias"]
        self.kept[name] = fastnorm.add_layer_norm(branch, stream, weight, bias, out=self.kept.get(name))
        return self.kept[name]

    def add_norm_backward(self, name: str, dy: np.ndarray, dstream: np.ndarray | None) -> np.ndarray:
        """Store the parameters' gradients, and return the one that the branch and the stream share."""
        out = dy, self.gradients[name], self.gradients[f"{name}.bias"]
        return fastnorm.add_layer_norm_backward(dy, dstream, self.kept[name][1], self.weights[name], out=out)[0]

    def gelu(self, name: str, x: np.ndarray) -> np.ndarray:
        """Activate `x`. `linear` could do so in passing, but the gradient needs `x` itself."""
        self.kept[name] = fastnorm.gelu(x, out=self.kept.get(name))
        return self.kept[name]

    def attention(self, name: str, qkv: np.ndarray) -> np.ndarray:
        """Let each position attend to those up to it. Its heads' results land side by side."""
        y = self.kept[name][0] if name in self.kept else np.empty_like(qkv[..., : qkv.shape[-1] // 3])
        _, logsumexp = fastnorm.attention(*self.split(qkv, 3), causal=True, return_stats=True, out=self.split(y)[0])
        self.kept[name] = y, logsumexp
        return y

    def attention_backward(self, name: str, dy: np.ndarray, qkv: np.ndarray) -> np.ndarray:
        """Return the gradient of `qkv`."""
        (y, logsumexp), dqkv = self.kept[name], self.spare_like(name, qkv)
        saved = {"y": self.split(y)[0], "logsumexp": logsumexp}
        fastnorm.attention_backward(*self.split(dy), *self.split(qkv, 3), **saved, causal=True, out=self.split(dqkv, 3))
        return dqkv

    def split(self, x: np.ndarray, parts: int = 1) -> tuple[np.ndarray, ...]:
        """View (batch, context, parts * width) as that many arrays of (batch, heads, context, width / heads)."""
        return tuple(x.reshape(*x.shape[:2], parts, self.heads, -1).transpose(2, 0, 3, 1, 4))

    def spare_like(self, name: str, x: np.ndarray) -> np.ndarray:
        """Return the array in which this kind of layer leaves its input's gradient."""
        kind = name.rpartition(".")[2]
        if kind not in self.spare:
            self.spare[kind] = np.empty_like(x)
        return self.spare[kind]


def encode(text: str) -> tuple[np.ndarray, int]:
    """Number a text's characters. Return its tokens, and how many different ones there are."""
    alphabet, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    return tokens, len(alphabet)


def batches(tokens: np.ndarray, size: int = BATCH, context: int = CONTEXT) -> Iterator[Batch]:
    """Draw excerpts without end."""
    rng, excerpts = np.random.default_rng(1), np.lib.stride_tricks.sliding_window_view(tokens, context + 1)
    while True:
        drawn = excerpts[rng.integers(len(excerpts), size=size)]
        yield drawn[:, :-1], drawn[:, 1:]


def train(model: GPT, data: Iterator[Batch], rate: float = RATE) -> Iterator[float]:
    """Take a step of Adam for each batch, and yield the loss before it."""
    moments = {name: np.zeros((2, *weight.shape), weight.dtype) for name, weight in model.weights.items()}
    for step, batch in enumerate(data, 1):
        loss = model.forward(*batch)
        model.backward(*batch)
        # The moments start from zero, so the early ones are too small by these factors.
        mean_share, root_share = 1 - BETAS[0] ** step, (1 - BETAS[1] ** step) ** 0.5
        for name, (mean, square) in moments.items():
            gradient = model.gradients[name]
            mean += (1 - BETAS[0]) * (gradient - mean)
            square += (1 - BETAS[1]) * (gradient * gradient - square)
            model.weights[name] -= rate * root_share / mean_share * mean / (np.sqrt(square) + EPS * root_share)
        yield loss


def main() -> None:
    """Train, and report every ten steps."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path, help="the text to learn, in UTF-8")
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()
    try:
        tokens, vocabulary = encode(args.file.read_text(encoding="utf-8"))
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.file}: {error}")
    if len(tokens) <= CONTEXT:
        parser.error(f"{args.file} has {len(tokens)} characters, expected more than {CONTEXT}")

    model = GPT(initial_weights(vocabulary))
    print(f"{sum(weight.size for weight in model.weights.values()):,} parameters; the first step may compile kernels")
    reported, then = 0, time.perf_counter()
    for step, loss in zip(range(1, args.steps + 1), train(model, batches(tokens)), strict=False):
        if step % 10 == 0 or step in (1, args.steps):
            now = time.perf_counter()
            print(
                f"step {step:5}  loss {loss:.4f}  {(step - reported) * BATCH * CONTEXT / (now - then):8,.0f} tokens/s"
            )
            reported, then = step, now


if __name__ == "__main__":
    main()
