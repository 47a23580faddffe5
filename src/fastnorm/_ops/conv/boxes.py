"""Cutting a convolution's output positions into boxes."""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._simd.control import loop
from fastnorm._simd.value import Int, Value, ceil_div, minimum, unravel


class Extent(NamedTuple):
    """Counts of samples and of positions."""

    samples: Int
    depth: Int
    height: Int
    width: Int

    @property
    def volume(self) -> Int:
        return self.samples * self.depth * self.height * self.width

    def row_start(self, n: Int, d: Int, h: Int) -> Int:
        """In C order."""
        return ((n * self.depth + d) * self.height + h) * self.width


class Box(NamedTuple):
    first: Extent
    size: Extent


class Boxes(NamedTuple):
    whole: Extent
    block: Extent
    gap: Int = 0  # the extra slots of the width

    @property
    def counts(self) -> list[Int]:
        return [ceil_div(size, block) for size, block in zip(self.whole, self.block, strict=True)]

    @property
    def total(self) -> Int:
        samples, depth, height, width = self.counts
        return samples * depth * height * width

    @property
    def sample_row(self) -> Int:
        return self.block.width + self.gap

    @property
    def row(self) -> Int:
        """From one height slot to the next."""
        return self.block.samples * self.sample_row

    def length(self, size: Extent) -> Int:
        """Of the sheet of a box, up to the last position that it holds."""
        return (size.height - 1) * self.row + (size.samples - 1) * self.sample_row + size.width

    def box(self, index: Int) -> Box:
        first = [at * block for at, block in zip(unravel(index, *self.counts[1:]), self.block, strict=True)]
        count = [minimum(size - at, block) for at, size, block in zip(first, self.whole, self.block, strict=True)]
        return Box(Extent(*first), Extent(*count))


def each_place(size: Extent) -> Iterator[tuple[Value, Value, Value, Value]]:
    """In C order."""
    for n in loop(size.samples):
        for d in loop(size.depth):
            for h in loop(size.height):
                for w in loop(size.width):
                    yield n, d, h, w
