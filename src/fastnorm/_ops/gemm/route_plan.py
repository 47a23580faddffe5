"""How a GEMM reads its operands, and how its output is cut into blocks."""

import functools
import math
from typing import NamedTuple

from fastnorm._ops.common.layout_plan import walk_of
from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.gemm import driver, streamed, tile
from fastnorm._ops.gemm.driver import STRIP, Matrices
from fastnorm._ops.gemm.quantized.format import PIECE
from fastnorm._ops.gemm.quantized.panels import Quantized
from fastnorm._plan.blocks import cheapest, even_block
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import planned
from fastnorm._plan.size import choose, larger, smaller
from fastnorm._runtime import target, tuning
from fastnorm._simd.element import BFLOAT16, FLOAT32, Element
from fastnorm._simd.function import Kernel
from fastnorm._simd.value import ceil_div, round_up


class Factors(NamedTuple):
    """a is (*items, *terms, rows, depth) and b is (*items, *terms, depth, columns)."""

    a: Operand
    b: Operand
    item_axes: int
    b_panel_stride: int = 0  # of a packed weight
    quantized: Quantized | None = None  # like the next, as in a `Gemm`; b's own strides are then 0 and 1
    dequantized: Quantized | None = None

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
            operand.data,
            walk_of(operand, 0, self.item_axes),
            walk_of(operand, self.item_axes, -2),
            *operand.strides[-2:],
        )


def prefers_dots(factors: Factors, element: Element) -> bool:
    rows, depth, columns = factors.sizes
    if factors.b_panel_stride or factors.b.strides[-2] != 1 or depth < 2 * element.lanes:
        return False
    # Folding a sum across its lanes must cost less than transposing b, or than the lanes that a narrow b wastes.
    return rows <= smaller(depth // element.lanes, tuning.Gemm.FEW_ROWS) or (
        columns < element.lanes and factors.a.strides[-1] == 1
    )


def is_streamed(factors: Factors, wide: Element) -> bool:
    (rows, depth, columns), b = factors.sizes, factors.b
    if factors.b_panel_stride or b.strides[-1] != 1:
        return False
    is_large = (depth * columns * b.element.size > tuning.Gemm.DIRECT_BYTES) & (columns > 4 * panel_width(wide))
    return is_large & (rows <= tuning.Gemm.STREAMED_ROWS)


def _prefers_pairs(factors: Factors, element: Element) -> bool:
    """Never for a packed weight, whose rows would get other bits in a larger batch."""
    is_bfloat16 = factors.a.element is factors.b.element is BFLOAT16 and element is FLOAT32
    return (
        target.current.bfloat16_dot
        and is_bfloat16
        and factors.sizes[0] > tuning.Gemm.FEW_ROWS
        and not factors.b_panel_stride
    )


class Route(NamedTuple):
    """How a unit reads its operands, and how large it may be."""

    block_depth: int
    most_columns: int
    packs_b: bool = False
    ahead: int = 0  # for prefetching b
    looks_ahead: bool = False
    part_depth: int = tuning.Gemm.PART_DEPTH  # the least that is worth a part of split-K
    kernel: Kernel = driver.multiply_blocks
    most_rows: int = STRIP
    packs_a: bool = False
    in_pairs: bool = False


def _crowds_sets(stride: int, element: Element, sets: int) -> bool:
    """Whether rows this far apart fall in no more than this many sets of the first-level cache."""
    return stride * element.size % (tuning.PAGE_BYTES // sets) == 0


def _packed_weight_route(factors: Factors, wide: Element) -> Route:
    (rows, depth, _), width = factors.sizes, panel_width(wide)
    looks_ahead = tuning.Gemm.LOOK_AHEAD_ROWS <= rows <= STRIP
    # One row streams best down a single tile's panels, and looking ahead needs room for a second block.
    room = target.L2_BYTES // (8 if rows == 1 or looks_ahead else 4)
    return Route(
        block_depth=even_block(depth, tuning.Gemm.DEPTH),
        most_columns=max(width, room // (tuning.Gemm.DEPTH * wide.size)),
        packs_b=factors.b.element is not wide and rows > tuning.Gemm.MANY_ROWS,
        ahead=tuning.Gemm.WEIGHT_ROWS_AHEAD * width,
        looks_ahead=looks_ahead,
    )


def _quantized_route(factors: Factors, block: int) -> Route:
    block_depth = even_block(factors.sizes[1], tuning.Quantized.DEPTH // block)
    fitting = target.L2_BYTES // 2 // (block_depth * block)  # columns, which the next strips find in the cache
    most_columns = larger(smaller(fitting, tuning.Quantized.COLUMNS), panel_width(FLOAT32))
    return Route(block_depth, most_columns, kernel=driver.multiply_quantized)


def _dequantized_route(factors: Factors) -> Route:
    rows, depth, _ = factors.sizes
    room = choose(rows > tuning.Gemm.FEW_ROWS, target.L2_BYTES // 4, tuning.HALF_L1_BYTES)
    most_columns = larger(room // (tuning.Gemm.DEPTH * FLOAT32.size), panel_width(FLOAT32))
    return Route(even_block(depth, tuning.Gemm.DEPTH, PIECE), most_columns, packs_b=True)


def _plain_route(factors: Factors, wide: Element) -> Route:
    (rows, depth, columns), b = factors.sizes, factors.b
    room = choose(rows > tuning.Gemm.MANY_ROWS, tuning.Gemm.BLOCK_BYTES, target.L2_BYTES // 2)
    route = Route(even_block(depth, tuning.Gemm.DEPTH), room // (tuning.Gemm.DEPTH * wide.size))
    is_large = depth * columns * b.element.size > tuning.Gemm.DIRECT_BYTES
    aliases = _crowds_sets(b.strides[-2], b.element, 2)
    is_reused = rows > choose(aliases, tile.ROWS, tuning.Gemm.FEW_ROWS)
    if b.strides[-1] != 1 or is_reused & (is_large | aliases | (b.element is not wide)):
        return route._replace(packs_b=True)
    return route


def _packs_a(factors: Factors, wide: Element) -> bool:
    (rows, depth, columns), (row_stride, step), width = factors.sizes, factors.a.strides[-2:], panel_width(wide)
    direct_bytes = choose(_crowds_sets(step, wide, 4), tuning.HALF_L1_BYTES, tuning.Gemm.DIRECT_BYTES)
    is_scattered = (step != 1) & (depth * abs(step) * wide.size > direct_bytes) & (columns > width)
    # A tile's rows of a stay in the first-level cache while a small panel of b passes, unless they crowd its sets.
    is_crowded = (rows >= tile.ROWS) & _crowds_sets(row_stride, wide, 1) & (columns >= tuning.Gemm.SPREAD_COLUMNS)
    has_small_panels = tuning.Gemm.DEPTH * width * wide.size <= tuning.HALF_L1_BYTES
    return factors.a.element is not wide or is_scattered | (is_crowded & has_small_panels)


def route_of(factors: Factors, element: Element) -> Route:
    """For an output of this type."""
    (rows, depth, _), a, wide = factors.sizes, factors.a, element.wide
    if factors.quantized:
        return _quantized_route(factors, planned(factors.quantized.block))
    if prefers_dots(factors, wide) and (a.strides[-1] == 1 or a.nbytes <= target.L2_BYTES):
        block_depth = even_block(depth, tuning.Gemm.DOT_DEPTH, wide.lanes)
        return Route(block_depth, tuning.Gemm.MOST_ROWS, kernel=driver.multiply_by_dots)
    if is_streamed(factors, wide):
        most_columns = tuning.Gemm.STREAMED_BYTES // (rows * wide.size)
        block_depth = even_block(depth, tuning.Gemm.DEPTH // 2, streamed.TERMS)
        return Route(block_depth, most_columns, part_depth=block_depth, kernel=driver.multiply_streamed)
    if factors.dequantized:
        return _dequantized_route(factors)._replace(most_rows=rows, packs_a=_packs_a(factors, wide))
    route = (_packed_weight_route if factors.b_panel_stride else _plain_route)(factors, wide)
    in_pairs = _prefers_pairs(factors, wide)
    return route._replace(
        most_rows=rows,
        packs_a=_packs_a(factors, wide),
        packs_b=route.packs_b or in_pairs,
        in_pairs=in_pairs,
    )


def _factors(threads: int) -> list[int]:
    """Small ones, since a block reads least when it is about square."""
    return [factor for factor in (2, 3, 4, 6, 8, 12, 16) if factor < threads]


def block_of(factors: Factors, route: Route, wide: Element, others: int, team: int, threads: int) -> list[int]:
    """The rows and columns of a unit, for which the team ends soonest. There are `others` such outputs."""
    rows, depth, columns = factors.sizes
    starts_runs = factors.b.strides[-1] == 1 and not factors.b_panel_stride
    start = tuning.Gemm.ROW_COST if starts_runs else tuning.Gemm.UNIT_COST
    row_cost, column_cost = (
        tuning.Gemm.READ_COST + tuning.Gemm.PACK_COST * packs for packs in (route.packs_a, route.packs_b)
    )

    def cost(block_rows: int, block_columns: int) -> int:
        """Each unit also reads its rows of a and its columns of b, and perhaps packs them."""
        units = others * ceil_div(rows, block_rows) * ceil_div(columns, block_columns)
        height, span = smaller(block_rows, rows), smaller(block_columns, columns)
        return ceil_div(units, team) * (height * span + row_cost * height + column_cost * span + start)

    fewest_down, fewest_across = ceil_div(rows, route.most_rows), ceil_div(columns, route.most_columns)
    all_halves: tuple[int, ...] = ()
    if team > 1:
        depth *= planned(factors.quantized.block) if factors.quantized else 1
        # Every new shape pays for each candidate, which a short product would notice.
        all_halves = (2, 8) if others * rows * columns * depth < tuning.Gemm.SHORT_PRODUCTS else (2, 3, 4, 8, 16)
    # Rows are cut for the whole team, or for a factor of it; the columns then complete a multiple of the team.
    downs = [fewest_down, *(round_up(fewest_down * halves // 2, team) for halves in all_halves)]
    downs += [round_up(fewest_down, factor) for factor in _factors(threads) if all_halves]
    costs, panels = [], (1 if factors.quantized else tile.panels_of(rows)) * panel_width(wide)
    for down in downs:
        height = round_up(ceil_div(rows, down), tile.ROWS)
        strips = others * ceil_div(rows, height)
        acrosses = [round_up(strips * (fewest_across * halves // 2), team) // strips for halves in all_halves]
        for across in [fewest_across, *acrosses]:
            block = height, round_up(ceil_div(columns, across), panels)
            costs.append((cost(*block), block))
    affordable = functools.reduce(smaller, [cost for cost, _ in costs]) * (100 + tuning.Gemm.BALANCE_PERCENT) // 100
    # The smallest block evens out the team, and of equal ones the squarest reads least.
    sizes = (choose(cost <= affordable, math.prod(block) + sum(block), 1 << 61) for cost, block in costs)
    return cheapest(zip(sizes, (block for _, block in costs), strict=True))
