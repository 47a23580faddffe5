"""The one planner of GEMMs: it picks a path and its blocks from shapes, strides and cache sizes.

No choice that changes the order of a sum depends on the threads. For a packed weight, none depends on the rows.
"""

from typing import Any

from fastnorm._ops.common.copy_plan import contiguous, zero
from fastnorm._ops.common.epilogue import Epilogue
from fastnorm._ops.common.matrices import View, panel_width
from fastnorm._ops.common.split_plan import SplitSum
from fastnorm._ops.gemm import driver
from fastnorm._ops.gemm.driver import STRIP, Gemm, SmallGemms
from fastnorm._ops.gemm.route_plan import Factors, block_of, is_streamed, prefers_dots, route_of
from fastnorm._ops.gemm.shallow import Shallow, multiply_shallow
from fastnorm._ops.gemm.tile import Items, Left, Right
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._plan.operand import Operand, absent, merge_axes
from fastnorm._plan.plan import Plan, memory_cycles, streams
from fastnorm._plan.size import choose, flag, larger, smaller
from fastnorm._runtime import target, tuning
from fastnorm._simd.element import FLOAT64, Element
from fastnorm._simd.function import Kernel
from fastnorm._simd.value import ceil_div, round_up


def gemm(
    plan: Plan, factors: Factors, out: Operand, epilogue: Epilogue | None = None, a_sums: Operand | None = None
) -> None:
    """out = a @ b, summed over the terms, and for one item, a_sums = the sum of each row of a. Both are contiguous."""
    if a_sums and not _sums_in_passing(factors, out):
        sum_into(plan, factors.a.swap_last(), range(factors.a.ndim - 1), a_sums)
        a_sums = None
    if out.size == 0:
        return
    if factors.a.size == 0:
        zero(plan, out)
        return
    factors = _simplified(factors, may_transpose=epilogue is None)
    rows, depth, columns = factors.sizes
    count = factors.items * factors.terms
    moved = count * depth * (rows * factors.a.element.size + columns * factors.b.element.size) + out.nbytes
    cycles = (
        count * rows * depth * ceil_div(columns, out.element.lanes) // 2
        + memory_cycles(moved)
        + tuning.Gemm.CYCLES_PER_ITEM * count
    )
    if not epilogue and _is_small(factors, out.element):
        _multiply_small(plan, factors, out, cycles)
    elif not epilogue and _is_shallow(factors, out.element):
        _multiply_shallow(plan, factors, out, cycles)
    else:
        multiply_blocks(plan, _turned_if_narrow(plan, factors, out.element), out, epilogue, cycles, a_sums)


def _sums_in_passing(factors: Factors, out: Operand) -> bool:
    """Whether the product goes by blocks, with vectors that can run down the columns of a."""
    if factors.a.size == 0 or factors.sizes[2] < out.element.lanes:
        return False
    factors = _simplified(factors, may_transpose=False)
    if is_streamed(factors, out.element.wide) or _is_shallow(factors, out.element):
        return False
    return factors.a.strides[-2] == 1 and not prefers_dots(factors, out.element) and not _is_small(factors, out.element)


def _simplified(factors: Factors, may_transpose: bool) -> Factors:
    """Items that share their b become rows, and terms become depth, where the strides allow."""
    a, b, item_axes, *_ = factors
    rows, depth, columns = factors.sizes
    a_row, a_step, b_row, b_step = *a.strides[-2:], *b.strides[-2:]
    items = merge_axes(a.shape[:item_axes], a.strides[:item_axes], b.strides[:item_axes])
    terms = merge_axes(a.shape[item_axes:-2], a.strides[item_axes:-2], b.strides[item_axes:-2])
    if items and items[-1][2] == 0 and (rows == 1 or items[-1][1] == rows * a_row):
        count, stride, _ = items.pop()
        rows, a_row = rows * count, stride if rows == 1 else a_row
    if terms and (depth == 1 or terms[-1][1:] == (depth * a_step, depth * b_row)):
        count, *strides = terms.pop()
        depth, (a_step, b_row) = depth * count, strides if depth == 1 else (a_step, b_row)
    sizes, a_strides, b_strides = ([axis[field] for axis in items + terms] for field in range(3))
    # An axis of one element counts as contiguous.
    a = a.view((*sizes, rows, depth), (*a_strides, a_row, a_step if depth > 1 else 1))
    b = b.view((*sizes, depth, columns), (*b_strides, b_row, b_step if columns > 1 else 1))
    # The result is a vector either way, and tiles are wide; but very short rows of a are too costly to transpose.
    if may_transpose and columns == 1 and rows > 1 and (depth >= 4 or a_row == 1):
        a, b = b.swap_last(), a.swap_last()
    return factors._replace(a=a, b=b, item_axes=len(items))


def _turned_if_narrow(plan: Plan, factors: Factors, element: Element) -> Factors:
    """A small b of too few columns to fill a vector is copied to run along the depth, for dot products."""
    (rows, depth, columns), b = factors.sizes, factors.b
    is_narrow = columns < element.lanes and depth >= tuning.Gemm.TURNED_DEPTH * element.lanes and rows >= STRIP
    if not is_narrow or factors.b_panel_stride or factors.a.strides[-1] != 1 or b.nbytes > target.L2_BYTES:
        return factors
    return factors._replace(b=contiguous(plan, b.swap_last()).swap_last())


def _is_small(factors: Factors, element: Element) -> bool:
    a, b, item_axes, *_ = factors
    rows, depth, columns = factors.sizes
    is_plain = a.element is b.element is element is element.wide and item_axes <= 1 and factors.terms == 1
    fits = (
        depth <= tuning.Gemm.DEPTH
        and larger(a.size // factors.items, depth * columns) * element.size <= tuning.HALF_L1_BYTES
    )
    return is_plain and fits and rows * columns <= tuning.Gemm.SPLIT_OUTPUT and not prefers_dots(factors, element)


def _multiply_small(plan: Plan, factors: Factors, out: Operand, cycles: int) -> None:
    a, b, item_axes, *_ = factors
    rows, depth, columns = factors.sizes
    element, packs_b = out.element, flag(b.strides[-1] != 1)
    b_size = depth * choose(packs_b != 0, round_up(columns, panel_width(element)), columns)
    together = larger(1, tuning.HALF_L1_BYTES // ((rows * (depth + columns) + b_size) * element.size))
    items = Items(together, a.strides[0] * item_axes, b.strides[0] * item_axes, rows * columns)
    left, right = Left(a.data, a.strides[-2], a.strides[-1]), Right(b.data, b.strides[-2], 0)
    job = SmallGemms(left, right, out.data, rows, columns, depth, items, packs_b, b.strides[-1])
    plan.run(driver.multiply_small, job, factors.items, cycles)


def _is_shallow(factors: Factors, element: Element) -> bool:
    _, depth, columns = factors.sizes
    is_one = factors.a.ndim == 2 and factors.a.element is factors.b.element is element and not factors.b_panel_stride
    return is_one and (depth <= tuning.Gemm.SHALLOW_DEPTH) & (columns >= tuning.Gemm.SHALLOW_COLUMNS)


def _multiply_shallow(plan: Plan, factors: Factors, out: Operand, cycles: int) -> None:
    a, b = factors.a, factors.b if factors.b.strides[-1] == 1 else contiguous(plan, factors.b)
    job = Shallow(View(a.data, *a.strides), b.data, b.strides[0], out.data, b.shape[1], b.shape[0], streams(out.nbytes))
    plan.run(multiply_shallow, job, out.size, cycles, tuning.Copies.ALIGN)


def multiply_blocks(
    plan: Plan, factors: Factors, out: Operand, epilogue: Epilogue | None, cycles: int, a_sums: Operand | None = None
) -> None:
    kernel, job, split = blocked_product(plan, factors, out, epilogue, plan.team(cycles), a_sums)
    blocks = ceil_div(job.rows, job.block_rows) * ceil_div(job.columns, job.block_columns)
    plan.run(kernel, job, split.parts * factors.items * blocks, cycles)
    split.merge()


def blocked_product(
    plan: Plan, factors: Factors, out: Operand, epilogue: Epilogue | None, team: int, a_sums: Operand | None = None
) -> tuple[Kernel, Any, SplitSum]:
    """The kernel, its `Gemm`, and the parts of its sums."""
    (rows, depth, columns), wide = factors.sizes, out.element.wide
    route = route_of(factors, out.element)
    in_place = bool(epilogue) and any(result == out.base for result, _ in plan.in_place)  # the residual is still unread
    overruns = factors.quantized is not None and columns % panel_width(wide) != 0  # its tile writes whole panels
    sums_apart = bool(out.element is not wide or in_place or overruns)
    route = route._replace(most_rows=smaller(route.most_rows, tuning.Gemm.MOST_ROWS)) if sums_apart else route
    if route.kernel is driver.multiply_by_dots and factors.a.strides[-1] != 1:
        factors = factors._replace(a=contiguous(plan, factors.a))
    terms, most_parts = factors.terms * depth, 1
    if not epilogue:  # split-K, where the output is too small to share out
        most_parts = smaller(terms // route.part_depth, terms * out.size // tuning.Gemm.PART_PRODUCTS)
        most_parts = choose(out.size <= tuning.Gemm.SPLIT_OUTPUT, most_parts, 1)
    split = SplitSum(plan, factors.terms * ceil_div(depth, route.block_depth), most_parts)
    others = split.parts * factors.items
    block_rows, block_columns = block_of(factors, route, wide, others, team, plan.threads)
    job = Gemm(
        a=factors.matrices(factors.a),
        b=factors.matrices(factors.b),
        out=out.data,
        items=factors.items,
        terms=factors.terms,
        rows=rows,
        columns=columns,
        depth=depth,
        block_rows=block_rows,
        block_columns=block_columns,
        block_depth=route.block_depth,
        part=split.part,
        partials=split.partials_if_split(out, wide),
        packs_a=flag(route.packs_a),
        packs_b=flag(route.packs_b),
        b_panel_stride=factors.b_panel_stride,
        ahead=route.ahead,
        looks_ahead=flag(route.looks_ahead),
        epilogue=epilogue,
        in_pairs=route.in_pairs,
        a_sums=split.partials(a_sums, FLOAT64).data if a_sums else absent(FLOAT64),
        sums_apart=flag(sums_apart),
        quantized=factors.quantized,
        dequantized=factors.dequantized,
        is_streamed=route.kernel is driver.multiply_streamed,
    )
    return route.kernel, job, split
