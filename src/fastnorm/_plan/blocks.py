"""Cutting work into blocks, and picking among the ways to do so."""

from collections.abc import Iterable, Iterator, Sequence

from fastnorm._plan.size import choose, smaller
from fastnorm._simd.value import ceil_div, round_up


def even_block(count: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal blocks of at most about `most`."""
    return round_up(ceil_div(count, ceil_div(count, most)), multiple) if count else 1


def up_to(sizes: Iterable[int], whole: int) -> Iterator[int]:
    """Of some growing block sizes, those worth trying: all that hold the whole are the same block."""
    for size in sizes:
        yield size
        if size >= whole:
            return


def cheapest(candidates: Iterable[tuple[int, Sequence[int]]]) -> list[int]:
    """Of (cost, sizes), the sizes of the first that costs least."""
    (lowest, first), *others = candidates
    best = list(first)
    for cost, sizes in others:
        best = [choose(cost < lowest, new, old) for new, old in zip(sizes, best, strict=True)]
        lowest = smaller(lowest, cost)
    return best
