"""The option `quantize` of both front ends: which format each of a model's matrices gets."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeAlias

from fastnorm._ops.gemm.quantized.packed_blocks import format_named

Quantize: TypeAlias = str | Mapping[str, str | None] | None

_FOR_LOGITS = "q8_0"  # GPT-2's perplexity grows by 15% if that layer has int8, and 24-fold if it has q4_0


def check_quantize(quantize: Quantize, names: Collection[str]) -> None:
    for format in quantize.values() if isinstance(quantize, Mapping) else [quantize]:
        if format is not None:
            format_named("quantize", format)
    for pattern in quantize if isinstance(quantize, Mapping) else ():
        if not isinstance(pattern, str):
            raise TypeError(f"quantize has the key {pattern!r}, expected a pattern as a str")
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"quantize has the pattern {pattern!r}, expected one that matches a module or a weight")


def format_for(quantize: Quantize, names: Iterable[str], makes_logits: bool) -> str | None:
    """For a matrix that answers to these names."""
    if not isinstance(quantize, Mapping):
        return _FOR_LOGITS if quantize and makes_logits else quantize
    names = list(names)
    return next((quantize[each] for each in quantize if any(fnmatchcase(name, each) for name in names)), None)
