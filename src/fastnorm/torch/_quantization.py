"""Which format each of a model's matrices gets."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastnorm._graph.quantize import Quantize, format_for

_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag


class Matrix(NamedTuple):
    """Or a stack of them."""

    weight: Tensor
    is_transposed: bool

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1 - self.is_transposed]

    @property
    def outputs(self) -> int:
        return self.weight.shape[self.is_transposed - 2]


def _with_owners(name: str) -> list[str]:
    """``a.b.weight`` also answers to ``a.b`` and ``a``."""
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def names_of(model: nn.Module) -> list[str]:
    return [
        name
        for name, _ in (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    ]


def _declared_vocabularies(model: nn.Module) -> set[int]:
    sizes = (getattr(vars(module).get("config"), "vocab_size", None) for module in model.modules())
    return {size for size in sizes if isinstance(size, int)}


def _make_logits(model: nn.Module, matrices: Sequence[Matrix]) -> list[bool]:
    """Such a layer is tied to an embedding, or has an output for each word and feeds no other layer."""
    tables = [module for module in model.modules() if isinstance(module, _EMBEDDINGS)]
    tied = {id(weight) for table in tables for weight in table.parameters()}
    vocabularies = {table.num_embeddings for table in tables} | _declared_vocabularies(model)
    last_widths = vocabularies - {matrix.inputs for matrix in matrices}
    found = [id(matrix.weight) in tied or matrix.outputs in last_widths for matrix in matrices]
    if matrices and vocabularies:
        found[-1] |= matrices[-1].outputs >= max(vocabularies)  # padded, or by chance as wide as a hidden layer
    return found


def _routers(model: nn.Module) -> Iterator[Tensor]:
    """The weights beside a mixture's experts that score them, or gate a shared one. Rounding would choose others."""
    for module in model.modules():
        experts: Any = module._modules.get("experts")
        count = len(experts) if isinstance(experts, Sized) else getattr(experts, "num_experts", None)
        beside = [each.parameters() for each in module.children() if each is not experts] if count else []
        for weight in itertools.chain(*beside, module.parameters(recurse=False) if count else ()):
            if weight.dim() == 2 and len(weight) in (1, count):
                yield weight


def _names_by_weight(model: nn.Module) -> dict[int, list[str]]:
    names: dict[int, list[str]] = collections.defaultdict(lambda: [""])  # the model's own name
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[id(weight)] += _with_owners(name)
    return names


def choose_formats(model: nn.Module, matrices: Sequence[Matrix], quantize: Quantize) -> list[str | None]:
    if quantize is None:
        return [None] * len(matrices)
    names, spared = _names_by_weight(model), set(map(id, _routers(model) if isinstance(quantize, str) else ()))
    return [
        None if id(weight) in spared else format_for(quantize, names[id(weight)], makes_logits)
        for (weight, _), makes_logits in zip(matrices, _make_logits(model, matrices), strict=True)
    ]


def table_formats(model: nn.Module, quantize: Quantize) -> Iterator[tuple[Any, str | None]]:
    """Of each vocabulary's table, and of any other that a mapping names in full."""
    if quantize is None:
        return
    names, vocabularies = _names_by_weight(model), _declared_vocabularies(model)
    named = quantize if isinstance(quantize, Mapping) else ()
    for name, table in model.named_modules():
        if isinstance(table, nn.Embedding) and table.max_norm is None:  # which would write to it
            weight = table._parameters.get("weight")
            if table.num_embeddings in vocabularies or name in named or f"{name}.weight" in named:
                yield weight, format_for(quantize, names[id(weight)], makes_logits=True)
