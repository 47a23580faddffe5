"""Measure SmolLM2's perplexity from each type of GGUF file, here and in llama.cpp, for docs/accuracy.md.

Downloads the model (270 MB), and needs llama-cpp-python. Nothing is timed.
"""

import pydoc_data.topics
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fastnorm.torch
from examples.smollm import MODEL

from ..contenders import with_llama_cpp
from ..harness import hub, report
from ..harness.gguf_file import write_gguf

FILE_TYPES = "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0"
RUNS, LENGTH = 8, 512


def perplexity(logits: Iterable[Any], texts: np.ndarray) -> float:
    """Of every token but the first of each text."""
    losses = [
        torch.nn.functional.cross_entropy(torch.as_tensor(each[:-1]), torch.tensor(text[1:]))
        for each, text in zip(logits, texts, strict=True)
    ]
    return torch.stack(losses).mean().exp().item()


def row(path: Path, texts: np.ndarray) -> list[str]:
    """The file's size, each library's perplexity, and their difference."""
    model = fastnorm.torch.load_gguf(path)
    ours = perplexity((model(torch.tensor(text[None])).logits[0] for text in texts), texts)
    theirs = perplexity(with_llama_cpp.every_logit(path, texts, model.config.vocab_size), texts)
    return [f"{path.stat().st_size / 2**20:.0f}", f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs - 1:+.1%}"]


def main() -> None:
    """Run the command."""
    args = report.command_line(__doc__).parse_args()
    prose = " ".join(pydoc_data.topics.topics["types"].split())
    texts = np.reshape(hub.tokenizer(MODEL).encode(prose).ids[: RUNS * LENGTH], (RUNS, LENGTH))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source, *others = paths = [Path(folder, f"{file_type}.gguf") for file_type in FILE_TYPES]
        write_gguf(source, hub.weights(MODEL), hub.config(MODEL), None)
        for path in others:
            with_llama_cpp.quantize_file(source, path, path.stem)
        rows = [[path.stem, *row(path, texts)] for path in paths]
    header = ["File", "MiB", "fastnorm's perplexity", "llama.cpp's", "Difference"]
    text = f"{report.provenance('benchmarks.commands.perplexity')}\n\n{report.table(header, rows)}"
    print(text)
    report.publish(args.docs / "accuracy.md", "perplexity", text)


if __name__ == "__main__":
    main()
