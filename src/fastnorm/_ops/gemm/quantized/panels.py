"""Reading the blocks of a quantised panel."""

from collections.abc import Iterator
from typing import NamedTuple

from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.gemm.quantized.format import GROUP, Format
from fastnorm._simd.control import loop
from fastnorm._simd.element import BYTE, INT8, UINT32
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.value import F32, I32, Int, Value, pairwise


class Quantized(NamedTuple):
    """What a kernel must know of such a weight."""

    format: Format
    row_block: Int  # the block, which the format itself fixes unless a whole row has one scale

    @property
    def block(self) -> Int:
        return self.format.block or self.row_block

    @property
    def block_bytes(self) -> Int:
        """In a panel, with its share of the superblock's fields."""
        return self.format.header_bytes // self.format.blocks + self.format.code_bytes(self.block)

    def at(self, panel: Pointer, index: Int) -> "PanelBlock":
        format, code_bytes = self.format, self.format.code_bytes(self.block)
        superblock, within = index // format.blocks, index % format.blocks
        header = panel.view(BYTE) + superblock * (format.header_bytes + format.blocks * code_bytes)
        return PanelBlock(self, header, within, header + (format.header_bytes + within * code_bytes))


def vectors() -> list[Span]:
    """The columns of a panel."""
    return [Span(j, UINT32.lanes) for j in range(0, panel_width(UINT32), UINT32.lanes)]


class Step(NamedTuple):
    format: Format
    words: Pointer

    def codes(self, group: int, columns: Span) -> Value:
        """A group's codes, one to a byte."""
        planes, first = [], 0
        for plane in self.format.planes:
            index, shift = divmod(group * plane.bits, 8)
            word = self.words[columns.moved((first + index) * panel_width(UINT32))]
            moved = word >> shift - plane.lowest if shift >= plane.lowest else word << plane.lowest - shift
            planes.append(moved if plane.bits == 8 else moved & plane.mask << plane.lowest)
            first += self.format.step // GROUP * plane.bits // 8
        return pairwise(planes, lambda low, high: low | high)


class PanelBlock(NamedTuple):
    weight: Quantized
    header: Pointer  # of its superblock
    within: Int
    codes: Pointer

    def fields(self, columns: Span) -> list[Value]:
        """In float32."""
        values, data, width = [], self.header, panel_width(UINT32)
        for field in self.weight.format.fields:
            value = data.view(field.element)[columns.moved(self.within * width if field.count > 1 else 0)]
            value = value.signed if field.element is INT8 else value
            values.append(value if value.kind == F32 else value.to(I32).to(F32))
            data += width * field.nbytes
        return values

    def steps(self) -> Iterator[tuple[Value, Step]]:
        """Each with its first group."""
        format = self.weight.format
        for group in loop(0, self.weight.block // GROUP, format.step // GROUP):
            yield group, Step(format, (self.codes + format.code_bytes(group * GROUP)).view(UINT32))
