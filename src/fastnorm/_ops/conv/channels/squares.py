"""Winograd's method on the height and the width, with vectors along the channels. A square is m x m outputs.

The squares' inputs are transformed, each component is multiplied by its own matrix, and the products are transformed
back. An axis that is not transformed, such as the depth, keeps its taps among the terms of those products.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from fastnorm._ops.common.matrices import Block
from fastnorm._ops.conv.boxes import Extent, each_place
from fastnorm._ops.conv.channels.pixels import Strides
from fastnorm._ops.conv.minimal_filters import F2, F4, PLAIN, MinimalFilter, Transform
from fastnorm._simd.control import loop, switch
from fastnorm._simd.element import Element
from fastnorm._simd.function import outlined
from fastnorm._simd.memory import Pointer, Span, advance, keep_order
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, Value, Var, constant, fma, pairwise

# A job names one by its index. The first stands for the direct method.
FORMS = (PLAIN, PLAIN), (F2, F2), (F4, F4), (PLAIN, F4)
Form: TypeAlias = tuple[MinimalFilter, MinimalFilter]


def each_form(index: Int) -> Iterator[Form]:
    return (FORMS[known] for known in switch(index, range(1, len(FORMS))))


def transform_square(
    along: Sequence[Transform], columns: int, column: Callable[[int], list[Value]], spill: Pointer
) -> Iterator[list[Value]]:
    """Down each column, then along each row. In between the values wait in memory, being too many for the registers."""
    for j in range(columns):
        turned = along[0](column(j))
        lanes = turned[0].lanes
        for i, value in enumerate(turned):
            spill[Span((i * columns + j) * lanes, lanes)] = value
    keep_order()
    for i in range(len(turned)):
        yield along[1]([spill[Span((i * columns + j) * lanes, lanes)] for j in range(columns)])


def spill_buffer(element: Element) -> Buffer:
    return Buffer(element, F4.points**2 * element.lanes)


def _down(start: Pointer, count: int, stride: Int) -> list[Pointer]:
    address = Var(start.address)
    return [advance(address, start.element, stride) for _ in range(count)]


@outlined
def transform_inputs(
    form: Int,
    size: Extent,
    channels: Int,
    slab: Pointer,
    pitches: Strides,
    out: Block,
    out_pitches: Strides,
    spill: Pointer,
) -> None:
    """For this many squares. `out` has a row for each component."""
    whole = Span(0, slab.element.lanes)
    for high, wide in each_form(form):
        for n, d, h, w in each_place(size):
            source = slab + pitches.offset((n, d, h * high.size, w * wide.size))
            target = out.data + out_pitches.offset((n, d, h, w))
            for channel in loop(0, channels, whole.lanes):
                tops, address = _down(source + channel, wide.points, pitches.width), Var((target + channel).address)

                def column(j: int) -> list[Value]:
                    return [pixel[whole] for pixel in _down(tops[j], high.points, pitches.height)]

                for row in transform_square((high.inputs, wide.inputs), wide.points, column, spill):
                    for value in row:
                        advance(address, slab.element, out.row_stride)[whole] = value


@outlined
def transform_outputs(
    form: Int, size: Extent, channels: Int, products: Block, component: Int, bias: Pointer, sums: Block, spill: Pointer
) -> None:
    """From a row for each square to one for each output. `spill` is left starting with zeros if all are finite."""
    element = sums.data.element
    whole, witness = Span(0, element.lanes), Var(constant(0, element.kind, element.lanes))
    for high, wide in each_form(form):
        width = size.width * wide.size
        for strip in loop(size.samples * size.depth * size.height):
            for w in loop(size.width):
                source = products.at(strip * size.width + w).data
                target = sums.at(strip * high.size * width + w * wide.size).data
                for channel in loop(0, channels, whole.lanes):
                    tops = _down(source + channel, wide.points, component)

                    def column(j: int) -> list[Value]:
                        return [product[whole] for product in _down(tops[j], high.points, wide.points * component)]

                    offset, address = bias[whole.moved(channel)], Var((target + channel).address)
                    for row in transform_square((high.outputs, wide.outputs), wide.points, column, spill):
                        pixels = _down(advance(address, element, width * sums.row_stride), wide.size, sums.row_stride)
                        for pixel, value in zip(pixels, row, strict=True):
                            pixel[whole] = value + offset
                        witness.set(fma(pairwise(row), 0.0, witness))
    spill[whole] = witness
