"""Turning packed float32 blocks of bfloat16 numbers into pairs along the depth, for the CPU's bfloat16 dot product.

Both work in place, and pad an odd depth with a zero.
"""

from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.gemm.tile import Left, Right
from fastnorm._simd.control import loop
from fastnorm._simd.element import BFLOAT16, BFLOAT16_PAIR
from fastnorm._simd.memory import Span, spans
from fastnorm._simd.value import I16, I32, Int, ceil_div, minimum, select


def pair_left(a: Left, rows: Int, depth: Int) -> Left:
    lanes = a.data.element.lanes
    for i in loop(rows):
        row = a.data + i * a.row_stride
        for span in spans(depth, lanes):
            row.view(BFLOAT16).store(Span(span.at, lanes), (row[span].view(I32) >> 16).to(I16))
    return a._replace(data=a.data.view(BFLOAT16_PAIR))


def pair_right(b: Right, columns: Int, depth: Int) -> Right:
    words = b.data.view(BFLOAT16_PAIR)
    width = panel_width(words.element)
    for panel in loop(ceil_div(columns, width)):
        rows = words + panel * b.panel_stride
        for k in loop(0, depth, 2):
            even, odd = (rows[Span(row * width, width)] for row in (k, minimum(k + 1, depth - 1)))
            rows[Span((k >> 1) * width, width)] = even >> 16 | select(k + 1 < depth, odd, 0)
    return b._replace(data=words)
