"""The sizes that convolutions and pools take for each spatial axis."""

from collections.abc import Sequence
from typing import Any

from fastnorm._plan.arguments import flat, integers

Sizes = int | Sequence[int]


def for_each_axis(name: str, sizes: Sizes, rank: int, least: int) -> tuple[int, ...]:
    """PyTorch lets one size, or a sequence of one, stand for all."""
    given = flat(name, integers(name, sizes))
    if len(given) not in (1, rank) or min(given) < least:
        raise ValueError(f"{name} is {sizes}, expected 1 or {rank} sizes of at least {least}")
    return given if len(given) == rank else given * rank


def padding_of(padding: Any, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Before and after. As in the array functions, an axis may have a pair."""
    if not isinstance(padding, (list, tuple)) or not any(isinstance(each, (list, tuple)) for each in padding):
        sizes = for_each_axis("padding", padding, rank, 0)
        return sizes, sizes
    before, after = zip(*[for_each_axis("padding", each, 2, 0) for each in padding], strict=True)
    return for_each_axis("padding", before, rank, 0), for_each_axis("padding", after, rank, 0)
