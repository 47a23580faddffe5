"""Planning a linear layer with its bias, activation and residual."""

import math
from typing import Any

from fastnorm._ops.common.copy_plan import contiguous, copy, dense, parameter, untransposed, zero
from fastnorm._ops.common.epilogue import Epilogue, activation_code
from fastnorm._ops.common.layout_plan import rows_of, walk_of
from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.gemm.plan import gemm, multiply_blocks
from fastnorm._ops.gemm.quantized.format import PIECE
from fastnorm._ops.gemm.quantized.packed_blocks import Layout
from fastnorm._ops.gemm.quantized.panels import Quantized
from fastnorm._ops.gemm.quantized.rounding import Rounding, block_words, round_rows
from fastnorm._ops.gemm.route_plan import Factors
from fastnorm._plan.operand import Operand, Shape
from fastnorm._plan.plan import Plan, memory_cycles, planned
from fastnorm._plan.roles import Input, OptionalInput, Output, Words
from fastnorm._runtime import tuning
from fastnorm._simd.element import FLOAT32, FLOAT64, UINT32, Element
from fastnorm._simd.value import ceil_div


def _repacked(plan: Plan, panels: Operand, element: Element) -> Operand:
    """Panels of the width that a tile of `element` has: float64's are half as wide as the other types'."""
    count, depth, width = panels.shape
    new_width = panel_width(element)
    repacked = plan.temporary((ceil_div(count * width, new_width), depth, new_width), element.wide)
    if new_width < width:
        copy(plan, panels.split_axis(2, 2, new_width), repacked.split_axis(0, count, 2).transpose([0, 2, 1, 3]))
    else:
        for half in 0, 1:
            shape = (count + 1 - half) // 2, depth, width
            source = panels.view(shape, (2 * depth * width, width, 1), half * depth * width)
            copy(plan, source, repacked.view(shape, repacked.strides, half * width))
    return repacked


def _result(
    plan: Plan, x: Operand, weight_shape: Shape, bias: Operand | None, residual: Operand | None, out: Operand | None
) -> Operand:
    features, depth = weight_shape
    if x.shape[-1:] != (depth,):
        raise ValueError(f"x has shape {x.shape}, expected (..., {depth}) for a weight of shape {weight_shape}")
    shape = (*x.shape[:-1], features)
    if bias and not bias.broadcasts_to((1,) * bias.ndim + (features,)):
        raise ValueError(f"bias has shape {bias.shape}, expected {(features,)}")
    if residual and not residual.broadcasts_to(shape):
        raise ValueError(f"residual has shape {residual.shape}, expected one that broadcasts to {shape}")
    return plan.result("out", out, shape, x.element)


def epilogue_of(plan: Plan, y: Operand, bias: Operand | None, code: int, residual: Operand | None) -> Epilogue:
    features = y.shape[-1]
    bias = bias and bias.view((features,), bias.broadcast_to((1,) * bias.ndim + (features,)).strides[-1:])
    residual = residual and residual.broadcast_to(y.shape)
    if residual and residual.step(-1) != 1:
        residual = contiguous(plan, residual)
    residual = residual or Operand.null(y.element)
    return Epilogue(parameter(plan, bias, y.element), code, residual.data, walk_of(residual, 0, -1))


def plan_linear(
    plan: Plan,
    x: Input,
    weight: Input,
    bias: OptionalInput,
    residual: OptionalInput,
    out: Output,
    *,
    packed_features: int | None,
    activation: Any,
) -> Operand:
    code = activation_code(activation)
    if packed_features is None and weight.ndim != 2:
        raise ValueError(f"weight has shape {weight.shape}, expected (out_features, in_features)")
    features, depth = weight.shape[0] if packed_features is None else packed_features, weight.shape[1]
    y = _result(plan, x, (features, depth), bias, residual, out)
    if y.size == 0:
        return y

    if depth == 0:  # as one term of zeros, the bias and the rest still apply
        depth, packed_features, nothing = 1, None, plan.temporary((), x.element)
        zero(plan, nothing)
        x, weight = nothing.broadcast_to((*y.shape[:-1], 1)), nothing.broadcast_to((features, 1))
    if packed_features is None:
        right, panel_stride = weight.swap_last(), 0
    else:
        panels = weight if weight.shape[2] == panel_width(x.element) else _repacked(plan, weight, x.element)
        right, panel_stride = panels.view((depth, features), (panels.shape[2], 1)), depth * panels.shape[2]
    epilogue, left = epilogue_of(plan, y, bias, code, residual), x.expand(0) if x.ndim == 1 else x
    factors = Factors(left, right.broadcast_to(left.shape[:-2] + right.shape), left.ndim - 2, panel_stride)
    gemm(plan, factors, dense(plan, y, residual if out else None), epilogue)
    return y


def rounded_factors(plan: Plan, x: Operand, panels: Operand, layout: Layout) -> Factors:
    """For the integer tile."""
    (format, features, depth), block = layout, layout.block
    rows, blocks = math.prod(x.shape[:-1]), layout.superblocks * format.blocks
    rounded = plan.temporary((rows, blocks, planned(block_words(block))), UINT32)
    job = Rounding(
        x=rows_of(untransposed(plan, x)),
        depth=depth,
        block=block,
        blocks=blocks,
        shared=layout.superblock if format.shares_scale_of_x else block,
        zero=format.zero,
        in_halves=int(format.sums_in_halves),
        limits_pairs=format.limits_pairs,
        is_narrow=block < PIECE,
        out=rounded.data,
    )
    plan.run(round_rows, job, rows, x.size // tuning.Quantized.ROUNDED_PER_CYCLE)
    left, right = rounded.transpose([0, 1]), panels.view((blocks, features), (0, 1))
    return Factors(left, right, 0, panels.strides[0], Quantized(format, block))


def plan_quantized_linear(
    plan: Plan,
    x: Input,
    panels: Words,
    bias: OptionalInput,
    residual: OptionalInput,
    out: Output,
    *,
    layout: Layout,
    activation: Any,
) -> Operand:
    code, (format, features, depth) = activation_code(activation), layout
    if x.element is FLOAT64:
        expected = f"float32, float16 or bfloat16 for a weight in {format}"
        raise TypeError(f"x has type float64 or is converted to it, expected {expected}")
    y = _result(plan, x, (features, depth), bias, residual, out)
    if y.size == 0:
        return y

    factors = rounded_factors(plan, x, panels, layout)
    products = y.size * depth // (FLOAT32.lanes * tuning.Quantized.PRODUCTS_PER_CYCLE)
    epilogue, cycles = epilogue_of(plan, y, bias, code, residual), products + memory_cycles(panels.nbytes + y.nbytes)
    multiply_blocks(plan, factors, dense(plan, y, residual), epilogue, cycles)
    return y


def dequantized_product(
    plan: Plan, x: Operand, panels: Operand, layout: Layout, y: Operand, epilogue: Epilogue
) -> None:
    """`x` is not rounded: the weight becomes floats, a block of it at a time. `y` is contiguous."""
    format, features, depth = layout
    assert x.element.wide is FLOAT32
    left, right = contiguous(plan, x).view((y.size // features, depth)), panels.view((depth, features), (0, 1))
    factors = Factors(left, right, 0, panels.strides[0], dequantized=Quantized(format, layout.block))
    cycles = (y.size // 2 + features * tuning.Quantized.CYCLES_PER_DEQUANTIZED) * depth // FLOAT32.lanes
    multiply_blocks(plan, factors, y, epilogue, cycles)
