"""A whole graph's plan, whose temporaries share memory by lifetime, and the arena that a model keeps for them."""

import bisect
import collections
import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnorm._plan.operand import Address, Operand, Shape, contiguous_strides
from fastnorm._plan.plan import Plan, check_allocation
from fastnorm._plan.size import larger, value_of
from fastnorm._runtime import program
from fastnorm._runtime.program import FIRST_ARRAY_BASE, NULL_BASE, TABLES_BASE, WORKSPACE_BASE, built_ins
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._runtime.threads import Team
from fastnorm._runtime.workspace import new_workspace
from fastnorm._simd.element import ELEMENTS, INDEX, Element
from fastnorm._simd.value import round_up

_SKEW = 5 * CACHE_LINE  # between slots, whose sizes are often whole pages: their streams would meet in the cache's sets


class _Block:
    """A temporary or a constant. Jobs name it by a negative base until the plan is assembled."""

    def __init__(self, nbytes: int, array: Callable[[], np.ndarray] | None = None) -> None:
        self.nbytes, self.array = nbytes, array
        self.mentions: list[tuple[int, int]] = []  # a launch, and the place of the base among its words

    def place(self, launches: Sequence[list[int]], base: int, offset: int) -> None:
        for launch, at in self.mentions:
            launches[launch][at : at + 2] = base, launches[launch][at + 1] + offset


class _Nothing(set[tuple[int, int]]):
    def add(self, pair: tuple[int, int]) -> None:
        """A node's result is none of its inputs, so no planner has to allow for that."""


class GraphPlan(Plan):
    """Its first array is the status."""

    def __init__(self, arrays: int, team: Team) -> None:
        super().__init__(arrays, team)
        self.in_place, self._status = _Nothing(), FIRST_ARRAY_BASE
        self.status = Address(FIRST_ARRAY_BASE, 0, INDEX)
        self.held: list[np.ndarray] = []  # the constants whose addresses the program has
        self._blocks: list[_Block] = []

    def _operand(self, block: _Block, shape: Shape, element: Element, axes: Sequence[int] = ()) -> Operand:
        self._blocks.append(block)
        return Operand(-len(self._blocks), element, shape, contiguous_strides(shape, axes))

    def temporary(self, shape: Shape, element: Element, axes: Sequence[int] = ()) -> Operand:
        check_allocation(shape, element)
        operand = self._operand(block := _Block(0), shape, element, axes)
        block.nbytes = round_up(operand.nbytes, CACHE_LINE) + _SKEW
        return operand

    def constant(self, array: Callable[[], np.ndarray], shape: Shape, dtype: np.dtype) -> Operand:
        """The array is contiguous, and is asked for only if a launch reads it."""
        return self._operand(_Block(0, array), shape, ELEMENTS[dtype])

    def fixed(self, array: np.ndarray) -> Operand:
        return self.constant(lambda: array, array.shape, array.dtype)

    def table(self, numbers: Sequence[int]) -> Operand:
        """Integers that live in the program itself."""
        self._tables += numbers
        return Operand(TABLES_BASE, INDEX, (len(numbers),), (1,), (len(self._tables) - len(numbers)) * INDEX.size)

    def finish_node(self) -> None:
        while self.deferred:
            self.deferred.pop(0)()

    def _pack(self, leaf: Any, words: list[int]) -> Any:
        if type(leaf) is Address and leaf.base < 0:
            self._blocks[-leaf.base - 1].mentions.append((len(self._launches), len(words)))
        return super()._pack(leaf, words)

    def _share(self, blocks: Sequence[_Block]) -> None:
        """Give each the free slot that fits it best in this call. Any choice is right for every other call too."""
        events = collections.defaultdict(list)
        for block in blocks:
            events[block.mentions[0][0], False].append(block)
            events[block.mentions[-1][0], True].append(block)
        sizes: list[int] = []
        slot_of: dict[_Block, int] = {}
        free: list[tuple[int, int, int]] = []  # a size, then the latest freed first, which is still in cache
        for (launch, ends), group in sorted(events.items()):
            for block in group:
                if ends:
                    bisect.insort(free, (value_of(sizes[slot_of[block]]), -launch, slot_of[block]))
                elif free:
                    at = bisect.bisect(free, (min(value_of(block.nbytes), free[-1][0]),))
                    slot = slot_of[block] = free.pop(at)[2]
                    sizes[slot] = larger(sizes[slot], block.nbytes)
                else:
                    slot_of[block] = len(sizes)
                    sizes.append(block.nbytes)
        offsets = []
        for size in sizes:
            offsets.append(self._shared_bytes)
            self._shared_bytes += size
        for block, slot in slot_of.items():
            block.place(self._launches, WORKSPACE_BASE, offsets[slot])

    def words(self, results: Sequence[Operand]) -> list[int]:
        used = [block for block in self._blocks if block.mentions]
        for block in used:
            if block.array:
                self.held.append(block.array())
                block.place(self._launches, NULL_BASE, self.held[-1].ctypes.data)
        self._share([block for block in used if not block.array])
        return self.assemble(tuple(results), (), ())


def return_freed_memory() -> None:
    """glibc would keep what a file's plain weights took, between the packed ones."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


class Arena:
    """A model's workspaces, one for each call that has run beside another. They stay, or each call would fault."""

    def __init__(self) -> None:
        self._idle: list[np.ndarray] = []

    def run(self, code: bytes, arrays: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = np.empty(0, np.uint8)
        results = built_ins.execute(code, workspace, arrays)
        if results is True:
            size = max(program.workspace_bytes(code), len(workspace) * 5 // 4)
            del workspace
            workspace = new_workspace(size)
            results = built_ins.execute(code, workspace, arrays)
        self._idle.append(workspace)
        return results
