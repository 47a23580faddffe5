"""asv: `generate` from a GGUF file, which has SmolLM2-135M's widths and seeded weights."""

import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

from .harness.contest import optional

_CONFIG = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e5,
    "tie_word_embeddings": True,
}
_PEAK_KIB = """
import re, sys, torch, gguf, fastnorm.torch
from transformers import LlamaForCausalLM

def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])

imports = peak()
fastnorm.torch.load_gguf(sys.argv[1]).generate(torch.arange(8)[None], max_new_tokens=16)
print(peak() - imports)
"""


class Generation:
    """Without a download."""

    param_names = ("format",)
    params = (["bf16", "q4_0"],)
    timeout = 600

    def setup(self, format: str) -> None:
        self.folder = tempfile.TemporaryDirectory()  # first, since asv tears down after a skip too
        self.torch, transformers = optional("torch"), optional("transformers")
        with self.torch.device("meta"):
            empty = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_CONFIG))
        rng = np.random.default_rng(0)
        weights = {name: (rng.random(each.shape, np.float32) - 0.5) / 10 for name, each in empty.named_parameters()}
        self.path = Path(self.folder.name, "model.gguf")
        optional(".gguf_file").write_gguf(self.path, weights, _CONFIG, format)

    def teardown(self, format: str) -> None:
        self.folder.cleanup()

    def _milliseconds(self, prompt: int, made: int) -> float:
        model, ids = optional("fastnorm.torch").load_gguf(self.path), self.torch.arange(prompt)[None]
        return 1e3 * min(timeit.repeat(lambda: model.generate(ids, max_new_tokens=made), number=1, repeat=4))

    def track_decoding(self, format: str) -> float:
        return self._milliseconds(8, 64) / 64

    def track_prompt(self, format: str) -> float:
        return self._milliseconds(512, 1) / 512

    def track_peak_memory(self, format: str) -> float:
        """The second process finds its kernels compiled."""
        return min(int(subprocess.check_output([sys.executable, "-c", _PEAK_KIB, self.path])) for _ in range(2)) / 1024

    track_decoding.unit = track_prompt.unit = "ms for a token"
    track_peak_memory.unit = "MiB beyond the imports"
