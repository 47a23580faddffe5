"""Planning an embedding whose table is a packed weight."""

from collections.abc import Sequence

from fastnorm._ops.common.fault import Fault
from fastnorm._ops.common.matrices import Block, panel_width
from fastnorm._ops.gemm.lookup import Lookup, look_up
from fastnorm._ops.gemm.quantized.packed_blocks import Layout
from fastnorm._ops.gemm.quantized.panels import Quantized
from fastnorm._ops.index.plan import checked_offsets
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan, memory_cycles
from fastnorm._plan.roles import Words
from fastnorm._simd.element import UINT32


def rows(
    plan: Plan,
    arrays: Sequence[Operand],
    layout: Layout | int,
    indices: Operand,
    out: Operand,
    fault: Fault,
    wraps: bool = False,
) -> None:
    """out = weight.unpack()[indices], contiguous in any float type. `arrays` and `layout` are the weight's `parts_of`.

    The indices are int64, and as for `gather`.
    """
    (panels,) = arrays
    if isinstance(layout, Layout):
        features, width, quantized = layout.features, panel_width(UINT32), Quantized(layout.format, layout.block)
    else:
        features, width, quantized = layout, panels.shape[2], None
    chosen = checked_offsets(plan, panels.view((features,)), [indices], range(indices.ndim), fault, wraps)
    if out.size:
        job = Lookup(
            Block(panels.data, panels.strides[0]), width, quantized, out.shape[-1], chosen.data, out.data, fault
        )
        panel_bytes = panels.strides[0] * panels.element.size
        plan.run(look_up, job, indices.size, out.size + indices.size * memory_cycles(panel_bytes))


def plan_rows(
    plan: Plan, panels: Words, indices: Words, out: Words, status: Words, *, layout: Layout | int, wraps: bool
) -> Operand:
    rows(plan, [panels], layout, indices, out, Fault(status.data, 1), wraps)
    return out
