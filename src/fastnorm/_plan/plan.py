"""What a planner writes: the kernels to run, their jobs, and the memory between them."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnorm._plan.arguments import UnsupportedTypeError
from fastnorm._plan.operand import Address, Operand, Shape, Table, contiguous_strides
from fastnorm._plan.size import choose, larger, smaller
from fastnorm._runtime import program, target, tuning
from fastnorm._runtime.machine import WORD
from fastnorm._runtime.parallel import Launch
from fastnorm._runtime.program import FIRST_ARRAY_BASE, TABLES_BASE, WORKSPACE_BASE, Header
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.element import FLOAT64, INDEX, Element
from fastnorm._simd.function import Kernel, Parameter, kernel_address, map_leaves
from fastnorm._simd.scratch import declared
from fastnorm._simd.value import Int, Value, ceil_div, round_up


def memory_cycles(nbytes: int) -> int:
    return nbytes // tuning.Memory.BYTES_PER_CYCLE


def streams(nbytes: int) -> int:
    """Whether a launch that moves this many bytes should store past the caches, which would not hold its results."""
    return choose(nbytes > target.L3_BYTES, 1, 0)


def planned(number: Int) -> int:
    """What a job's own method made of a planner's numbers."""
    assert not isinstance(number, Value)
    return number


def _check_allocation(shape: Shape, element: Element) -> None:
    """Fail before planning, whose cost and whose 64-bit words both assume sizes that fit in memory."""
    nbytes = math.prod(size for size in shape if size) * element.size
    if nbytes >= 1 << 62:
        raise MemoryError(f"cannot allocate an array of shape {shape} and type {element.name}")
    if nbytes >= 1 << 30:
        np.empty(shape, element.dtype)


class Plan:
    """The program for one call, whose arrays take the first bases."""

    def __init__(self, arrays: int, threads: int) -> None:
        self.threads = threads
        self.fresh: list[tuple[Shape, np.dtype]] = []  # results that each call allocates
        self.deferred: list[Callable[[], None]] = []  # planned after all else
        self.in_place: set[tuple[int, int]] = set()
        self._first_fresh = FIRST_ARRAY_BASE + arrays
        self._launches: list[list[int]] = []
        self._tables = [0]
        self._shared_bytes = self._scratch_bytes = 0
        self._team = 1

    def result(self, name: str, out: Operand | None, shape: Shape, element: Element) -> Operand:
        """The array that the call returns: `out`, or a new one."""
        if out is None:
            _check_allocation(shape, element)
            self.fresh.append((shape, element.dtype))
            return Operand(self._first_fresh + len(self.fresh) - 1, element, shape, contiguous_strides(shape))
        if out.shape != shape:
            raise ValueError(f"{name} has shape {out.shape}, expected {shape}")
        if out.element is not element:
            raise UnsupportedTypeError(f"{name} has type {out.element.name}, expected {element.name}")
        return out

    def temporary(self, shape: Shape, element: Element) -> Operand:
        """Memory that passes from one launch to later ones."""
        _check_allocation(shape, element)
        operand = Operand(WORKSPACE_BASE, element, shape, contiguous_strides(shape), self._shared_bytes)
        self._shared_bytes += round_up(operand.nbytes, CACHE_LINE)
        return operand

    def zero(self, element: Element) -> Operand:
        """A scalar, which is the first word of the tables."""
        return Operand(TABLES_BASE, element, (), ())

    def team(self, cycles: int) -> int:
        """The threads that work of about this many cycles deserves."""
        return larger(1, smaller(self.threads, cycles // tuning.Threads.CYCLES_PER_THREAD))

    def run(self, kernel: Kernel, job: tuple[Any, ...], units: Int, cycles: int, align: int = 1) -> None:
        """Add a launch, whose units the threads split at multiples of `align`."""
        units = planned(units)
        if units == 0:
            return
        cycles = smaller(cycles, 1 << 60)
        team = smaller(self.team(cycles), ceil_div(units, align))
        grains = larger(1, smaller(cycles // (team * tuning.Threads.CYCLES_PER_GRAIN), tuning.Threads.MOST_GRAINS))
        grain = round_up(ceil_div(units, team * grains), align)
        scratch = planned(sum(buffer.nbytes for buffer in declared(job)))
        # A page apart, or one core's prefetcher pulls at its neighbour's cache lines.
        apart = round_up(scratch, tuning.PAGE_BYTES) + tuning.PAGE_BYTES
        scratch = choose((team > 1) & (scratch > 0), apart, scratch)
        words = [0] * len(Launch._fields)
        form = map_leaves(lambda leaf: self._pack(leaf, words), job)
        words[: len(Launch._fields)] = Launch(
            kernel_address(kernel, form), units, grain, team, cycles, scratch, len(words)
        )
        self._launches.append(words)
        self._team, self._scratch_bytes = larger(self._team, team), larger(self._scratch_bytes, team * scratch)

    def _pack(self, leaf: Any, words: list[int]) -> Any:
        """Append a job's leaf to its words, and return what stands for it in the job's form."""
        if type(leaf) is int:
            words.append(leaf)
            return _INTEGER
        if type(leaf) is float:
            words += struct.unpack("q", struct.pack("d", leaf))
            return _FLOAT
        if type(leaf) is Table:
            words += TABLES_BASE, len(self._tables) * WORD
            self._tables += leaf.numbers
        elif type(leaf) is Address:
            words += leaf.base, leaf.offset
        else:
            return leaf
        return Parameter(leaf.element, is_pointer=True)

    def assemble(self, guards: Sequence[Sequence[int]]) -> tuple[np.ndarray, int]:
        """The program's words, and the bytes of workspace that it needs."""
        header = Header(
            program.load(), self._team, self._shared_bytes, len(guards), len(self._launches), len(self._tables)
        )
        parts = [header, self._tables, *guards, *self._launches]
        code = np.array([word for part in parts for word in part], np.int64)
        return code, self._shared_bytes + self._scratch_bytes + CACHE_LINE


_INTEGER, _FLOAT = Parameter(INDEX, is_pointer=False), Parameter(FLOAT64, is_pointer=False)
