"""All steps of a recurrent layer in one launch. A round is a stage of a step, and a part is a block of its output.

A thread keeps its part from round to round, and so its share of the weight in its own cache.
"""

from collections.abc import Callable
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.gemm import tile
from fastnorm._ops.gemm.driver import STRIP
from fastnorm._ops.recurrent.cells import CELLS, Stage, Terms
from fastnorm._runtime import tuning
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.control import blocks, loop, switch, when
from fastnorm._simd.element import Element
from fastnorm._simd.function import outlined
from fastnorm._simd.lockstep import Lockstep
from fastnorm._simd.memory import Pointer, Span, padded, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, Value, ceil_div, minimum, round_up, select

# The arrays of the states. Steps read and write the hidden state in turns, and a stage before the last writes BETWEEN.
HIDDEN, MEMORY, OTHER_HIDDEN, BETWEEN, STATES = range(5)


class Recurrence(NamedTuple):
    cell: str
    projected: Block  # of the first step
    step_stride: Int
    panels: Pointer  # (gate, panel, depth, column)
    hidden_bias: Pointer  # null if absent, like the next
    lengths: Pointer
    states: Block  # whose rows have room for whole panels
    out: Pointer
    steps: Int
    batch: Int
    hidden: Int
    reverse: Int
    part_rows: Int
    part_columns: Int
    lockstep: Lockstep

    def scratch(self) -> list[Buffer]:
        element = self.out.element
        return [Buffer(element, STRIP * _sums(self.cell, element))]

    def state(self, index: Int, row: Int) -> Block:
        return self.states.at(index * self.batch + row)


def _chunk(element: Element) -> int:
    """The hidden units whose gates are summed at once: a tile's, for one row."""
    return tile.panels_of(1) * panel_width(element)


def _sums(cell: str, element: Element) -> int:
    return padded(CELLS[cell].gates * _chunk(element), element)


class _Piece(NamedTuple):
    """A strip of rows and a chunk of hidden units, in one step."""

    step: Value  # in the order of the work
    time: Value  # and in the arrays
    row: Value
    rows: Value
    column: Value
    columns: Value

    def hidden(self, later: int = 0) -> Value:
        return select((self.step + later) & 1 == 0, HIDDEN, OTHER_HIDDEN)


def _prefetch(rows: Block, piece: _Piece) -> None:
    """Ask for the piece's columns, which arrive during a product. The runs are too short for the CPU to foresee."""
    per_line = CACHE_LINE // rows.data.element.size
    for i in loop(piece.rows):
        for at in range(0, _chunk(rows.data.element) + 1, per_line):
            rows.at(i, piece.column).data.prefetch(at)


def _projected(job: Recurrence, piece: _Piece, gate: Int) -> Block:
    return job.projected.at(piece.row, piece.time * job.step_stride + gate * job.hidden)


@outlined
def _activate(activation: Callable[[Value], Value], rows: Int, columns: Int, projected: Block, sums: Block) -> None:
    """A pass of its own is faster than one long chain for the whole cell."""
    for i in loop(rows):
        for span in spans(columns, 2 * sums.data.element.lanes):
            whole = Span(span.at, span.lanes)
            sums.at(i).data[whole] = activation(projected.at(i).data[span] + sums.at(i).data[whole])


def _make_gates(job: Recurrence, piece: _Piece, stage: Stage, source: Int, onwards: Value, sums: Block) -> None:
    """The next piece lies this many columns `onwards`."""
    element, width = job.out.element, panel_width(job.out.element)
    left, gate_columns = tile.Left(*job.state(source, piece.row), 1), round_up(job.hidden, width)
    for index, activation in enumerate(stage.activations):
        gate, out = stage.first_gate + index, sums.at(0, index * _chunk(element))
        _prefetch(_projected(job, piece, gate), piece)
        to_next = gate_columns if index + 1 < len(stage.activations) else onwards - index * gate_columns
        next_block = select(piece.rows >= tuning.Gemm.LOOK_AHEAD_ROWS, to_next * job.hidden, 0)
        panels = job.panels + (gate * gate_columns + piece.column) * job.hidden
        right = tile.Right(panels, width, job.hidden * width, tuning.Gemm.ROWS_AHEAD * width, next_block, padded=True)
        tile.multiply(piece.rows, round_up(piece.columns, 2 * element.lanes), job.hidden, left, right, out, None)
        if activation:
            _activate(activation, piece.rows, piece.columns, _projected(job, piece, gate).at(0, piece.column), out)


def _update_states(job: Recurrence, piece: _Piece, stage: Stage, is_last: bool, sums: Block) -> None:
    """A row that has ended, or in reverse has not begun, keeps its states and gives zeros."""
    element, states, gates, time = job.out.element, CELLS[job.cell].states, len(stage.activations), piece.time
    for i in loop(piece.rows):
        row = piece.row + i
        length = select(job.lengths.present, job.lengths.get(row, 0), job.steps)
        hidden, memory = job.state(piece.hidden(), row).data, job.state(MEMORY, row).data
        result = job.state(piece.hidden(1) if is_last else BETWEEN, row).data
        for span in spans(piece.columns, 2 * element.lanes, start=piece.column):
            whole = Span(span.at, span.lanes)
            terms = Terms(
                [sums.at(i).data[whole.moved(index * _chunk(element) - piece.column)] for index in range(gates)],
                _projected(job, piece, stage.first_gate + gates - 1).at(i).data[span],
                hidden[span],
                memory[span],
                job.hidden_bias.get(span, 0),
            )
            old = terms.hidden, terms.memory
            new = [select(time < length, *pair) for pair in zip(stage.formula(terms), old, strict=False)]
            for array, value in zip((result, memory), new, strict=False):
                array[whole] = value
            if not is_last:
                continue
            out = Block(job.out + row * job.hidden, job.batch * job.hidden)
            out.at(time).data[span] = select(time < length, new[0], 0)
            with when(piece.step == job.steps - 1):
                for index in range(states):
                    out.at(job.steps + index).data[span] = select(length > 0, new[index], 0)


def run_steps(job: Recurrence, start: Value, stop: Value, buffer: Pointer) -> None:
    """A unit is a thread's own part."""
    stages, chunk = CELLS[job.cell].stages, _chunk(buffer.element)
    sums = Block(buffer, _sums(job.cell, buffer.element))
    for turn, part in job.lockstep.tasks(start):
        (step, stage), (down, across) = divmod(turn, len(stages)), divmod(part, ceil_div(job.hidden, job.part_columns))
        time = select(job.reverse != 0, job.steps - 1 - step, step)
        top, first = down * job.part_rows, across * job.part_columns
        end = minimum(first + job.part_columns, job.hidden)
        chunks, goes_back = ceil_div(end - first, chunk), step & 1 == 1  # over what the cache still holds
        for index in loop(chunks):
            column = first + select(goes_back, chunks - 1 - index, index) * chunk
            for row, rows in blocks(top, minimum(top + job.part_rows, job.batch), STRIP):
                piece = _Piece(step, time, row, rows, column, minimum(end - column, chunk))
                _prefetch(Block(job.out, job.hidden).at(time * job.batch + row), piece)
                for known in switch(stage, range(len(stages))):
                    source = BETWEEN if known else piece.hidden()
                    _make_gates(job, piece, stages[known], source, select(goes_back, -chunk, chunk), sums)
                    _update_states(job, piece, stages[known], known == len(stages) - 1, sums)
