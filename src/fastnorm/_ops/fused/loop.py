"""The fused loop. A unit is a piece of a long row, or several short rows.

Its body is emitted once, for whole vectors of contiguous operands. Those that lie otherwise pass through a buffer, and
the last vector overlaps the one before it, so the result must be none of the inputs.
"""

from dataclasses import dataclass
from typing import NamedTuple

from fastnorm._ops.common.rows import Walk
from fastnorm._ops.fused.operations import OPERATIONS, cast
from fastnorm._runtime import tuning
from fastnorm._simd.bytes import move_bytes
from fastnorm._simd.control import cases, loop, when
from fastnorm._simd.element import BOOLEAN, FLOAT32, Element
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import I8, Float, Int, Value, Var, as_value, ceil_div, maximum, minimum


class Step(NamedTuple):
    operation: str  # of OPERATIONS, or "cast"
    element: Element  # of its result
    operands: tuple[int, ...]  # among the inputs, then the scalars, then the earlier steps


@dataclass(frozen=True)
class Expression:
    """What names a loop in the disk cache. The last step is the result."""

    scalars: tuple[Element, ...]
    steps: tuple[Step, ...]


class Stream(NamedTuple):
    data: Pointer
    walk: Walk
    step: Int
    is_dense: Int  # each row starts where the last ended
    repeats: Int  # every unit reads the same elements


class Loop(NamedTuple):
    expression: Expression
    inputs: tuple[Stream, ...]
    scalars: tuple[Float, ...]
    out: Stream  # with a step of 1
    rows: Int
    width: Int
    together: Int  # the rows of a unit
    piece: Int  # and its columns

    def scratch(self) -> list[Buffer]:
        return [Buffer(stream.data.element, tuning.Fused.UNIT + _lanes()) for stream in (*self.inputs, self.out)]


class _Unit(NamedTuple):
    row: Value
    rows: Value
    column: Value
    columns: Value

    def start_in(self, stream: Stream, row: Int = 0) -> Pointer:
        return stream.data + (stream.walk.offset(self.row + row) + self.column * stream.step)

    def lies_whole_in(self, stream: Stream) -> Value:
        is_one_run = (stream.step == 1) & ((self.rows == 1) | (stream.is_dense != 0))
        return is_one_run & (self.rows * self.columns >= _lanes())


def _lanes() -> int:
    return 2 * FLOAT32.lanes


@outlined
def _collect(stream: Stream, unit: _Unit, buffer: Pointer) -> None:
    for row in loop(unit.rows):
        source, out = unit.start_in(stream, row), buffer + row * unit.columns
        for is_run in cases(stream.step == 1):
            if is_run:
                move_bytes(out, source, unit.columns * buffer.element.size)
                continue
            for repeats in cases(stream.step == 0):
                for at in loop(0, unit.columns, _lanes() if repeats else 1):
                    out.store(Span(at, _lanes()) if repeats else at, source.stored(0 if repeats else at * stream.step))


def _in_registers(value: Value, element: Element) -> Value:
    return value != 0 if element is BOOLEAN else value.to(element.kind)


def _result(job: Loop, values: list[Value]) -> Value:
    elements = [*(stream.data.element for stream in job.inputs), *job.expression.scalars]
    values = [_in_registers(value, element).splat(_lanes()) for value, element in zip(values, elements, strict=True)]
    for name, element, operands in job.expression.steps:
        arguments, source = [values[index] for index in operands], elements[operands[-1]]
        if name == "cast":
            values.append(cast(arguments[0], source, element))
        else:
            function = OPERATIONS[name].on(source)
            assert function
            values.append(Value(function(*arguments).node))  # a `Signed` would change the meaning of the next step
        elements.append(element)
    return values[-1].to(I8) if elements[-1] is BOOLEAN else values[-1]


def evaluate(job: Loop, start: Value, stop: Value, *buffers: Pointer) -> None:
    across, filled = ceil_div(job.width, job.piece), [Var(0) for _ in job.inputs]
    for index in loop(start, stop):
        block, part = divmod(index, across)
        row, column = block * job.together, part * job.piece
        unit = _Unit(row, minimum(job.rows - row, job.together), column, minimum(job.width - column, job.piece))
        count, sources = unit.rows * unit.columns, []
        for stream, buffer, held in zip(job.inputs, buffers, filled, strict=False):
            in_place = unit.lies_whole_in(stream)
            with when(~in_place & (held < count)):
                _collect(stream, unit, buffer)
                held.set(count * stream.repeats)
            sources.append(unit.start_in(stream).where(in_place, buffer))
        is_direct = unit.lies_whole_in(job.out)
        out, last = unit.start_in(job.out).where(is_direct, buffers[-1]), maximum(count - _lanes(), 0)
        for at in loop(0, count, _lanes()):
            span = Span(minimum(at, last), _lanes())
            out[span] = _result(job, [*(source[span] for source in sources), *map(as_value, job.scalars)])
        with when(~is_direct):
            for line in loop(unit.rows):
                move_bytes(unit.start_in(job.out, line), out + line * unit.columns, unit.columns * out.element.size)
