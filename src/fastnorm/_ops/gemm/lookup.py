"""Reading chosen rows of a packed weight, which its panels hold as columns. A unit is an index."""

from typing import NamedTuple

from fastnorm._ops.common.fault import Fault
from fastnorm._ops.common.matrices import Block
from fastnorm._ops.common.rows import gather
from fastnorm._ops.gemm.quantized.dequantizing import dequantize_column
from fastnorm._ops.gemm.quantized.panels import Quantized
from fastnorm._ops.index.offsets import is_clear
from fastnorm._simd.control import loop, when
from fastnorm._simd.element import FLOAT32
from fastnorm._simd.memory import Pointer, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, Value, ceil_div, round_up


class Lookup(NamedTuple):
    panels: Block  # a row for each
    width: Int
    quantized: Quantized | None
    depth: Int
    rows: Pointer  # which have been checked
    out: Pointer
    fault: Fault

    def scratch(self) -> list[Buffer]:
        if self.quantized:
            return [Buffer(FLOAT32, round_up(self.depth, self.quantized.block))]
        return [Buffer(self.panels.data.element, self.depth)]


def look_up(job: Lookup, start: Value, stop: Value, buffer: Pointer) -> None:
    with when(is_clear(job.fault)):
        for index in loop(start, stop):
            panel, column = divmod(job.rows[index], job.width)
            if weight := job.quantized:
                dequantize_column(weight, job.panels.at(panel).data, column, ceil_div(job.depth, weight.block), buffer)
            else:
                gather(buffer, job.panels.at(panel, column).data, job.width, job.depth)
            for span in spans(job.depth, job.out.element.lanes):
                (job.out + index * job.depth)[span] = buffer[span]
