"""What a planner writes: the kernels to run, their jobs, and the memory between them."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, SupportsInt

from fastnorm._plan.arguments import UnsupportedTypeError
from fastnorm._plan.operand import Address, Operand, Shape, Table, contiguous_strides
from fastnorm._plan.size import Condition, Size, choose, flag, larger, smaller
from fastnorm._runtime import program, target, tuning
from fastnorm._runtime.board import BOARD_BYTES, JOB, KERNEL, RECORD_BYTES, Launch
from fastnorm._runtime.machine import WORD
from fastnorm._runtime.objects import array_constructor
from fastnorm._runtime.program import FIRST_ARRAY_BASE, NULL_BASE, TABLES_BASE, WORKSPACE_BASE, Header
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._runtime.threads import Team
from fastnorm._simd.element import FLOAT64, INDEX, Element
from fastnorm._simd.function import Kernel, Parameter, kernel_address, map_leaves
from fastnorm._simd.scratch import declared
from fastnorm._simd.value import Int, Value, ceil_div, round_up


def memory_cycles(nbytes: int) -> int:
    return nbytes // tuning.Memory.BYTES_PER_CYCLE


def streams(nbytes: int) -> int:
    """Whether a launch that moves this many bytes should store past the caches, which would not hold its results."""
    return flag(nbytes > target.L3_BYTES)


def planned(number: Int) -> int:
    """What a job's own method made of a planner's numbers."""
    assert not isinstance(number, Value)
    return number


def check_allocation(shape: Shape, element: Element) -> None:
    """A program's words have 64 bits. A smaller array that is still too large fails when the call allocates it."""
    if math.prod(larger(size, 1) for size in shape) * element.size >= 1 << 60:
        raise MemoryError(f"cannot allocate an array of shape {shape} and type {element.name}")


class Plan:
    """The program for one call, whose arrays take the first bases."""

    def __init__(self, arrays: int, team: Team) -> None:
        self.threads, self._team = team.threads, team
        self.deferred: list[Callable[[], None]] = []  # planned after all else
        self.origin = 0  # of the next launches
        self.in_place: set[tuple[int, int]] = set()
        self.outs_are_disjoint = False  # known, so their extents may interleave
        self._first_new = self._next_base = FIRST_ARRAY_BASE + arrays  # results that each call allocates
        self._launches: list[list[int]] = []
        self._kernels: list[SupportsInt] = []  # of the launches, which compile while the planning goes on
        self._tables = [0]
        self._status = TABLES_BASE  # whose first word stays 0
        self._shared_bytes = self._scratch_bytes = 0

    def result(
        self, name: str, out: Operand | None, shape: Shape, element: Element, axes: Sequence[int] = ()
    ) -> Operand:
        """The array that the call returns: `out`, or a new one whose `axes` lie in this order, by default C's."""
        if out is None:
            check_allocation(shape, element)
            self._next_base += 1
            return Operand(self._next_base - 1, element, shape, contiguous_strides(shape, axes))
        if out.shape != shape:
            raise ValueError(f"{name} has shape {out.shape}, expected {shape}")
        if out.element is not element:
            raise UnsupportedTypeError(f"{name} has type {out.element.name}, expected {element.name}")
        return out

    def temporary(self, shape: Shape, element: Element, axes: Sequence[int] = ()) -> Operand:
        """Memory that passes from one launch to later ones."""
        check_allocation(shape, element)
        operand = Operand(WORKSPACE_BASE, element, shape, contiguous_strides(shape, axes), self._shared_bytes)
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
        team = 1 if self._team.is_rehearsal else smaller(team, ceil_div(units, grain))  # no stretch is empty
        words = [0] * JOB
        form = map_leaves(lambda leaf: self._pack(leaf, words), job)
        self._kernels.append(kernel_address(kernel, form))
        words[:JOB] = Launch(0, units, grain, team, cycles, scratch, len(words), self.origin)
        self._launches.append(words)
        self._scratch_bytes = larger(self._scratch_bytes, team * scratch)

    def _pack(self, leaf: Any, words: list[int]) -> Any:
        """Append a job's leaf to its words, and return what stands for it in the job's form."""
        if type(leaf) is Condition:
            return bool(leaf)
        if type(leaf) in (int, Size):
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

    def _result_words(self, result: Operand | None) -> list[int]:
        if result is None or result.base < self._first_new:
            return [result.base if result else NULL_BASE, 0, 0]
        strides = (stride * result.element.size for stride in result.strides)
        return [result.base, id(result.element.dtype), result.ndim, *result.shape, *strides]

    def assemble(
        self, returned: Operand | tuple[Operand | None, ...], arrays: Sequence[Operand], outs: Sequence[Operand]
    ) -> list[int]:
        """The program's words. Of the call's `arrays`, the `outs` must overlap no other unless it was allowed."""
        for finish in self.deferred:
            finish()
        guards = [
            (out.base, *out.extent, other.base, *other.extent, int((out.base, other.base) in self.in_place))
            for out in outs
            for other in arrays
            if other is not out and out.size and other.size
            if not (self.outs_are_disjoint and any(other is each for each in outs))
        ]
        results = returned if isinstance(returned, tuple) else (returned,)
        assert {result.base for result in results if result} >= set(range(self._first_new, self._next_base))
        bases_at = self._shared_bytes + self._scratch_bytes
        header = Header(
            workspace_bytes=RECORD_BYTES + BOARD_BYTES + bases_at + self._next_base * WORD,
            shared_bytes=self._shared_bytes,
            bases_at=bases_at,
            status=self._status,
            pool=program.load(),
            openmp=self._team.openmp,
            array_constructor=array_constructor(),
            table_words=len(self._tables),
            guards=len(guards),
            results=len(results),
            is_tuple=int(isinstance(returned, tuple)),
            launches=len(self._launches),
        )
        for launch, kernel in zip(self._launches, self._kernels, strict=True):
            launch[KERNEL] = int(kernel)
        parts = header, self._tables, *guards, *map(self._result_words, results), *self._launches
        return [word for part in parts for word in part]


_INTEGER, _FLOAT = Parameter(INDEX, is_pointer=False), Parameter(FLOAT64, is_pointer=False)
