"""Chat with a language model, from a GGUF file or from its name on Hugging Face. An empty line ends the chat.

    python examples/chat.py [model.gguf | NAME] [--quantize q8_0] [--tokens 256]

Needs the `gguf` extra. Without a model, the first run downloads SmolLM2-135M-Instruct (270 MB).
"""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import torch
import transformers

import fastnorm.torch


def load(name: str, quantize: str | None) -> tuple[Any, Any]:
    """Return the model and its tokenizer."""
    if (path := Path(name)).suffix == ".gguf":
        model = fastnorm.torch.load_gguf(path)
        return model, transformers.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    fastnorm.torch.optimize(model, quantize=quantize, inplace=True)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def answer(model: Any, tokenizer: Any, messages: list[dict[str, str]], tokens: int) -> str:
    """Print the next message as it is made, and return it."""
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    ids = model.generate(**prompt, max_new_tokens=tokens, streamer=streamer)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    """Run the chat."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["int8", "q8_0", "q4_0"], help="for a model that is given by name")
    parser.add_argument("--tokens", type=int, default=256, help="the most in one answer")
    args = parser.parse_args()
    (model, tokenizer), messages = load(args.model, args.quantize), []
    if not tokenizer.chat_template:
        parser.error(f"{args.model} has no chat template")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while question := input("> "):
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": answer(model, tokenizer, messages, args.tokens)})


if __name__ == "__main__":
    main()
