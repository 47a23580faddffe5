"""The example transformers in careful float32 NumPy: fused projections, 2-D products, work in place."""

import numpy as np

from . import formulas

Weights = dict[str, np.ndarray]

# erfc(z) = polynomial(t) * exp(-z * z) with t = 1 / (1 + P * z), to 1.5e-7 (Abramowitz and Stegun, 7.1.26).
_ERFC_P = 0.3275911
_ERFC_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_GELU_ROWS = 32


def _gelu_in_place(x: np.ndarray) -> None:
    """Apply `max(x, 0) - |x| * erfc(|x| / sqrt(2)) / 2`, a few rows at a time so that the passes stay in cache."""
    for start in range(0, len(x), _GELU_ROWS):
        rows = x[start : start + _GELU_ROWS]
        size = np.abs(rows)
        t = 1 / (1 + _ERFC_P * 0.5**0.5 * size)
        tail = _ERFC_COEFFICIENTS[0] / 2 * t
        for coefficient in _ERFC_COEFFICIENTS[1:]:
            tail += coefficient / 2
            tail *= t
        tail *= size
        size *= size
        size *= -0.5
        tail *= np.exp(size, out=size)
        np.maximum(rows, 0, out=rows)
        rows -= tail


class MiniLM:
    """The twin of `MiniLM` in `examples/minilm.py`."""

    def __init__(self, weights: Weights, layers: int = 6, heads: int = 12) -> None:
        self.heads, self.layers, self.weights = heads, layers, dict(weights)
        for i in range(layers):
            prefix = f"encoder.layer.{i}"
            for part in ("weight", "bias"):
                stacked = [weights[f"{prefix}.attention.self.{name}.{part}"] for name in ("query", "key", "value")]
                self.weights[f"{prefix}.qkv.dense.{part}"] = np.concatenate(stacked)
        for name, weight in self.weights.items():
            if name.endswith("dense.weight"):
                self.weights[name] = np.asfortranarray(weight)  # BLAS is quicker when it need not transpose

    def _dense(self, x: np.ndarray, name: str) -> np.ndarray:
        y = x @ self.weights[f"{name}.dense.weight"].T
        y += self.weights[f"{name}.dense.bias"]
        return y

    def _add_norm(self, x: np.ndarray, residual: np.ndarray, name: str) -> np.ndarray:
        x += residual
        x -= x.mean(-1, keepdims=True)
        x *= 1 / np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + 1e-12)
        x *= self.weights[f"{name}.LayerNorm.weight"]
        x += self.weights[f"{name}.LayerNorm.bias"]
        return x

    def __call__(self, ids: np.ndarray, real: np.ndarray) -> np.ndarray:
        batch, length = ids.shape
        words, positions, types = (
            self.weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
        )
        x = self._add_norm(words[ids], positions[:length] + types[0], "embeddings").reshape(ids.size, -1)
        padding = None if real.all() else np.where(real, 0, -np.inf).astype(np.float32)[:, None, None]
        for i in range(self.layers):
            prefix = f"encoder.layer.{i}"
            qkv = self._dense(x, f"{prefix}.qkv").reshape(batch, length, 3, self.heads, -1)
            q, k, v = np.moveaxis(qkv, (2, 3), (0, 2))
            scores = (q * q.shape[-1] ** -0.5) @ k.mT
            if padding is not None:
                scores += padding
            context = (formulas.softmax(np, scores) @ v).swapaxes(1, 2).reshape(x.shape)
            x = self._add_norm(self._dense(context, f"{prefix}.attention.output"), x, f"{prefix}.attention.output")
            hidden = self._dense(x, f"{prefix}.intermediate")
            _gelu_in_place(hidden)
            x = self._add_norm(self._dense(hidden, f"{prefix}.output"), x, f"{prefix}.output")
        return x.reshape(batch, length, -1)


class SmolLM:
    """The twin of `SmolLM` in `examples/smollm.py`, with the weights widened to float32."""

    def __init__(self, weights: Weights, capacity: int, layers: int = 30, heads: int = 9, kv_heads: int = 3) -> None:
        def wide(prefix: str, *names: str) -> np.ndarray:
            return np.concatenate([weights[f"model.{prefix}{name}.weight"].astype(np.float32) for name in names])

        groups = (
            ["input_layernorm"],
            ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            ["self_attn.o_proj"],
            ["post_attention_layernorm"],
            ["mlp.gate_proj", "mlp.up_proj"],
            ["mlp.down_proj"],
        )
        self.layers = [[wide(f"layers.{i}.", *names) for names in groups] for i in range(layers)]
        self.words, self.last_norm = wide("", "embed_tokens"), wide("", "norm")
        self.heads, self.kv_heads = heads, kv_heads
        width = self.words.shape[1] // heads
        turns = np.exp(1j * np.outer(np.arange(capacity), 1e5 ** (-np.arange(0, width, 2) / width)))
        self.cos, self.sin = turns.real.astype(np.float32), turns.imag.astype(np.float32)
        self.cache = np.zeros((layers, 2, kv_heads, capacity, width), np.float32)

    @staticmethod
    def _norm(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return x * weight / np.sqrt(np.vecdot(x, x)[..., None] / len(weight) + formulas.EPS)

    def __call__(self, tokens: list[int], start: int) -> np.ndarray:
        x, stop = self.words[tokens], start + len(tokens)
        for layer, (keys, values) in zip(self.layers, self.cache[..., :stop, :], strict=True):
            attention_norm, to_qkv, from_context, mlp_norm, to_gate_up, down = layer
            qkv = (self._norm(x, attention_norm) @ to_qkv.T).reshape(len(x), -1, keys.shape[-1]).swapaxes(0, 1)
            qk = formulas.rope(np, qkv[: -self.kv_heads], self.cos[start:stop], self.sin[start:stop])
            keys[:, start:], values[:, start:] = qk[self.heads :], qkv[-self.kv_heads :]
            context = formulas.attention(np, qk[: self.heads], keys, values, causal=True)
            x += context.swapaxes(0, 1).reshape(x.shape) @ from_context.T
            gate_up = (self._norm(x, mlp_norm) @ to_gate_up.T).reshape(len(x), 2, -1)
            x += formulas.swiglu(np, gate_up[:, 0], gate_up[:, 1]) @ down.T
        return self.words @ self._norm(x[-1], self.last_norm)
