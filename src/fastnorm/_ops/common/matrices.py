"""Copying a block of a matrix of any strides and type into the panels that the register tile reads best."""

from typing import NamedTuple

from fastnorm._runtime import target
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.control import blocks, cases, loop, when
from fastnorm._simd.element import Element
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, spans
from fastnorm._simd.shuffle import from_lanes, join, quad_lanes, transpose_quads
from fastnorm._simd.value import Int, minimum, select


def panel_vectors() -> int:
    return target.current.registers // 8


def panel_width(element: Element) -> int:
    """The columns of a full tile."""
    return panel_vectors() * element.lanes


class Block(NamedTuple):
    """c[i, j] = data[i * row_stride + j]"""

    data: Pointer
    row_stride: Int

    def at(self, row: Int, column: Int = 0) -> "Block":
        return Block(self.data + (row * self.row_stride + column), self.row_stride)


class View(NamedTuple):
    """m[i, j] = data[i * row_stride + j * step]"""

    data: Pointer
    row_stride: Int
    step: Int

    def at(self, row: Int, column: Int = 0) -> "View":
        return self._replace(data=self.data + (row * self.row_stride + column * self.step))

    @property
    def transposed(self) -> "View":
        return View(self.data, self.step, self.row_stride)


class Panels(NamedTuple):
    """m[i, j] = data[i * row_stride + j // width * panel_stride + j % width], with room for whole vectors."""

    data: Pointer
    row_stride: Int
    panel_stride: Int

    @classmethod
    def plain(cls, block: Block) -> "Panels":
        return cls(*block, panel_width(block.data.element))

    def column(self, j: Int) -> Pointer:
        panel, within = divmod(j, panel_width(self.data.element))
        return self.data + (panel * self.panel_stride + within)


@outlined
def pack(rows: Int, columns: Int, source: View, out: Panels) -> None:
    for along_rows in cases(source.step == 1):
        (_copy_rows if along_rows else _copy_columns)(rows, columns, source, out)


def _copy_rows(rows: Int, columns: Int, source: View, out: Panels) -> None:
    lanes, width = out.data.element.lanes, panel_width(out.data.element)
    whole = columns // width * width
    for i in loop(rows):
        row, target = source.at(i).data, out._replace(data=out.data + i * out.row_stride)
        for panel in loop(columns // width):
            (row + panel * width).prefetch(4 * source.row_stride)
            for j in range(0, width, lanes):
                target.data[Span(panel * out.panel_stride + j, lanes)] = row[Span(panel * width + j, lanes)]
        for span in spans(columns - whole, lanes, start=whole):
            target.column(span.at)[Span(0, lanes)] = row[span]


def _copy_columns(rows: Int, columns: Int, source: View, out: Panels) -> None:
    """Spare lanes repeat the last column. Squares of 128 bits are loaded to their places, and transposed there."""
    lanes, quad = out.data.element.lanes, quad_lanes(out.data.element.kind)
    whole = select(source.row_stride == 1, rows & -quad, 0)
    per_line = CACHE_LINE // source.data.element.size
    ahead = select(rows <= 4 * per_line, 3, 1) * lanes * source.step
    for j in loop(0, columns, lanes):
        starts = [source.at(0, minimum(j + lane, columns - 1)).data for lane in range(lanes)]
        target = out.column(j)
        for first, count in blocks(0, whole, per_line):
            for i in loop(first, first + count, quad):
                stored = [join([start.stored(Span(i, quad)) for start in starts[lane::quad]]) for lane in range(quad)]
                squares = [source.data.element.decode(vector).to(out.data.element.kind) for vector in stored]
                for row, vector in enumerate(transpose_quads(squares)):
                    target[Span((i + row) * out.row_stride, lanes)] = vector
            for start in starts:  # afterwards, or with a power-of-two step these cache lines would evict those above
                start.prefetch(first + ahead)
        with when(whole < rows):
            for i in loop(whole, rows):
                stored_row = from_lanes([start.stored(i * source.row_stride) for start in starts])
                target[Span(i * out.row_stride, lanes)] = source.data.element.decode(stored_row)
