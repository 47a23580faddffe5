"""Planning a depthwise convolution that reads its planes where they lie."""

import math

from fastnorm._ops.common.copy_plan import contiguous, dense, parameter
from fastnorm._ops.conv.positions.planes import SUMS, Axis, Planes, convolve_planes
from fastnorm._ops.conv.problem_plan import Problem, has_channels_last
from fastnorm._ops.conv.taps_plan import cropped, tap_count
from fastnorm._plan.blocks import even_block
from fastnorm._plan.operand import absent
from fastnorm._plan.plan import Plan
from fastnorm._plan.size import larger
from fastnorm._runtime import target
from fastnorm._runtime.tuning import Conv
from fastnorm._simd.value import ceil_div


def suits_planes(problem: Problem) -> bool:
    x, out, axes = problem.x, problem.out, problem.reaches()
    if problem.channels != (1, 1) or out.element is not out.element.wide or x.element is not out.element:
        return False
    if not target.current.masked_loads or x.step(-1) != 1 or has_channels_last(out) or out.shape[3] == 1:
        return False
    if any(axis.phases > 1 for axis in axes) or tap_count(axes) > Conv.DEPTH:
        return False
    width = axes[2]
    is_short = larger(width.span, abs(width.offset), x.shape[4], out.shape[4]) <= Conv.PLANE_BLOCK
    return is_short and (width.hop == 1 or (width.hop, width.dilation) == (2, 1))


def plane_cycles(problem: Problem, samples: int) -> int:
    depth, height, width = axes = problem.reaches()
    tiles = ceil_div(height.positions * width.hop, SUMS) * ceil_div(width.positions, problem.out.element.lanes)
    steps = ceil_div(width.number, width.hop) * Conv.PLANE_STEP + Conv.PLANE_ROWS // width.hop
    plane = Conv.START + tiles * (tap_count(axes[:2]) * steps + SUMS // width.hop * Conv.COPY)
    return samples * problem.groups * depth.positions * plane


def convolve_by_planes(plan: Plan, problem: Problem) -> None:
    x, residual, reaches = problem.x, problem.residual, problem.reaches()
    out = dense(plan, problem.out, residual)
    depth, height, width = (
        Axis(size, stride, axis.positions, axis.number, axis.offset, axis.dilation, axis.hop)
        for size, stride, axis in zip(x.shape[2:], x.strides[2:], reaches, strict=True)
    )
    columns = out.shape[4]
    rows = even_block(out.shape[3], larger(1, Conv.PLANE_BLOCK // columns), SUMS)
    job = Planes(
        x=x.data,
        sample_stride=x.strides[0],
        channel_stride=x.strides[1],
        depth=depth,
        height=height,
        width=width,
        weight=contiguous(plan, cropped(problem.weight, reaches), out.element).data,
        bias=parameter(plan, problem.bias, out.element),
        residual=contiguous(plan, residual, out.element).data if residual else absent(out.element),
        out=out.data,
        activation=problem.activation,
        channels=problem.groups,
        block_rows=rows,
    )
    units = math.prod(out.shape[:3]) * ceil_div(out.shape[3], rows)
    plan.run(convolve_planes, job, units, plane_cycles(problem, out.shape[0]))
