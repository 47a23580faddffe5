"""Embed sentences with all-MiniLM-L6-v2, a BERT encoder, and print their cosine similarities.

    python examples/minilm.py ["a sentence" "another one" ...] [--quantize int8]

Needs the `examples` extra. The first run downloads the model (90 MB).
"""

import argparse

import numpy as np

import fastnorm

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256
EPS = 1e-12
SENTENCES = [
    "A cat is asleep on the sofa.",
    "The kitten naps on a couch.",
    "Interest rates rose again this quarter.",
    "The central bank has made borrowing dearer for the second time this year.",
]

Weights = dict[str, np.ndarray]


def dense(weights: Weights, quantize: str | None, *names: str) -> tuple[fastnorm.PackedWeight, np.ndarray]:
    """Stack layers that read the same input, so that one product serves them all, and pack the result once."""
    weight, bias = (np.concatenate([weights[f"{name}.{part}"] for name in names]) for part in ("weight", "bias"))
    return fastnorm.pack_weight(weight, quantize=quantize), bias


def norm(weights: Weights, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and bias of a layer norm."""
    return weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]


class MiniLM:
    """The encoder, from weights under their published names."""

    def __init__(self, weights: Weights, layers: int = 6, heads: int = 12, quantize: str | None = None) -> None:
        self.heads = heads
        self.words = weights["embeddings.word_embeddings.weight"]
        # Every token of a lone sentence has type 0, so that embedding is added here, once.
        self.positions = (
            weights["embeddings.position_embeddings.weight"] + weights["embeddings.token_type_embeddings.weight"][0]
        )
        self.first_norm = norm(weights, "embeddings")
        self.layers = [
            (
                dense(weights, quantize, *(f"{layer}.attention.self.{name}" for name in ("query", "key", "value"))),
                dense(weights, quantize, f"{layer}.attention.output.dense"),
                norm(weights, f"{layer}.attention.output"),
                dense(weights, quantize, f"{layer}.intermediate.dense"),
                dense(weights, quantize, f"{layer}.output.dense"),
                norm(weights, f"{layer}.output"),
            )
            for layer in (f"encoder.layer.{i}" for i in range(layers))
        ]
        self.hidden_width = len(weights["encoder.layer.0.intermediate.dense.bias"])

    def __call__(self, ids: np.ndarray, real: np.ndarray) -> np.ndarray:
        """Map (batch, length) token ids to (batch, length, width) states. `real` is false for padding."""
        words = self.words[ids]
        batch, length, width = words.shape
        positions = fastnorm.broadcast_to(self.positions[:length], words.shape)
        x, summed = fastnorm.add_layer_norm(words, positions, *self.first_norm, eps=EPS)

        # All layers share these buffers. The heads are views of them: splitting and merging copies nothing.
        context = np.empty_like(x)
        qkv = np.empty((batch, length, 3 * width), x.dtype)
        hidden = np.empty((batch, length, self.hidden_width), x.dtype)
        q, k, v = qkv.reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        context_heads = context.reshape(batch, length, self.heads, -1).swapaxes(1, 2)
        mask = None if real.all() else real[:, None, None, :]

        for to_qkv, from_context, attention_norm, up, down, output_norm in self.layers:
            fastnorm.linear(x, *to_qkv, out=qkv)
            fastnorm.attention(q, k, v, mask=mask, out=context_heads)
            fastnorm.linear(context, *from_context, residual=x, out=summed)
            fastnorm.layer_norm(summed, *attention_norm, eps=EPS, out=x)
            fastnorm.linear(x, *up, activation="gelu", out=hidden)
            fastnorm.linear(hidden, *down, residual=x, out=summed)
            fastnorm.layer_norm(summed, *output_norm, eps=EPS, out=x)
        return x


def embed(model: MiniLM, sentences: list[list[int]]) -> np.ndarray:
    """Pad tokenised sentences into one batch, and pool each one's states into a unit vector."""
    lengths = np.array([len(tokens) for tokens in sentences])
    real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(real.shape, np.int64)
    ids[real] = np.concatenate(sentences)
    pooled = fastnorm.sum(model(ids, real) * real[..., None], axis=1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def main() -> None:
    """Print the similarity of each pair of sentences."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Print the cosine similarities of sentences, by MiniLM.")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--quantize", choices=["int8", "q8_0", "q4_0"], help="the weights' format; int8 is fastest")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    model = MiniLM(load_file(hf_hub_download(MODEL, "model.safetensors")), quantize=args.quantize)
    vectors = embed(model, [encoding.ids for encoding in tokenizer.encode_batch(args.sentences)])
    for sentence, row in zip(args.sentences, fastnorm.matmul(vectors, vectors.T), strict=True):
        print(*(f"{similarity:5.2f}" for similarity in row), "", sentence)


if __name__ == "__main__":
    main()
