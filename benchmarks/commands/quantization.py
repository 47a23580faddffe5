"""Measure what each quantised format costs MiniLM and SmolLM2, and write the table into docs/accuracy.md.

Downloads both models (360 MB). Nothing is timed.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from examples import minilm, smollm

from ..harness import report

FORMATS = "int8", "q8_0", "q4_0"
QUESTIONS = [
    smollm.QUESTION,
    "Write a Python function that reverses a string.",
    "What is the capital of France, and what is it known for?",
    "Tell me a short story about a lighthouse keeper.",
    "How do I cook rice?",
    "Explain the difference between a virus and a bacterium.",
]
WORDS = ["cat", "yes", "OK.", "Paris", "42", "hello"]  # which suffer most, with few tokens to average over
TEXTS = [*WORDS, *minilm.SENTENCES, *QUESTIONS, " ".join([*minilm.SENTENCES, *QUESTIONS])]
ANSWER_TOKENS = 64


def published(repository: str) -> tuple[dict[str, np.ndarray], Tokenizer]:
    """Return a model's weights, and a tokenizer that does not pad."""
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    return load_file(hf_hub_download(repository, "model.safetensors")), tokenizer


def embedding_cells() -> Iterator[list[str]]:
    """For each format, the mean and the smallest cosine of a text's embedding with the float32 one."""
    weights, tokenizer = published(minilm.MODEL)
    texts = [encoding.ids for encoding in tokenizer.encode_batch(TEXTS)]
    exact = minilm.embed(minilm.MiniLM(weights), texts)
    for format in FORMATS:
        cosines = np.vecdot(minilm.embed(minilm.MiniLM(weights, quantize=format), texts), exact)
        yield [f"{cosines.mean():.4f}", f"{cosines.min():.4f}"]


def log_probabilities(model: smollm.SmolLM, chats: list[tuple[list[int], list[int]]]) -> np.ndarray:
    """Of every next token, at each position of the answers, with the given answers read so far."""
    rows = []
    for prompt, answer in chats:
        rows.append(model(prompt, 0))
        rows += [model([token], start) for start, token in enumerate(answer[:-1], len(prompt))]
    logits = np.array(rows, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def decoding_cells() -> Iterator[list[str]]:
    """For each format, the mean KL divergence from the unquantised model, and how often both choose one token."""
    weights, tokenizer = published(smollm.MODEL)
    prompts = [tokenizer.encode(smollm.CHAT.format(question)).ids for question in QUESTIONS]
    capacity = max(map(len, prompts)) + ANSWER_TOKENS
    plain, chats = smollm.SmolLM(weights, capacity), []
    for prompt in prompts:
        tokens = smollm.generate(plain, prompt, ANSWER_TOKENS)
        chats.append((prompt, list(itertools.takewhile(lambda token: token != smollm.END_OF_TURN, tokens))))
    exact = log_probabilities(plain, chats)
    for format in FORMATS:
        rounded = log_probabilities(smollm.SmolLM(weights, capacity, quantize=format), chats)
        divergence = np.vecdot(np.exp(exact), exact - rounded).mean()
        yield [f"{divergence:.4f}", f"{np.mean(exact.argmax(1) == rounded.argmax(1)):.0%}"]


def main() -> None:
    """Run the command."""
    args = report.command_line(__doc__).parse_args()
    header = ["Format", "MiniLM: mean cosine", "Smallest cosine", "SmolLM2: mean KL divergence", "Same likeliest token"]
    cells = zip(FORMATS, embedding_cells(), decoding_cells(), strict=True)
    rows = [[f'`"{format}"`', *embedding, *decoding] for format, embedding, decoding in cells]
    text = f"{report.provenance('benchmarks.commands.quantization')}\n\n{report.table(header, rows)}"
    print(text)
    report.publish(args.docs / "accuracy.md", "quantization", text)


if __name__ == "__main__":
    main()
