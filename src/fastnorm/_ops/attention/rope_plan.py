"""The planners of rotary position embedding and its gradient."""

from fastnorm._ops.attention.rope import Rope, rotate
from fastnorm._ops.common.copy_plan import dense
from fastnorm._ops.common.layout_plan import rows_of, walk_of
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan, memory_cycles
from fastnorm._plan.roles import Input, Output
from fastnorm._runtime import tuning


def _turn(
    plan: Plan,
    name: str,
    x: Operand,
    cos: Operand,
    sin: Operand,
    out: Operand | None,
    interleaved: bool,
    direction: float,
) -> Operand:
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"{name} has shape {x.shape}, expected (..., T, E) with an even E")
    pairs = x.shape[-1] // 2
    angles = (*x.shape[:-1], pairs)
    for table_name, table in ("cos", cos), ("sin", sin):
        if not table.broadcasts_to(angles):
            raise ValueError(f"{table_name} has shape {table.shape}, expected one that broadcasts to {angles}")
    y = plan.result("out", out, x.shape, x.element)
    if x.size:
        out = y if y.step(-1) == 1 and not y.is_contiguous else dense(plan, y, x)
        if out is y and y.strides == x.strides:  # such as the heads of a packed array, turned in place
            plan.in_place.add((y.base, x.base))
        cosines, sines = (rows_of(table.broadcast_to(angles)) for table in (cos, sin))
        job = Rope(rows_of(x), cosines, sines, pairs, int(interleaved), direction, out.data, walk_of(out, 0, -1))
        rows = x.size // x.shape[-1]
        plan.run(rotate, job, rows, memory_cycles(2 * x.nbytes) + rows * tuning.Attention.ROPE_CYCLES_PER_ROW)
    return y


def plan_rope(plan: Plan, x: Input, cos: Input, sin: Input, out: Output, *, interleaved: bool) -> Operand:
    return _turn(plan, "x", x, cos, sin, out, interleaved, 1.0)


def plan_rope_backward(plan: Plan, dy: Input, cos: Input, sin: Input, out: Output, *, interleaved: bool) -> Operand:
    return _turn(plan, "dy", dy, cos, sin, out, interleaved, -1.0)
