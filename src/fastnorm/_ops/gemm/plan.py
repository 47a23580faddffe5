"""The one planner of matrix products: it picks a path and its blocks from shapes, strides and cache sizes.

No choice that changes the order of a sum depends on the threads. For a packed weight, none depends on the rows.
"""

import itertools
import math
from typing import NamedTuple

from fastnorm._ops.common.copy_plan import contiguous, even_block, zero
from fastnorm._ops.common.epilogue import Epilogue
from fastnorm._ops.common.layout_plan import walk_of
from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.gemm import driver, tile
from fastnorm._ops.gemm.driver import DEPTH, STRIP, Gemm, Matrices, SmallGemms
from fastnorm._ops.gemm.tile import Items, Left, Right
from fastnorm._ops.reduce.sum_plan import sum_into
from fastnorm._plan.operand import Operand, merge_axes
from fastnorm._plan.plan import Plan, memory_cycles
from fastnorm._runtime import target
from fastnorm._simd.element import BFLOAT16, FLOAT32, Element
from fastnorm._simd.memory import scratch_bytes
from fastnorm._simd.value import ceil_div, round_up

_TURNED_DEPTH = 8  # the fewest vectors that repay folding a sum
_DOT_DEPTH = 2048  # the lanes split it further
# A large b is streamed past few rows, this many of its own side by side; fewer if they compete for a cache's sets.
_STREAMED_DEPTH, _ALIASED_DEPTH, _ALIASED_ROWS = 32, 8, tile.ROWS
_FEW_ROWS = 2 * tile.ROWS  # up to here, packing b costs more than it saves
_DIRECT_BYTES = 64 << 10  # of an operand that is read where it lies
# Of a block of b that many rows pass over. The CPUs that have a small second-level cache can stream it from the third.
_BLOCK_BYTES = target.L2_BYTES // 2 if target.L2_BYTES >= 1 << 20 else 1 << 20
_WAY_BYTES = 4096  # addresses this far apart share a set of the first-level cache
_SPREAD_COLUMNS = 96  # the least that repay moving the rows of a to different sets
_SMALL_BYTES = 16 << 10  # half of a first-level cache
_READ_COST, _PACK_COST, _UNIT_COST = 2, 24, 16  # for each k, in multiply-adds: of an element, and of a unit
_ROW_COST = 400  # of a unit that starts a new run of memory with each k
_BALANCE_PRICE = 0.02  # the share of time to give for smaller units, which a faster core can take from a slower
_MANY_ROWS = 96  # fewer use a block of b before it leaves the second-level cache, and widen a weight in registers
_LOOK_AHEAD_ROWS = 10  # from here, the arithmetic on one block lasts long enough to fetch the next from memory
_MOST_ROWS = 512  # for which sums in scratch stay in cache
_PART_DEPTH, _PART_PRODUCTS = 2048, 1 << 17  # the least of a part of the depth
_MOST_PARTS, _PARTED_OUTPUT = 64, 1 << 14


class Factors(NamedTuple):
    """a is (*items, *terms, rows, depth) and b is (*items, *terms, depth, columns)."""

    a: Operand
    b: Operand
    item_axes: int
    b_panel_stride: int = 0  # of a packed weight

    @property
    def items(self) -> int:
        return math.prod(self.a.shape[: self.item_axes])

    @property
    def terms(self) -> int:
        return math.prod(self.a.shape[self.item_axes : -2])

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Rows, depth and columns."""
        return self.a.shape[-2], self.a.shape[-1], self.b.shape[-1]

    def matrices(self, operand: Operand) -> Matrices:
        return Matrices(
            operand, walk_of(operand, 0, self.item_axes), walk_of(operand, self.item_axes, -2), *operand.strides[-2:]
        )


def gemm(plan: Plan, factors: Factors, out: Operand, epilogue: Epilogue | None = None) -> None:
    """out = a @ b, summed over the terms. `out` is contiguous."""
    if out.size == 0:
        return
    if factors.a.size == 0:
        zero(plan, out)
        return
    factors = _simplified(factors, may_transpose=epilogue is None)
    rows, depth, columns = factors.sizes
    count = factors.items * factors.terms
    moved = count * depth * (rows * factors.a.element.size + columns * factors.b.element.size) + out.nbytes
    cycles = count * rows * depth * ceil_div(columns, out.element.lanes) // 2 + memory_cycles(moved) + 30 * count
    if not epilogue and _is_small(factors, out.element):
        _multiply_small(plan, factors, out, cycles)
    else:
        _multiply_blocks(plan, _turned_if_narrow(plan, factors, out.element), out, epilogue, cycles)


def _simplified(factors: Factors, may_transpose: bool) -> Factors:
    """Items that share their b become rows, and terms become depth, where the strides allow."""
    a, b, item_axes, _ = factors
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


def _prefers_dots(factors: Factors, element: Element) -> bool:
    rows, depth, columns = factors.sizes
    if factors.b_panel_stride or factors.b.strides[-2] != 1 or depth < 2 * element.lanes:
        return False
    # Folding a sum across its lanes must cost less than transposing b, or than the lanes that a narrow b wastes.
    return rows <= min(depth // element.lanes, _FEW_ROWS) or (columns < element.lanes and factors.a.strides[-1] == 1)


def _turned_if_narrow(plan: Plan, factors: Factors, element: Element) -> Factors:
    """A small b of too few columns to fill a vector is copied to run along the depth, for dot products."""
    (rows, depth, columns), b = factors.sizes, factors.b
    is_narrow = columns < element.lanes and depth >= _TURNED_DEPTH * element.lanes and rows >= STRIP
    if not is_narrow or factors.b_panel_stride or factors.a.strides[-1] != 1 or b.nbytes > target.L2_BYTES:
        return factors
    return factors._replace(b=contiguous(plan, b.swap_last()).swap_last())


def _prefers_pairs(factors: Factors, element: Element) -> bool:
    """Never for a packed weight, whose rows would get other bits in a larger batch."""
    is_bfloat16 = factors.a.element is factors.b.element is BFLOAT16 and element is FLOAT32
    return target.current.bfloat16_dot and is_bfloat16 and factors.sizes[0] > _FEW_ROWS and not factors.b_panel_stride


def _is_small(factors: Factors, element: Element) -> bool:
    a, b, item_axes, _ = factors
    rows, depth, columns = factors.sizes
    is_plain = a.element is b.element is element is element.wide and item_axes <= 1 and factors.terms == 1
    fits = depth <= DEPTH and max(a.size // factors.items, depth * columns) * element.size <= _SMALL_BYTES
    return is_plain and fits and rows * columns <= _PARTED_OUTPUT and not _prefers_dots(factors, element)


def _multiply_small(plan: Plan, factors: Factors, out: Operand, cycles: int) -> None:
    a, b, item_axes, _ = factors
    rows, depth, columns = factors.sizes
    element, packs_b = out.element, b.strides[-1] != 1
    b_size = depth * (round_up(columns, panel_width(element)) if packs_b else columns)
    together = max(1, _SMALL_BYTES // ((rows * (depth + columns) + b_size) * element.size))
    items = Items(together, a.strides[0] * item_axes, b.strides[0] * item_axes, rows * columns)
    left, right = Left(a, *a.strides[-2:]), Right(b, b.strides[-2], 0)
    job = SmallGemms(left, right, out, rows, columns, depth, items, int(packs_b), b.strides[-1])
    plan.run(driver.multiply_small, job, factors.items, cycles, scratch_bytes((element, packs_b * together * b_size)))


def _shared_out(job: Gemm, others: int, team: int) -> Gemm:
    """The job with blocks no larger than its own, such that the team ends soonest."""
    rows, columns = job.rows, job.columns
    start = _ROW_COST if job.b.step == 1 and not job.b_panel_stride else _UNIT_COST

    def cost(block: tuple[int, int]) -> float:
        """Each unit also reads its rows of a and its columns of b, and perhaps packs them."""
        units = others * ceil_div(rows, block[0]) * ceil_div(columns, block[1])
        height, span = min(block[0], rows), min(block[1], columns)
        reads = (_READ_COST + _PACK_COST * job.packs_a) * height + (_READ_COST + _PACK_COST * job.packs_b) * span
        return ceil_div(units, team) * (height * span + reads + start)

    def choices(count: int, most: int, multiple: int) -> list[int]:
        fewest = ceil_div(count, most)
        counts = [fewest, *(round_up(fewest * halves // 2, team) for halves in (2, 3, 4, 8, 16) if team > 1)]
        return list(dict.fromkeys(round_up(ceil_div(count, blocks), multiple) for blocks in counts))

    heights, spans = (
        choices(rows, job.block_rows, tile.ROWS),
        choices(columns, job.block_columns, tile.panels_of(rows) * panel_width(job.out.element)),
    )
    costs = {block: cost(block) for block in itertools.product(heights, spans)}
    affordable = [block for block in costs if costs[block] <= min(costs.values()) * (1 + _BALANCE_PRICE)]
    block_rows, block_columns = min(affordable, key=math.prod)
    return job._replace(block_rows=block_rows, block_columns=block_columns)


class _Route(NamedTuple):
    """How a unit reads its operands, and how large it may be."""

    block_depth: int
    most_columns: int
    packs_b: bool = False
    ahead: int = 0  # for prefetching b
    part_depth: int = _PART_DEPTH  # the least that is worth a thread, if the output is too small to share out


def _route(factors: Factors, wide: Element) -> _Route:
    (rows, depth, columns), b, width = factors.sizes, factors.b, panel_width(wide)
    block_depth, is_large = even_block(depth, DEPTH), depth * columns * b.element.size > _DIRECT_BYTES
    most_columns = (_BLOCK_BYTES if rows > _MANY_ROWS else target.L2_BYTES // 2) // (DEPTH * wide.size)
    if factors.b_panel_stride:
        # One row streams best down a single tile's panels, and looking ahead needs room for a second block.
        share = 8 if rows == 1 or _LOOK_AHEAD_ROWS <= rows <= STRIP else 4
        most_columns = max(width, target.L2_BYTES // share // (DEPTH * wide.size))
        return _Route(block_depth, most_columns, b.element is not wide and rows > _MANY_ROWS, 32 * width)
    aliases = b.strides[-2] * b.element.size % (_WAY_BYTES // 2) == 0
    is_reused = rows > (_ALIASED_ROWS if aliases else _FEW_ROWS)
    if b.strides[-1] != 1 or (is_reused and (is_large or aliases or b.element is not wide)):
        return _Route(block_depth, most_columns, packs_b=True)
    if is_large and columns > 4 * width:
        together = _ALIASED_DEPTH if aliases else _STREAMED_DEPTH
        return _Route(together, 2 * _SMALL_BYTES // (rows * wide.size), ahead=8 * width, part_depth=DEPTH // 2)
    return _Route(block_depth, most_columns)


def _packs_a(factors: Factors, wide: Element) -> bool:
    (rows, depth, columns), (row_stride, step), width = factors.sizes, factors.a.strides[-2:], panel_width(wide)
    direct_bytes = _SMALL_BYTES if step * wide.size % (_WAY_BYTES // 4) == 0 else _DIRECT_BYTES
    is_scattered = step != 1 and depth * abs(step) * wide.size > direct_bytes and columns > width
    # A tile's rows of a stay in the first-level cache while a small panel of b passes, unless they crowd its sets.
    is_crowded = rows >= tile.ROWS and row_stride * wide.size % _WAY_BYTES == 0 and columns >= _SPREAD_COLUMNS
    return factors.a.element is not wide or is_scattered or (is_crowded and DEPTH * width * wide.size <= _SMALL_BYTES)


def _multiply_blocks(plan: Plan, factors: Factors, out: Operand, epilogue: Epilogue | None, cycles: int) -> None:
    (rows, depth, columns), a, wide = factors.sizes, factors.a, out.element.wide
    most_rows = rows if out.element is wide else _MOST_ROWS
    if _prefers_dots(factors, wide) and (a.strides[-1] == 1 or a.nbytes <= target.L2_BYTES):
        kernel, a, packs_a, most_rows = (
            driver.multiply_by_dots,
            a if a.strides[-1] == 1 else contiguous(plan, a),
            False,
            STRIP,
        )
        route = _Route(even_block(depth, _DOT_DEPTH, wide.lanes), _MOST_ROWS)
    else:
        kernel, packs_a, route = driver.multiply_blocks, _packs_a(factors, wide), _route(factors, wide)

    in_pairs = _prefers_pairs(factors, wide) and kernel is driver.multiply_blocks
    route = route._replace(packs_b=True) if in_pairs else route
    steps, terms, parts = factors.terms * ceil_div(depth, route.block_depth), factors.terms * depth, 1
    if not epilogue and out.size <= _PARTED_OUTPUT:
        parts = max(1, min(terms // route.part_depth, terms * out.size // _PART_PRODUCTS, _MOST_PARTS))
    part_steps = ceil_div(steps, 1 << parts.bit_length() - 1)
    parts = ceil_div(steps, part_steps)
    shares = plan.temporary((parts, out.size), wide) if parts > 1 else Operand.null(wide)
    job = Gemm(
        a=factors.matrices(a),
        b=factors.matrices(factors.b),
        out=out,
        items=factors.items,
        terms=factors.terms,
        rows=rows,
        columns=columns,
        depth=depth,
        block_rows=most_rows,
        block_columns=route.most_columns,
        block_depth=route.block_depth,
        part_steps=part_steps,
        parts=shares,
        packs_a=int(packs_a),
        packs_b=int(route.packs_b),
        b_panel_stride=factors.b_panel_stride,
        ahead=route.ahead,
        looks_ahead=int(factors.b_panel_stride > 0 and _LOOK_AHEAD_ROWS <= rows <= STRIP),
        epilogue=epilogue,
        in_pairs=in_pairs,
    )
    job = _shared_out(job, parts * job.items, plan.team(cycles))
    units = parts * job.items * ceil_div(rows, job.block_rows) * ceil_div(columns, job.block_columns)
    plan.run(kernel, job, units, cycles, scratch_bytes(*driver.scratch_pieces(job)))
    if parts > 1:
        sum_into(plan, shares, [0], out)
