"""Planning a formula over the elements of arrays."""

from collections.abc import Callable, Sequence

from fastnorm._ops.common.copy_plan import dense, untransposed
from fastnorm._ops.common.layout_plan import as_rows, in_memory_order, row_cycles, rows_of
from fastnorm._ops.common.mapping import Map, map_rows
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan, streams
from fastnorm._runtime import tuning
from fastnorm._simd.value import Value


def map_elements(
    plan: Plan,
    formula: Callable[..., Value],
    sources: Sequence[Operand],
    result: Operand,
    factors: tuple[float, ...] = (),
    cycles_per_10: int = tuning.Elementwise.CYCLES_PER_10,
) -> None:
    """result = formula(*sources, *factors). The sources broadcast."""
    if result.size == 0:
        return
    result, *sources = in_memory_order(result, *sources)
    sources = [untransposed(plan, source) for source in sources]
    out, *sources = as_rows(dense(plan, result, *sources), *(source.broadcast_to(result.shape) for source in sources))
    streaming = streams(out.nbytes + sum(source.nbytes for source in sources))
    job = Map(formula, tuple(map(rows_of, sources)), out.shape[-1], factors, out.data, streaming)
    plan.run(map_rows, job, out.size, row_cycles(out, *sources) + cycles_per_10 * out.size // 10, tuning.Copies.ALIGN)
