"""Planning the product of groups of rows with a stack of packed weights."""

from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.gemm.grouped import Grouped, multiply_groups
from fastnorm._ops.gemm.linear_plan import epilogue_of, rounded_factors
from fastnorm._ops.gemm.plan import blocked_product
from fastnorm._ops.gemm.quantized.packed_blocks import Layout
from fastnorm._ops.gemm.route_plan import Factors
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan, memory_cycles
from fastnorm._plan.roles import Indices, Input, Words
from fastnorm._plan.size import smaller
from fastnorm._simd.element import FLOAT32
from fastnorm._simd.value import ceil_div

_UNITS_PER_THREAD = 4


def plan_grouped_linear(
    plan: Plan, x: Input, panels: Words, ends: Indices, out: Words, *, layout: Layout | int
) -> Operand:
    """out[ends[g - 1] : ends[g]] = x[the same rows] @ weights[g].T, and zeros after the last group.

    `panels` and `layout` are the `parts_of` one packed weight, in which each group has an equal number of whole panels.
    `ends` and `out` are contiguous. An end is clamped between the one before it and the number of rows.
    """
    (rows, depth), columns, groups, width = x.shape, out.shape[1], ends.size, panel_width(FLOAT32)
    assert x.element.wide is FLOAT32
    if out.size == 0:
        return out
    if isinstance(layout, Layout):
        factors = rounded_factors(plan, x, panels, layout._replace(features=columns))
    else:
        factors = Factors(x, panels.view((depth, columns), (width, 1)), 0, depth * width)
    read_bytes = smaller(rows, groups) * (panels.nbytes // groups)
    cycles = out.size * depth // (2 * FLOAT32.lanes) + memory_cycles(read_bytes)
    # The blocks suit a group of the average size, and a larger one has more of them.
    average = factors.a.view((ceil_div(rows, groups), factors.a.shape[1]), factors.a.strides)
    _, job, _ = blocked_product(plan, factors._replace(a=average), out, epilogue_of(plan, out, None, 0, None), team=1)
    share = ceil_div(ceil_div(columns, 2 * width), plan.team(cycles) * _UNITS_PER_THREAD) * 2 * width
    job = job._replace(rows=rows, block_columns=smaller(job.block_columns, share))
    grouped = Grouped(job, ends.data, groups, panels.size // groups)
    plan.run(multiply_groups, grouped, ceil_div(columns, job.block_columns), cycles)
    return out
