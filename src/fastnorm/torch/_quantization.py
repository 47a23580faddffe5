"""Which format each of a model's matrices gets."""

import collections
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn

import fastnorm

Quantize = str | Mapping[str, str | None] | None

_FOR_LOGITS = "q8_0"  # GPT-2's perplexity grows by 15% if that layer has int8, and 24-fold if it has q4_0
_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag


class Matrix(NamedTuple):
    weight: Tensor
    is_transposed: bool

    @property
    def inputs(self) -> int:
        return self.weight.shape[not self.is_transposed]

    @property
    def outputs(self) -> int:
        return self.weight.shape[self.is_transposed]


def _with_owners(name: str) -> list[str]:
    """``a.b.weight`` also answers to ``a.b`` and ``a``."""
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def check_quantize(quantize: Quantize, model: nn.Module) -> None:
    for format in quantize.values() if isinstance(quantize, Mapping) else [quantize]:
        fastnorm.pack_weight([[0.0]], quantize=format)  # refuses an unknown format
    if isinstance(quantize, Mapping):
        named = *model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)
        for pattern in quantize:
            if not isinstance(pattern, str):
                raise TypeError(f"quantize has the key {pattern!r}, expected a pattern as a str")
            if not any(fnmatchcase(name, pattern) for name, _ in named):
                raise ValueError(
                    f"quantize has the pattern {pattern!r}, expected one that matches a module or a weight"
                )


def _make_logits(model: nn.Module, matrices: Sequence[Matrix]) -> list[bool]:
    """Such a layer is tied to an embedding, or has an output for each word and feeds no other layer."""
    tables = [module for module in model.modules() if isinstance(module, _EMBEDDINGS)]
    tied = {id(weight) for table in tables for weight in table.parameters()}
    declared = (getattr(vars(module).get("config"), "vocab_size", None) for module in model.modules())
    vocabularies = {table.num_embeddings for table in tables} | {size for size in declared if isinstance(size, int)}
    last_widths = vocabularies - {matrix.inputs for matrix in matrices}
    found = [id(matrix.weight) in tied or matrix.outputs in last_widths for matrix in matrices]
    if matrices and vocabularies:
        found[-1] |= matrices[-1].outputs >= max(vocabularies)  # padded, or by chance as wide as a hidden layer
    return found


def choose_formats(model: nn.Module, matrices: Sequence[Matrix], quantize: Quantize) -> list[str | None]:
    if quantize is None:
        return [None] * len(matrices)
    if isinstance(quantize, str):
        return [_FOR_LOGITS if is_delicate else quantize for is_delicate in _make_logits(model, matrices)]
    names: dict[int, list[str]] = collections.defaultdict(lambda: [""])  # the model's own name
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)] += _with_owners(name)

    def first_match(weight: Tensor) -> str | None:
        matches = (pattern for pattern in quantize if any(fnmatchcase(name, pattern) for name in names[id(weight)]))
        return next((quantize[pattern] for pattern in matches), None)

    return [first_match(matrix.weight) for matrix in matrices]
