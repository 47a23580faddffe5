"""Unpacking the codes of a panel into bytes, once for all the tiles that will read them."""

import functools

from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.gemm.quantized.format import GROUP, PIECE, Format
from fastnorm._ops.gemm.quantized.panels import Quantized, vectors
from fastnorm._ops.gemm.quantized.parts import Numbers, Plane
from fastnorm._runtime import tuning
from fastnorm._simd.control import loop
from fastnorm._simd.element import BYTE, FLOAT32, UINT32
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int


class _Expanded(Format):
    """The same codes, with each block's scale and offset in float32."""

    def __init__(self, source: Format) -> None:
        self._source, self.name = source, f"{source} in bytes"
        self.block, self.has_offsets = source.block, source.has_offsets
        self.parts = *[Numbers(FLOAT32)] * (1 + source.has_offsets), Plane(8)

    @property
    def codes(self) -> range:
        return self._source.codes

    @property
    def zero(self) -> int:
        return self._source.zero

    @property
    def step(self) -> int:
        return self.block or PIECE


_expanded_format = functools.cache(_Expanded)


def expanded(weight: Quantized) -> Quantized:
    return weight._replace(format=_expanded_format(weight.format))


def expanded_blocks(weight: Quantized) -> Int:
    return tuning.Quantized.EXPANDED_DEPTH // weight.block


def expansion_buffer(weight: Quantized) -> Buffer:
    return Buffer(BYTE, expanded_blocks(weight) * expanded(weight).block_bytes, weight.format.bits < 8)


@outlined
def expand(weight: Quantized, panel: Pointer, first: Int, blocks: Int, out: Pointer) -> None:
    format, width = weight.format, panel_width(UINT32)
    for index in loop(blocks):
        source, target = weight.at(panel, first + index), expanded(weight).at(out, index)
        for span in vectors():
            fields = source.fields(span)
            target.header.view(FLOAT32)[span] = format.scale(fields)
            if format.has_offsets:
                target.header.view(FLOAT32)[span.moved(width)] = format.offset(fields)
        for start, step in source.steps():
            for span in vectors():
                for group, codes in enumerate([step.codes(group, span) for group in range(format.step // GROUP)]):
                    target.codes.view(UINT32)[span.moved((start + group) * width)] = codes
