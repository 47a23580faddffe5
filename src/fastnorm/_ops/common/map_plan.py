"""Planning a formula over the elements of arrays."""

from collections.abc import Sequence

from fastnorm._ops.common.copy_plan import dense, untransposed
from fastnorm._ops.common.layout_plan import as_rows, in_memory_order, row_cycles, rows_of
from fastnorm._ops.common.mapping import Formula, Map, map_rows
from fastnorm._plan.operand import Operand, absent
from fastnorm._plan.plan import Plan, streams
from fastnorm._runtime import tuning
from fastnorm._simd.element import Element


def map_elements(
    plan: Plan,
    formula: Formula,
    sources: Sequence[Operand],
    result: Operand,
    factors: tuple[float, ...] = (),
    cycles_per_10: int = tuning.Elementwise.CYCLES_PER_10,
    further: Sequence[Operand | Element] = (),
) -> None:
    """result = formula(*sources, *factors). The sources broadcast.

    The formula's other values go to the `further` results, among which a type stands for one that is not wanted.
    """
    if result.size == 0:
        return
    further = [y if isinstance(y, Element) else in_memory_order(result, y)[1] for y in further]
    result, *sources = in_memory_order(result, *sources)
    sources = [untransposed(plan, source) for source in sources]
    others = tuple(absent(y) if isinstance(y, Element) else dense(plan, y, *sources).data for y in further)
    out, *sources = as_rows(dense(plan, result, *sources), *(source.broadcast_to(result.shape) for source in sources))
    streaming = streams(out.nbytes * (1 + len(others)) + sum(source.nbytes for source in sources))
    job = Map(formula, tuple(map(rows_of, sources)), out.shape[-1], factors, out.data, streaming, others)
    plan.run(map_rows, job, out.size, row_cycles(out, *sources) + cycles_per_10 * out.size // 10, tuning.Copies.ALIGN)
