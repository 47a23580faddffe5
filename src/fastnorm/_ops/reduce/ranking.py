"""Finding the best elements of lines. A unit is one part of one line.

The winners of a line's parts are its candidates, among which the same kernel then chooses.
"""

from typing import NamedTuple

from fastnorm._ops.common.rows import pieces
from fastnorm._ops.reduce.combining import rank_of
from fastnorm._ops.reduce.folds import Lines
from fastnorm._runtime import tuning
from fastnorm._simd.control import blocks, cases, loop, repeat_while, when
from fastnorm._simd.element import INDEX
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, vectors_then_scalars
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.shuffle import any_lane, fold
from fastnorm._simd.value import F32, I64, Int, Value, Var, constant, lanes_of, maximum, minimum, select


class Ranking(NamedTuple):
    x: Lines
    columns: Int
    length: Int
    part: Int  # the last one also has the rest
    parts: Int
    wanted: Int  # of each part
    flip: Int  # as for `rank_of`
    prefers_last: Int  # of equals; only for a single winner
    labels: Pointer  # (line, element): the positions that candidates stand for; or null
    values: Pointer  # (line, part, winner), or null
    out: Pointer  # the same

    def scratch(self) -> list[Buffer]:
        return [Buffer(INDEX, 2 * self.wanted)]


class _Part:
    """One unit's elements."""

    def __init__(self, job: Ranking, row: Value, unit: Value, nan_wins: bool) -> None:
        column, part = divmod(unit, job.parts)
        self._job, self._nan_wins = job, nan_wins
        self._data = job.x.data + (job.x.walk.offset(row) + column * job.x.stride)
        self._line = row * job.columns + column
        self._slot = (self._line * job.parts + part) * job.wanted
        self.first, self.end = part * job.part, select(part == job.parts - 1, job.length, (part + 1) * job.part)

    def rank(self, at: Value | Span) -> Value:
        """A span needs a step of 1."""
        value = self._data[at if isinstance(at, Span) else at * self._job.x.step]
        return rank_of(value, self._data.element, self._job.flip, self._nan_wins)

    def award(self, place: Int, position: Value) -> None:
        job, label = self._job, Var(position)
        with when(job.labels.present):
            label.set(job.labels[self._line * job.length + position])
        job.out[self._slot + place] = label
        with when(job.values.present):
            job.values.store(self._slot + place, self._data.stored(position * job.x.step))


def _replaces(job: Ranking, rank: Value, best: Value) -> Value:
    return (rank > best) | (rank == best) & (job.prefers_last != 0)


def _best_along(job: Ranking, part: _Part) -> None:
    """Find the block that holds the winner, and then search that."""
    lanes, best, winning = job.x.data.element.lanes, Var(part.rank(part.first)), Var(part.first)
    for first, count in blocks(part.first, part.end, tuning.Folds.SEARCHED):
        scalar = Var(part.rank(first))
        vector = Var(scalar.splat(lanes))
        for at in vectors_then_scalars(first, count, lanes, job.x.step == 1):
            peak = vector if isinstance(at, Span) else scalar
            peak.set(maximum(peak, part.rank(at)))
        rank = maximum(scalar, fold(vector, maximum))
        winning.set(select(_replaces(job, rank, best), first, winning))
        best.set(maximum(best, rank))
    ends = winning.get(), minimum(winning + tuning.Folds.SEARCHED, part.end) - 1
    position, goal = Var(select(job.prefers_last != 0, *ends[::-1])), select(job.prefers_last != 0, *ends)
    with repeat_while(lambda: (position != goal) & (part.rank(position) != best)):
        position += select(job.prefers_last != 0, -1, 1)
    part.award(0, position.get())


def _best_down(job: Ranking, row: Value, columns: Span) -> None:
    """Of adjacent whole lines, side by side."""
    x, _ = job.x.at(row, columns)

    def rank_at(index: Int) -> Value:
        return rank_of((x + index * job.x.step)[columns], x.element, job.flip, nan_wins=True)

    best, positions = Var(rank_at(0)), Var(constant(0, I64, columns.lanes))
    for index in loop(1, job.length):
        rank = rank_at(index)
        positions.set(select(_replaces(job, rank, best), index, positions))
        best.set(maximum(best, rank))
    job.out[columns.moved(row * job.columns)] = positions


def find_best(job: Ranking, start: Value, stop: Value, _: Pointer) -> None:
    """One winner, which is NaN if there is one."""
    width, are_adjacent = job.columns * job.parts, (job.x.stride == 1) & (job.parts == 1) & ~job.labels.present
    for row, first, count in pieces(start, stop, width, width):
        for unit in vectors_then_scalars(first, count, 2 * lanes_of(F32), are_adjacent):
            _best_down(job, row, unit) if isinstance(unit, Span) else _best_along(job, _Part(job, row, unit, True))


def _is_worse(a: tuple[Value, Value], b: tuple[Value, Value]) -> Value:
    """Of two pairs of a rank and a position."""
    return (a[0] < b[0]) | (a[0] == b[0]) & (a[1] > b[1])


def _entry(heap: Pointer, index: Int) -> tuple[Value, Value]:
    return heap[2 * index], heap[2 * index + 1]


@outlined
def _sift(heap: Pointer, size: Int, start: Int, rank: Value, position: Value) -> None:
    """Put an entry in the place of that at `start`, in a heap whose root is its worst."""
    hole, end = Var(start), Var(size)
    with repeat_while(lambda: 2 * hole + 1 < end):
        left, right = 2 * hole + 1, minimum(2 * hole + 2, size - 1)
        child = left + _is_worse(_entry(heap, right), _entry(heap, left)).to(I64)
        for sinks in cases(_is_worse(_entry(heap, child), (rank, position))):
            if sinks:
                heap[Span(2 * hole, 2)] = heap[Span(2 * child, 2)]
                hole.set(child)
            else:
                end.set(0)
    heap[2 * hole], heap[2 * hole + 1] = rank, position


def find_top(job: Ranking, start: Value, stop: Value, heap: Pointer) -> None:
    """The `wanted` best in order, through a heap of the best so far. Most vectors hold nothing that enters it."""
    width, lanes, size = job.columns * job.parts, 2 * job.x.data.element.lanes, job.wanted
    for row, unit, _ in pieces(start, stop, width, 1):
        part = _Part(job, row, unit, nan_wins=False)
        for index in (size - 1 - done for done in loop(size)):
            _sift(heap, size, index, part.rank(part.first + index).signed.to(I64), part.first + index)
        for first, count in blocks(part.first + size, part.end, lanes):
            may_enter = Var(True)
            with when((count == lanes) & (job.x.step == 1)):
                ranks = part.rank(Span(first, lanes))
                may_enter.set(any_lane(ranks > heap[0].to(ranks.kind)))
            for position in loop(first, select(may_enter, first + count, first)):
                rank = part.rank(position).signed.to(I64)
                with when(rank > heap[0], likely=False):
                    _sift(heap, size, 0, rank, position)
        for last in (size - 1 - done for done in loop(size)):
            part.award(last, heap[1])
            _sift(heap, last, 0, *_entry(heap, last))
