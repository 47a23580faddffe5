"""The sizes that convolutions and pools take for each spatial axis."""

from collections.abc import Sequence

from fastnorm._plan.arguments import flat, integers

Sizes = int | Sequence[int]


def for_each_axis(name: str, sizes: Sizes, rank: int, least: int) -> tuple[int, ...]:
    """PyTorch lets one size, or a sequence of one, stand for all."""
    given = flat(name, integers(name, sizes))
    if len(given) not in (1, rank) or min(given) < least:
        raise ValueError(f"{name} is {sizes}, expected 1 or {rank} sizes of at least {least}")
    return given if len(given) == rank else given * rank
