"""A row that several threads share, behind the interface of any other line.

The kernel is launched in rounds, and runs from its start in each. In round r, a thread makes its parts of the row's
r-th reduction; earlier ones are read from a memo, and later ones do nothing. Only the last round sweeps. The parts are
those of an unsplit `Row`, and are merged in the same order, so the bits are the same.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fastnorm._ops.common.lines import Cells, Line, Places, Row, Terms, part_length, sweep_range
from fastnorm._ops.common.matrices import Block
from fastnorm._simd.control import loop, when
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.value import F64, Int, Kind, Value, Var, constant, maximum, minimum, select

MOST_VALUES = 3  # of one reduction


class Rounds(NamedTuple):
    current: Int
    last: Int  # and so the number of reductions that there is room for
    parts: Int  # of a row
    memo: Pointer  # float64 (row, round, the merged values and then each part's, value)


class SplitRow(NamedTuple):
    row: Row
    rounds: Rounds  # with this row's memo
    own_parts: tuple[Value, Value]  # the first, and their number
    asked: Var  # reductions so far
    sweeping_round: Int

    @classmethod
    def of(cls, row: Row, index: Int, rounds: Rounds, own_parts: tuple[Value, Value]) -> "SplitRow":
        memo = rounds.memo + index * rounds.last * (1 + rounds.parts) * MOST_VALUES
        return cls(row, rounds._replace(memo=memo), own_parts, Var(0), rounds.last)

    @property
    def length(self) -> Int:
        return self.row.length

    @property
    def kind(self) -> Kind:
        return self.row.kind

    @property
    def statistic(self) -> Span | int:
        return self.row.statistic

    @property
    def written(self) -> tuple[Int, Int]:
        first, count = elements_of(self.length, *self.own_parts)
        return first, select(self.rounds.current == self.sweeping_round, count, 0)

    def sweep(self, out: Cells, streaming: Int = 0) -> Iterator[Places]:
        return sweep_range(out, *self.written, self.kind, streaming)

    def _reduce(
        self, many: int, of_part: Callable[[Int, Int], Sequence[Value]], combine: Callable[[Value, Value], Value]
    ) -> list[Value]:
        (first_part, parts), current = self.own_parts, self.rounds.current
        merged = self.rounds.memo + self.asked * (1 + self.rounds.parts) * MOST_VALUES
        partials = Block(merged + MOST_VALUES, MOST_VALUES)
        results = [Var(constant(0, F64)) for _ in range(many)]
        with when(self.asked == current):
            for part in loop(first_part, first_part + parts):
                for index, partial in enumerate(of_part(*elements_of(self.length, part, 1))):
                    partials.at(part).data[index] = partial
        with when(self.asked + 1 == current):
            for index, result in enumerate(results):
                result.set(partials.data[index])
            for part in loop(1, self.rounds.parts):
                for index, result in enumerate(results):
                    result.set(combine(result, partials.at(part).data[index]))
            with when(first_part == 0):
                for index, result in enumerate(results):
                    merged[index] = result
        with when(self.asked + 1 < current):
            for index, result in enumerate(results):
                result.set(merged[index])
        self.asked.set(self.asked + 1)
        return [result.get() for result in results]

    def sums(self, many: int, terms: Terms, registers: int = 1) -> list[Value]:
        return self._reduce(
            many, lambda at, count: self.row.part_sums(at, count, many, terms, registers), Value.__add__
        )

    def largest(self, cells: Cells) -> Value:
        return self._reduce(1, lambda at, count: [self.row.part_largest(at, count, cells)], maximum)[0].to(self.kind)

    def first(self, cells: Cells) -> Value:
        """Through the memo, since the last round may overwrite it."""
        return self._reduce(1, lambda *_: [self.row.first(cells)], lambda kept, _: kept)[0].to(self.kind)


def elements_of(length: Int, first_part: Int, parts: Int) -> tuple[Int, Int]:
    """The first element of some parts of a row, and the number of their elements."""
    first = first_part * part_length(length)
    return first, minimum(length - first, parts * part_length(length))


def before_reductions(line: Line) -> Line:
    """The line, for a sweep whose results the reductions read."""
    return line._replace(sweeping_round=0) if isinstance(line, SplitRow) else line


def skip_to_last_reduction(line: Line) -> None:
    """All rows then make the next one in the same round, however many they needed before."""
    if isinstance(line, SplitRow):
        line.asked.set(line.rounds.last - 1)
