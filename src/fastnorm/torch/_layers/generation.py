"""The logits processors of `transformers` that ban a few tokens: theirs search the whole vocabulary at every step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# By a processor's class: the attributes that hold its tokens and its bounds, and whether it applies at a length.
_BANS: dict[str, tuple[tuple[str, ...], Callable[..., bool]]] = {
    "MinLengthLogitsProcessor": (("eos_token_id", "min_length"), lambda length, least: length < least),
    "MinNewTokensLengthLogitsProcessor": (
        ("eos_token_id", "prompt_length_to_skip", "min_new_tokens"),
        lambda length, prompt, least: length - prompt < least,
    ),
    "SuppressTokensLogitsProcessor": (("suppress_tokens",), lambda length: True),
    "SuppressTokensAtBeginLogitsProcessor": (("begin_suppress_tokens", "begin_index"), lambda length, at: length == at),
}


def _banned(processor: Any, length: int, vocabulary: int) -> list[int] | None:
    """None for any other processor."""
    kind = type(processor)
    if kind.__name__ not in _BANS or kind.__call__.__module__ != "transformers.generation.logits_process":
        return None
    names, applies = _BANS[kind.__name__]
    tokens, *bounds = map(vars(processor).get, names)
    if type(tokens) is not Tensor or tokens.dtype is not torch.int64 or None in bounds:
        return None
    return [token for token in tokens.flatten().tolist() if 0 <= token < vocabulary] if applies(length, *bounds) else []


@functools.cache
def _quick_class(stock: Any) -> Any:
    def process(self: Any, input_ids: Tensor, scores: Tensor, **keywords: Any) -> Tensor:
        for processor in self:
            if (banned := _banned(processor, input_ids.shape[-1], scores.shape[-1])) is None:
                scores = stock([processor])(input_ids, scores, **keywords)
            else:
                scores = scores.index_fill(
                    -1, torch.tensor(banned, dtype=torch.int64, device=scores.device), -torch.inf
                )
        return scores

    return type(stock.__name__, (stock,), {"__call__": process})


def quick_processors(stock: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    """The same processors in the same order, in a list that applies those above by index."""
    processors = stock(model, *args, **kwargs)
    kind: Any = type(processors)
    return _quick_class(kind)(processors)
