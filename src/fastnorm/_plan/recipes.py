"""What is kept of planning: a recipe for each set of options, and the programs that the recipes made last."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import numpy as np

from fastnorm._plan.size import Trace, operand
from fastnorm._runtime import replay
from fastnorm._runtime.program import built_ins

_RECIPE_BYTES = 32 << 20  # room for the convolutions of several networks
_PROGRAM_BYTES = 4 << 20  # a forgotten program costs a microsecond or two to make again
_BYTES_PER_ENTRY = 512  # about what a key and its objects take


class Recipe(NamedTuple):
    """All the paths that a planner has taken, as `_runtime/replay.py` reads them. Never changed, so shared freely."""

    code: bytes = b""
    registers: int = 0

    def with_path(self, trace: Trace, words: Sequence[int]) -> "Recipe":
        """Graft on what follows the first branch at which `trace` leaves the known paths."""
        tree = np.frombuffer(self.code, np.int64).reshape(-1, replay.INSTRUCTION_WORDS).copy()
        first = shift = 0  # the instruction of the trace with this index stands `shift` further on in the tree
        for first in trace.branches if self.code else ():
            while (branch := tree[first + shift])[replay.RIGHT] != trace.code[first][replay.RIGHT] and branch[
                replay.OTHERWISE
            ]:
                shift = branch[replay.OTHERWISE] - first
            if branch[replay.RIGHT] != trace.code[first][replay.RIGHT]:
                branch[replay.OTHERWISE] = len(tree)
                break
        else:
            if self.code:  # another thread came first, or a value is too large to replay
                return self
        path = trace.code[first:]
        if any(abs(instruction[replay.RIGHT]) >= replay.LIMIT for instruction in path):
            return self
        path += [(replay.FINISH, len(words), 0, 0), *((replay.COPY, 0, *operand(word)) for word in words)]
        return Recipe(tree.tobytes() + np.array(path, np.int64).tobytes(), max(self.registers, len(trace.code)))


class Programs(dict[Hashable, bytes]):
    """Emptied when full: unlike an eviction order, that costs a hit nothing and needs no lock."""

    nbytes = 0

    def add(self, key: Hashable, program: bytes) -> None:
        self.nbytes += len(program) + _BYTES_PER_ENTRY
        if self.nbytes > _PROGRAM_BYTES:
            self.clear()
            self.nbytes = 0
        self[key] = program


class _Recipes(dict[Hashable, Recipe]):
    """When full, it forgets the half that has gone longest without a new path."""

    nbytes = 0

    def add(self, key: Hashable, trace: Trace | None, words: Sequence[int]) -> None:
        old = self.pop(key, Recipe())
        self[key] = new = old.with_path(trace, words) if trace else old
        self.nbytes += len(new.code) - len(old.code) + _BYTES_PER_ENTRY
        if self.nbytes > _RECIPE_BYTES:
            self.nbytes = 0
            for key, recipe in reversed(self.copy().items()):
                if self.nbytes + len(recipe.code) + _BYTES_PER_ENTRY > _RECIPE_BYTES // 2:
                    self.pop(key, None)
                else:
                    self.nbytes += len(recipe.code) + _BYTES_PER_ENTRY


programs, recipes = Programs(), _Recipes()


def replayed(key: tuple[Hashable, ...], description: bytes | bool) -> bytes | None:
    """The program for a description that `programs` lacks, if the recipe has a path for it."""
    recipe = recipes.get(key)
    if (
        recipe
        and recipe.code
        and isinstance(description, bytes)
        and (program := built_ins.replay(*recipe, description))
    ):
        programs.add((*key, description), program)
        return cast("bytes", program)
    return None


def forget() -> None:
    for kept in programs, recipes:
        kept.clear()
        kept.nbytes = 0
