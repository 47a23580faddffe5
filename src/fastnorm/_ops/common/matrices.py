"""Copying a block of a matrix of any strides and type into the panels that the register tile reads best."""

from typing import NamedTuple

from fastnorm._runtime import target
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.control import blocks, cases, loop
from fastnorm._simd.element import Element
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, advance, spans
from fastnorm._simd.shuffle import from_lanes, join, quad_lanes, transpose_quads
from fastnorm._simd.value import Bool, Int, Var, minimum, select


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

    def where(self, condition: Bool, otherwise: "Block") -> "Block":
        return Block(
            self.data.where(condition, otherwise.data), select(condition, self.row_stride, otherwise.row_stride)
        )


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


def _starts(source: View, lanes: int, columns: Int | None) -> list[Pointer]:
    """Of a vector's columns, of which spare lanes repeat the last."""
    if columns is not None:
        return [source.at(0, minimum(lane, columns - 1)).data for lane in range(lanes)]
    address = Var(source.data.address)
    return [advance(address, source.data.element, source.step) for _ in range(lanes)]


def _turn(rows: Int, source: View, columns: Int | None, out: Block) -> None:
    """Squares of 128 bits are loaded to their places, and transposed there. The last may overlap the one before."""
    element, wide = source.data.element, out.data.element
    quad, per_line = quad_lanes(wide.kind), CACHE_LINE // element.size
    ahead = select(rows <= 4 * per_line, 3, 1) * wide.lanes * source.step
    for first, count in blocks(0, rows, per_line):
        for i in (minimum(at, rows - quad) for at in loop(first, first + count, quad)):
            starts = _starts(source._replace(data=source.data + i), wide.lanes, columns)
            quads = [start.stored(Span(0, quad)) for start in starts]
            squares = [element.decode(join(quads[lane::quad])).to(wide.kind) for lane in range(quad)]
            for row, vector in enumerate(transpose_quads(squares)):
                out.at(i + row).data[Span(0, wide.lanes)] = vector
        # Afterwards, or with a power-of-two step these cache lines would evict those above.
        for start in _starts(source._replace(data=source.data + (first + ahead)), wide.lanes, None):
            start.prefetch()


def _copy_columns(rows: Int, columns: Int, source: View, out: Panels) -> None:
    lanes, quad = out.data.element.lanes, quad_lanes(out.data.element.kind)
    for in_squares in cases((source.row_stride == 1) & (rows >= quad)):
        for j, count in blocks(0, columns, lanes):
            own, target = source.at(0, j), Block(out.column(j), out.row_stride)
            if in_squares:
                for is_whole in cases(count == lanes):
                    _turn(rows, own, None if is_whole else count, target)
                continue
            starts = _starts(own, lanes, count)
            for i in loop(rows):
                stored = from_lanes([start.stored(i * source.row_stride) for start in starts])
                target.at(i).data[Span(0, lanes)] = source.data.element.decode(stored)
