"""Turning the blocks of a panel into floats: for a product with an `x` that is not rounded, and to look up rows."""

from collections.abc import Iterator

from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.gemm.quantized.format import GROUP, Format
from fastnorm._ops.gemm.quantized.panels import PanelBlock, Quantized, vectors
from fastnorm._simd.control import loop
from fastnorm._simd.element import FLOAT32
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span
from fastnorm._simd.value import F32, I8, I32, Int, Value


def _integers(format: Format, codes: Value) -> Value:
    """As floats, from the bytes of codes."""
    return (codes.signed if format.codes.start < 0 else codes).to(I32).to(F32) - format.zero


def _groups(block: PanelBlock, columns: Span) -> Iterator[tuple[Value, Value]]:
    """The first term and the codes of each."""
    for first, step in block.steps():
        for group in range(step.format.step // GROUP):
            yield (first + group) * GROUP, step.codes(group, columns)


@outlined
def dequantize_panels(weight: Quantized, panels: Int, first: Int, blocks: Int, source: Block, out: Block) -> None:
    """A row of each is a panel."""
    format, width = weight.format, panel_width(FLOAT32)
    for panel in loop(panels):
        for index in loop(blocks):
            block, rows = weight.at(source.at(panel).data, first + index), out.at(panel, index * weight.block * width)
            for span in vectors():
                fields = block.fields(span)
                for k, codes in _groups(block, span):
                    for byte in range(GROUP):
                        integers = _integers(format, (codes >> 8 * byte).to(I8))
                        rows.data[span.moved((k + byte) * width)] = format.weights(fields, integers)


def dequantize_column(weight: Quantized, panel: Pointer, column: Value, blocks: Int, out: Pointer) -> None:
    own = Span(column, 1)
    for index in loop(blocks):
        block = weight.at(panel, index)
        fields = [field.lane(0) for field in block.fields(own)]
        for k, codes in _groups(block, own):
            weights = weight.format.weights(fields, _integers(weight.format, codes.view(I8)))
            out[Span(index * weight.block + k, GROUP)] = weights
