"""Answer a question with SmolLM2-135M-Instruct: greedy decoding, bfloat16 or quantised weights, a key-value cache.

    python examples/smollm.py ["a question"] [--tokens 128] [--quantize q8_0]

Needs the `examples` extra. The first run downloads the model (270 MB).
"""

import argparse
import time
from collections.abc import Callable, Iterator

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 type, in which the weights are stored)
import numpy as np

import fastnorm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
QUESTION = "Why is the sky blue?"
END_OF_TURN = 2
ROPE_BASE = 100_000.0


class SmolLM:
    """The decoder, from weights under their published names, with a cache for `capacity` tokens."""

    def __init__(
        self,
        weights: dict[str, np.ndarray],
        capacity: int,
        layers: int = 30,
        heads: int = 9,
        kv_heads: int = 3,
        quantize: str | None = None,
    ) -> None:
        def pack(layer: int, *names: str) -> fastnorm.PackedWeight:
            # Decoding is bound by reading the weights, so they stay narrow while the activations are float32.
            stacked = np.concatenate([weights[f"model.layers.{layer}.{name}.weight"] for name in names])
            return fastnorm.pack_weight(stacked, quantize=quantize)

        def gain(name: str) -> np.ndarray:
            return weights[f"model.{name}.weight"].astype(np.float32)

        self.heads, self.kv_heads = heads, kv_heads
        self.words = weights["model.embed_tokens.weight"]
        self.to_logits = fastnorm.pack_weight(self.words, quantize=quantize)
        self.first_norm = gain("layers.0.input_layernorm")
        # A layer ends with the next one's norm, which lets that norm absorb the residual sum.
        self.layers = [
            (
                pack(i, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                pack(i, "self_attn.o_proj"),
                gain(f"layers.{i}.post_attention_layernorm"),
                pack(i, "mlp.gate_proj", "mlp.up_proj"),
                pack(i, "mlp.down_proj"),
                gain(f"layers.{i + 1}.input_layernorm" if i + 1 < layers else "norm"),
            )
            for i in range(layers)
        ]
        self.hidden_width = len(weights["model.layers.0.mlp.up_proj.weight"])
        self.head_width = self.words.shape[1] // heads
        angles = np.arange(capacity)[:, None] / ROPE_BASE ** np.arange(0, 1, 2 / self.head_width)
        self.cos, self.sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        self.keys, self.values = np.zeros((2, layers, kv_heads, capacity, self.head_width), np.float32)

    def __call__(self, tokens: list[int], start: int) -> np.ndarray:
        """Read `tokens`, which follow the first `start` cached ones, and return the logits of the next."""
        count, stop = len(tokens), start + len(tokens)
        cos, sin = self.cos[start:stop], self.sin[start:stop]
        x = self.words[tokens].astype(np.float32)

        # All layers share these buffers. The heads are views of them: splitting and merging copies nothing.
        context = np.empty_like(x)
        qkv = np.empty((count, (self.heads + 2 * self.kv_heads) * self.head_width), np.float32)
        gate_up = np.empty((count, 2 * self.hidden_width), np.float32)
        heads = qkv.reshape(count, -1, self.head_width).swapaxes(0, 1)
        q, k, v = heads[: self.heads], heads[self.heads : -self.kv_heads], heads[-self.kv_heads :]
        context_heads = context.reshape(count, -1, self.head_width).swapaxes(0, 1)
        gate, up = gate_up[:, : self.hidden_width], gate_up[:, self.hidden_width :]

        normed = fastnorm.rms_norm(x, self.first_norm)
        for layer, keys, values in zip(self.layers, self.keys[:, :, :stop], self.values[:, :, :stop], strict=True):
            to_qkv, from_context, mlp_norm, to_gate_up, down, next_norm = layer
            fastnorm.linear(normed, to_qkv, out=qkv)
            fastnorm.rope(k, cos, sin, out=keys[:, start:])
            values[:, start:] = v
            fastnorm.attention(fastnorm.rope(q, cos, sin), keys, values, causal=True, out=context_heads)
            normed, x = fastnorm.add_rms_norm(fastnorm.linear(context, from_context), x, mlp_norm)
            fastnorm.linear(normed, to_gate_up, out=gate_up)
            normed, x = fastnorm.add_rms_norm(fastnorm.linear(fastnorm.swiglu(gate, up), down), x, next_norm)
        return fastnorm.linear(normed[-1:], self.to_logits)[0]


def generate(
    model: Callable[[list[int], int], np.ndarray], tokens: list[int], count: int, start: int = 0
) -> Iterator[int]:
    """Yield the likeliest next token `count` times. `tokens` follow the first `start` ones in the model's cache."""
    for _ in range(count):
        token = int(model(tokens, start).argmax())
        yield token
        tokens, start = [token], start + len(tokens)


def main() -> None:
    """Print the answer as it comes, then the decoding speed."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    parser = argparse.ArgumentParser(description="Answer a question with SmolLM2-135M-Instruct.")
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--tokens", type=int, default=128, help="the most tokens to generate")
    parser.add_argument("--quantize", choices=["int8", "q8_0", "q4_0"], help="the weights' format; q8_0 loses least")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prompt = tokenizer.encode(CHAT.format(args.question)).ids
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    model = SmolLM(weights, capacity=len(prompt) + args.tokens, quantize=args.quantize)
    model(prompt[:1], 0)  # compiles the one-token kernels before the clock starts

    stream, arrivals = DecodeStream(skip_special_tokens=True), []
    for token in generate(model, prompt, args.tokens):
        arrivals.append(time.perf_counter())
        if token == END_OF_TURN:
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    if len(arrivals) > 1:
        print(f"\n\n{(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens per second")


if __name__ == "__main__":
    main()
