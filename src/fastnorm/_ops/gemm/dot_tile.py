"""The register tile for two operands that both run along the summed axis: vectors lie along it, and fold at the end."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block
from fastnorm._runtime import target
from fastnorm._simd.control import loop, switch
from fastnorm._simd.element import Element
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.shuffle import fold_each
from fastnorm._simd.value import Int, Value, Var, constant, fma, minimum

DOT_COLUMNS = 4  # whose folded sums make one short vector


def dot_rows() -> int:
    """The sums, one vector of each row of a, and one of b take all 16 registers, or 31 of 32."""
    return 3 * target.current.registers // 16


class Segments(NamedTuple):
    """What a dot product runs over: `number` runs of `length` elements, a stride apart in each operand."""

    length: Int
    number: Int | None = None
    a_stride: Int = 0
    b_stride: Int = 0


def dot_tiles(
    rows: Int, columns: Int, segments: Segments, a: Block, b_row: Callable[[Value], Pointer], element: Element
) -> Iterator[tuple[Value, Span, Value]]:
    """The dot products of the rows of `a` with those of b, as (row of a, span of rows of b, vector of products)."""
    lanes = element.lanes
    for first in loop(0, rows, dot_rows()):
        for height in switch(minimum(rows - first, dot_rows()), range(1, dot_rows() + 1)):
            a_rows = [a.at(first + i).data for i in range(height)]
            for j in loop(0, columns, DOT_COLUMNS):
                b_rows = [b_row(minimum(j + n, columns - 1)) for n in range(DOT_COLUMNS)]
                sums = [[Var(constant(0, element.kind, lanes)) for _ in b_rows] for _ in a_rows]
                for segment in [0] if segments.number is None else loop(segments.number):
                    for span in spans(segments.length, lanes):
                        lefts = [row[span.moved(segment * segments.a_stride)].to(element.kind) for row in a_rows]
                        for column, row in enumerate(b_rows):
                            right = row[span.moved(segment * segments.b_stride)].to(element.kind)
                            for left, row_sums in zip(lefts, sums, strict=True):
                                row_sums[column].set(fma(left, right, row_sums[column]))
                for i, row_sums in enumerate(sums):
                    yield first + i, Span(j, DOT_COLUMNS, minimum(columns - j, DOT_COLUMNS)), fold_each(row_sums)
