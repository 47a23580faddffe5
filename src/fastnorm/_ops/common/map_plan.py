"""Planning a formula over the elements of arrays."""

from collections.abc import Sequence

from fastnorm._ops.common.copy_plan import ELEMENT_ALIGN, dense, gather_bytes, untransposed
from fastnorm._ops.common.layout_plan import as_rows, row_cycles, rows_of
from fastnorm._ops.common.mapping import PIECE, Map, map_rows
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan, streams


def map_elements(
    plan: Plan, formula: str, sources: Sequence[Operand], result: Operand, cycles: float, factor: float = 1.0
) -> None:
    """result = formula(*sources), which takes about `cycles` for each element. The sources broadcast."""
    if result.size == 0:
        return
    sources = [untransposed(plan, source) for source in sources]
    out, *sources = as_rows(dense(plan, result, *sources), *(source.broadcast_to(result.shape) for source in sources))
    rows = tuple(rows_of(source) for source in sources)
    job = Map(formula, rows, out.shape[-1], factor, out, streams(out.nbytes + sum(s.nbytes for s in sources)))
    total = row_cycles(out, *sources) + int(cycles * out.size)
    plan.run(map_rows, job, out.size, total, gather_bytes(rows, PIECE), ELEMENT_ALIGN)
