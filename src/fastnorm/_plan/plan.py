"""What a planner writes: the kernels to run, their jobs, and the memory between them."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnorm._plan.arguments import UnsupportedTypeError
from fastnorm._plan.operand import Operand, Shape, contiguous_strides
from fastnorm._runtime import program, target
from fastnorm._runtime.machine import WORD
from fastnorm._runtime.program import FIRST_ARRAY_SLOT, NULL_SLOT, TABLES_SLOT, WORKSPACE_SLOT
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.element import FLOAT64, INDEX, Element
from fastnorm._simd.function import Kernel, Slot, kernel_address, map_leaves
from fastnorm._simd.value import ceil_div, round_up

_CYCLES_PER_THREAD = 5000  # below this, a thread costs more to tell than it saves
_CYCLES_PER_GRAIN = 25_000  # of work that a thread claims at once
_MOST_GRAINS = 16  # for each thread
_BYTES_PER_CYCLE = 20  # from the shared cache
_PAGE = 4096


def memory_cycles(nbytes: int) -> int:
    return nbytes // _BYTES_PER_CYCLE


def streams(nbytes: int) -> int:
    """Whether a step that moves this many bytes should store past the caches, which would not hold its results."""
    return int(nbytes > target.L3_BYTES)


def _check_allocation(shape: Shape, element: Element) -> None:
    """Fail before planning, whose cost and whose 64-bit words both assume sizes that fit in memory."""
    nbytes = math.prod(size for size in shape if size) * element.size
    if nbytes >= 1 << 62:
        raise MemoryError(f"cannot allocate an array of shape {shape} and type {element.name}")
    if nbytes >= 1 << 30:
        np.empty(shape, element.dtype)


class Plan:
    """The program for one call, whose arrays take the first slots."""

    def __init__(self, arrays: int, threads: int) -> None:
        self.threads = threads
        self.fresh: list[tuple[Shape, np.dtype]] = []  # results that each call allocates
        self.deferred: list[Callable[[], None]] = []  # planned after all else
        self.in_place: set[tuple[int, int]] = set()
        self._first_fresh = FIRST_ARRAY_SLOT + arrays
        self._steps: list[list[int]] = []
        self._tables: list[int] = []
        self._table_offsets: list[tuple[list[int], int]] = []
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
        """Memory that passes from one step to later ones."""
        _check_allocation(shape, element)
        operand = Operand(WORKSPACE_SLOT, element, shape, contiguous_strides(shape), self._shared_bytes)
        self._shared_bytes += round_up(operand.nbytes, CACHE_LINE)
        return operand

    def table(self, numbers: Sequence[int]) -> Operand:
        """Integers that live in the program itself."""
        operand = Operand(TABLES_SLOT, INDEX, (len(numbers),), (1,), len(self._tables) * WORD)
        self._tables += numbers
        return operand

    def team(self, cycles: int) -> int:
        """The threads that work of about this many cycles deserves."""
        return max(1, min(self.threads, cycles // _CYCLES_PER_THREAD))

    def run(
        self, kernel: Kernel, job: tuple[Any, ...], units: int, cycles: int, scratch: int = 0, align: int = 1
    ) -> None:
        """Add a step. Threads split its units at multiples of `align`, and each has `scratch` bytes."""
        if units == 0:
            return
        cycles = min(cycles, 1 << 60)
        team = min(self.team(cycles), ceil_div(units, align))
        grains = team * max(1, min(cycles // (team * _CYCLES_PER_GRAIN), _MOST_GRAINS))
        grain = round_up(ceil_div(units, grains), align)
        if team > 1 and scratch:
            scratch = round_up(scratch, _PAGE) + _PAGE  # or one core's prefetcher pulls at its neighbour's lines
        step = [0, units, grain, team, cycles, scratch, 0]
        header = len(step)
        form = map_leaves(lambda leaf: self._pack(leaf, step), job)
        step[0], step[-1 + header] = kernel_address(kernel, form), len(step) - header
        self._steps.append(step)
        self._team, self._scratch_bytes = max(self._team, team), max(self._scratch_bytes, team * scratch)

    def _pack(self, leaf: Any, words: list[int]) -> Any:
        """Append a job's leaf to its words, and return what stands for it in the job's form."""
        if type(leaf) is int:
            words.append(leaf)
            return _INTEGER
        if type(leaf) is float:
            words += struct.unpack("q", struct.pack("d", leaf))
            return _FLOAT
        if type(leaf) is list:
            leaf = self.table(leaf) if leaf else _NO_TABLE
        if type(leaf) is not Operand:
            return leaf
        if leaf.slot == TABLES_SLOT:
            self._table_offsets.append((words, len(words) + 1))
        words += leaf.slot, leaf.offset
        return Slot(leaf.element, is_pointer=True)

    def assemble(self, guards: Sequence[Sequence[int]]) -> tuple[np.ndarray, int]:
        """The program's words, and the bytes of workspace that it needs."""
        header = [program.load(), self._team, self._shared_bytes, len(guards), len(self._steps)]
        parts = [header, *guards, *self._steps]
        tables_start = sum(map(len, parts)) * WORD
        for words, index in self._table_offsets:
            words[index] += tables_start
        code = np.array([word for part in (*parts, self._tables) for word in part], np.int64)
        return code, self._shared_bytes + self._scratch_bytes + CACHE_LINE


_INTEGER, _FLOAT = Slot(INDEX, is_pointer=False), Slot(FLOAT64, is_pointer=False)
_NO_TABLE = Operand(NULL_SLOT, INDEX, (), ())
