"""The memory that one thread has to itself during a launch.

A job declares it once, in its method `scratch`. The plan reserves that much, and the kernel receives a pointer to each
buffer after its other arguments. It has no way to take more.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.element import BYTE, Element
from fastnorm._simd.memory import Pointer
from fastnorm._simd.value import Bool, Int, Value, round_up, select


class Buffer(NamedTuple):
    element: Element
    size: Int  # in elements
    is_needed: Bool = True

    @property
    def nbytes(self) -> Int:
        """Each starts on a cache line."""
        nbytes = round_up(self.size * self.element.size, CACHE_LINE)
        return select(self.is_needed, nbytes, 0) if isinstance(self.is_needed, Value) else self.is_needed * nbytes


def declared(job: object) -> Sequence[Buffer]:
    return job.scratch() if hasattr(job, "scratch") else ()


def carve(memory: Pointer, buffers: Sequence[Buffer]) -> Iterator[Pointer]:
    memory = memory.view(BYTE)
    for buffer in buffers:
        yield memory.view(buffer.element)
        memory += buffer.nbytes
