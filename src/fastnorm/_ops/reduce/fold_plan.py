"""Planning the reductions other than sums of floats, running results and rankings, for every element type."""

from collections.abc import Sequence

from fastnorm._ops.common.layout_plan import as_rows, in_memory_order, row_cycles, rows_of, walk_of
from fastnorm._ops.reduce.folds import Fold, Lines, Running, fold_along, fold_down, run_along
from fastnorm._ops.reduce.ranking import Ranking, find_best, find_top
from fastnorm._plan.operand import Operand, absent
from fastnorm._plan.plan import Plan, memory_cycles
from fastnorm._plan.size import choose, flag, floor_power, larger, smaller
from fastnorm._runtime import tuning
from fastnorm._simd.element import INDEX
from fastnorm._simd.function import Kernel
from fastnorm._simd.value import ceil_div


def _runs_along_terms(terms: Operand, kept: Operand) -> bool:
    """Whether vectors should lie along the reduced axes: the denser ones, unless they are short and the others not."""
    (length, step), (columns, stride) = ((rows.shape[-1], abs(rows.strides[-1])) for rows in (terms, kept))
    is_short = smaller(length, columns) < tuning.Folds.SHORT
    return bool(choose(is_short, length > columns, step < stride))


def fold(plan: Plan, x: Operand, axes: Sequence[int], out: Operand, combine: str) -> None:
    """Reduce `axes` by "max", "min", "mul" or "add" into a contiguous `out`, which may keep them or not.

    NaN propagates, integers wrap, and no terms give the identity.
    """
    if out.size == 0:
        return
    axes = [axis % x.ndim for axis in axes]
    kept = x.transpose([axis for axis in range(x.ndim) if axis not in axes])
    kept, result = in_memory_order(kept, out.view(kept.shape))
    (kept,), (terms,) = as_rows(kept), as_rows(*in_memory_order(x.transpose(axes)))
    is_along = _runs_along_terms(terms, kept)
    # The parts follow from the shapes alone, or a product's bits would depend on the threads.
    most_parts = smaller(x.size // tuning.Folds.PART_ELEMENTS, terms.size // tuning.Folds.PART_ROWS)
    enough = tuning.Sums.MOST_PARTS * (1 if is_along else tuning.Folds.COLUMNS) // out.size
    parts = floor_power(larger(1, smaller(most_parts, enough, tuning.Sums.MOST_PARTS)))
    partials = plan.temporary((parts, out.size), x.element.wide) if parts > 1 else out
    rows, across = (terms, kept) if is_along else (kept, terms)
    source = rows_of(rows), larger(rows.shape[-1], 1), walk_of(across)
    job = Fold(combine, *source, out.size, terms.size, ceil_div(terms.size, parts), partials.data, walk_of(result))
    cycles = across.size * row_cycles(rows) if terms.size else out.size
    align = 1 if is_along else smaller(out.size, tuning.Copies.ALIGN)
    plan.run(fold_along if is_along else fold_down, job, parts * out.size, cycles, align)
    if partials is not out:
        fold(plan, partials, [0], out, combine)


def _starts(x: Operand) -> Operand:
    """The first element of each line along the last axis."""
    return x.transpose(range(x.ndim - 1))


def _lines(x: Operand, starts: Operand) -> Lines:
    return Lines(x.data, walk_of(starts, 0, -1), starts.strides[-1], x.strides[-1])


def _side_by_side(starts: Operand) -> int:
    """The lines that a thread takes together: whole vectors and cache lines, if they are adjacent."""
    return choose(starts.strides[-1] == 1, tuning.Folds.ADJACENT, 1)


def running(plan: Plan, x: Operand, out: Operand, combine: str) -> None:
    """The cumulative "add" or "mul" along the last axis. 16-bit floats run in float32."""
    if out.size == 0:
        return
    targets, sources = as_rows(*in_memory_order(_starts(out), _starts(x)))
    job = Running(combine, _lines(x, sources), _lines(out, targets), targets.shape[-1], x.shape[-1])
    cycles = choose(targets.strides[-1] == 1, memory_cycles(4 * x.nbytes), x.size * tuning.Folds.CYCLES_PER_STEP)
    plan.run(run_along, job, targets.size, cycles, _side_by_side(targets))


def _rank(plan: Plan, kernel: Kernel, x: Operand, out: Operand, wanted: int, largest: bool, last: bool) -> None:
    if out.size == 0:
        return
    (starts,), length = as_rows(_starts(x)), x.shape[-1]
    if wanted > length:
        raise ValueError(f"cannot pick {wanted} of the {length} elements of an axis")
    cycles = x.size // 2 + out.size * tuning.Folds.CYCLES_PER_RANK
    # The winners are the same however a line is cut, so the threads may decide.
    parts = larger(1, smaller(plan.team(cycles) // starts.size, length // (wanted * tuning.Folds.RANKS_PER_PART)))
    options = wanted, choose(largest, 0, -1), flag(last)
    no_labels, no_values = absent(INDEX), absent(x.element)
    job = Ranking(
        _lines(x, starts), starts.shape[-1], length, length // parts, parts, *options, no_labels, no_values, out.data
    )
    if parts == 1:
        plan.run(kernel, job, starts.size, cycles, _side_by_side(starts))
        return
    values, labels = (plan.temporary((starts.size, parts * wanted), element) for element in (x.element, INDEX))
    plan.run(kernel, job._replace(values=values.data, out=labels.data), starts.size * parts, cycles)
    candidates, count = _lines(values, _starts(values)), parts * wanted
    job = job._replace(x=candidates, columns=starts.size, length=count, part=count, parts=1, labels=labels.data)
    plan.run(kernel, job, starts.size, values.size * tuning.Folds.CYCLES_PER_RANK)


def arg_extreme(plan: Plan, x: Operand, out: Operand, largest: bool, last: bool) -> None:
    """The position of the largest or smallest element along the last axis: the first or the last such. NaN wins."""
    _rank(plan, find_best, x, out, 1, largest, last)


def top_indices(plan: Plan, x: Operand, out: Operand, largest: bool) -> None:
    """The positions of the best elements along the last axis, in a contiguous `out`, whose last axis says how many.

    The best comes first, and of equals the earlier. NaN counts as the largest value.
    """
    _rank(plan, find_top, x, out, out.shape[-1], largest, last=False)
