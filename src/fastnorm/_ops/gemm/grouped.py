"""A product whose rows come in groups, each with its own packed weight, as in a mixture of experts.

A unit is a block of columns of every group, so the threads have equal work whichever groups are empty.
"""

from typing import NamedTuple

from fastnorm._ops.gemm import driver
from fastnorm._simd.control import loop, when
from fastnorm._simd.memory import Pointer, spans
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, Value, Var, ceil_div, maximum, minimum


class Grouped(NamedTuple):
    product: driver.Gemm  # of all the rows with the first group's weight
    ends: Pointer  # int64: the row after each group's last
    groups: Int
    weight_stride: Int

    def scratch(self) -> list[Buffer]:
        return self.product.scratch()


def multiply_groups(job: Grouped, start: Value, stop: Value, *scratch: Pointer) -> None:
    whole, done = job.product, Var(0)
    multiply = driver.multiply_quantized if whole.quantized else driver.multiply_blocks
    for group in loop(job.groups):
        first = done.get()
        done.set(minimum(maximum(job.ends[group], first), whole.rows))
        with when(done > first):
            own = whole._replace(
                a=whole.a._replace(data=whole.a.data + first * whole.a.row_stride),
                b=whole.b._replace(data=whole.b.data + group * job.weight_stride),
                out=whole.out + first * whole.columns,
                rows=done - first,
            )
            strips = ceil_div(own.rows, own.block_rows)
            multiply(own, start * strips, stop * strips, *scratch)
    left = start * whole.block_columns
    for row in loop(done.get(), whole.rows):
        for span in spans(minimum(stop * whole.block_columns, whole.columns) - left, whole.out.element.lanes):
            (whole.out + (row * whole.columns + left))[span] = 0.0
