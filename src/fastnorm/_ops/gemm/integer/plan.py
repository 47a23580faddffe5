"""Planning the products of quantised files, and the quantising of their inputs. Every `out` is contiguous."""

import operator
from collections.abc import Sequence

from fastnorm._ops.common.copy_plan import contiguous, dense, parameter, untransposed
from fastnorm._ops.common.epilogue import activation_code
from fastnorm._ops.common.layout_plan import rows_of
from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.gemm.integer import dynamic
from fastnorm._ops.gemm.integer.exact import Exact, Scaling, multiply_exactly
from fastnorm._ops.gemm.integer.legs import PIECE, Legs, Tiles, make_legs, tile_words
from fastnorm._ops.gemm.integer.packed_integers import IntegerLayout
from fastnorm._ops.gemm.linear_plan import dequantized_product, epilogue_of, plan_quantized_linear
from fastnorm._ops.gemm.quantized.packed_n_bits import BlockLayout
from fastnorm._ops.gemm.tile import ROWS
from fastnorm._plan.operand import Operand, absent
from fastnorm._plan.plan import Plan, memory_cycles
from fastnorm._plan.size import larger, smaller
from fastnorm._runtime import tuning
from fastnorm._simd.element import FLOAT32, INT32
from fastnorm._simd.value import ceil_div, round_up


def dynamic_range(plan: Plan, x: Operand, out: Operand) -> None:
    """out = the scale and the zero point of DynamicQuantizeLinear. Zeros alone have the scale 1, and NaN gives NaN."""
    x, most_parts = contiguous(plan, x), plan.threads * tuning.Threads.MOST_GRAINS
    part = round_up(larger(ceil_div(x.size, most_parts), 1), tuning.Integer.RANGE_PART)
    parts, extremes = ceil_div(x.size, part), plan.temporary((most_parts, 2), INT32)
    plan.run(
        dynamic.find_extremes, dynamic.Extremes(x.data, x.size, part, extremes.data), parts, memory_cycles(x.nbytes)
    )
    plan.run(dynamic.choose_parameters, dynamic.Range(extremes.data, parts, out.data), 1, parts)


def quantize_bytes(plan: Plan, x: Operand, parameters: Operand, out: Operand) -> None:
    """out = the bytes of DynamicQuantizeLinear, given the result of `dynamic_range`."""
    job = dynamic.Bytes(contiguous(plan, x).data, contiguous(plan, parameters).data, out.data)
    plan.run(dynamic.round_to_bytes, job, x.size, x.size // tuning.Quantized.ROUNDED_PER_CYCLE, tuning.Copies.ALIGN)


def _block(plan: Plan, tiles: int, features: int, column_bytes: int, cycles: int) -> tuple[int, int]:
    """The tiles and the columns of a unit."""
    width, team = panel_width(INT32), plan.team(cycles)
    widest = max(min(tuning.Integer.COLUMNS, tuning.Integer.WEIGHT_BYTES // max(column_bytes, 1)) // width, 1) * width
    strips = ceil_div(tiles, tuning.Integer.STRIP_TILES)
    wanted = ceil_div(team * smaller(team, tuning.Integer.UNITS_PER_THREAD), strips)
    across = larger(ceil_div(features, widest), wanted)
    return ceil_div(tiles, strips), round_up(ceil_div(features, across), width)


def _product_cycles(out: Operand, depth: int, panels: Operand) -> int:
    products = out.size * depth // (FLOAT32.lanes * tuning.Integer.PRODUCTS_PER_CYCLE)
    return products + memory_cycles(panels.nbytes + out.nbytes)


def integer_linear(
    plan: Plan,
    x: Operand,
    x_zero: Operand,
    arrays: Sequence[Operand],
    layout: IntegerLayout,
    out: Operand,
    scale: Operand | None = None,
    x_scale: Operand | None = None,
    bias: Operand | None = None,
    activation: str | None = None,
    residual: Operand | None = None,
) -> None:
    """An int32 out = sum((x - x_zero) * (weight - zero)), exactly.

    A float32 one = activation(sum * (x_scale * scale) + bias) + residual, and may be the residual itself.
    A float32 x stands for the bytes that `quantize_bytes` would make of it with `x_scale` and `x_zero`.
    """
    assert x_scale or x.element is not FLOAT32
    if out.size == 0:
        return
    (panels, columns, limits), features, depth = arrays, layout.features, layout.depth
    rows, pieces = out.size // features, ceil_div(depth, PIECE)
    count, x_scales = ceil_div(rows, ROWS), parameter(plan, x_scale, FLOAT32)
    legs, totals = plan.temporary((count, tile_words(pieces)), INT32), plan.temporary((rows,), INT32)
    tiles = Tiles(legs.data, legs.strides[0], *divmod(rows, count), totals.data)
    reading = Legs(rows_of(untransposed(plan, x)), x_zero.data, x_scales, depth, layout.centre, limits.data, tiles)
    plan.run(make_legs, reading, count, x.size)

    scaling = None
    if out.element is FLOAT32:
        epilogue = epilogue_of(plan, out, bias, activation_code(activation), residual)
        scaling = Scaling(x_scales, parameter(plan, scale and scale.broadcast_to((features,)), FLOAT32), epilogue)
    cycles = _product_cycles(out, depth, panels)
    block_tiles, block_columns = _block(plan, count, features, depth, cycles)
    job = Exact(
        x=tiles,
        tiles=count,
        x_type=absent(x.element),
        x_zero=x_zero.data,
        panels=panels.data,
        pieces=pieces,
        offsets=columns.data,
        totals=columns.view((), skip=columns.strides[0]).data,
        columns=features,
        block_tiles=block_tiles,
        block_columns=block_columns,
        out=out.data,
        scaling=scaling,
    )
    plan.run(multiply_exactly, job, ceil_div(count, block_tiles) * ceil_div(features, block_columns), cycles)


def block_linear(
    plan: Plan,
    x: Operand,
    arrays: Sequence[Operand],
    layout: BlockLayout,
    out: Operand,
    bias: Operand | None = None,
    activation: str | None = None,
    residual: Operand | None = None,
) -> None:
    """out = activation(x @ weight.T + bias) + residual, which `out` may be. `x` ends within the weight's last block."""
    padded, depth = layout.panels, operator.index(x.shape[-1])
    if round_up(depth, padded.superblock) != padded.depth:
        raise ValueError(f"x has shape {x.shape}, expected one that ends in the last block of {padded.depth} terms")
    (panels,), exact = arrays, padded._replace(depth=depth)
    if layout.rounds_x or x.size == 0 or out.size == 0:
        plan_quantized_linear(plan, x, panels, bias, residual, out, layout=exact, activation=activation)
        return
    epilogue = epilogue_of(plan, out, bias, activation_code(activation), residual)
    dequantized_product(plan, x, panels, exact, dense(plan, out, residual), epilogue)
