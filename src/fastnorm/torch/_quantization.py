"""Which format each of a model's matrices gets."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fastnorm._graph.quantize import Quantize, format_for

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


def names_of(model: nn.Module) -> list[str]:
    return [
        name
        for name, _ in (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    ]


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
    names: dict[int, list[str]] = collections.defaultdict(lambda: [""])  # the model's own name
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)] += _with_owners(name)
    pairs = zip(matrices, _make_logits(model, matrices), strict=True)
    return [format_for(quantize, names[id(matrix.weight)], makes_logits) for matrix, makes_logits in pairs]
