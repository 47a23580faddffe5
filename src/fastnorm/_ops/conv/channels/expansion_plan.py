"""Planning a depthwise convolution together with the 1 x 1 one before it."""

import math
from collections.abc import Iterator

from fastnorm._ops.common.copy_plan import parameter
from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.conv.channels.expansion import Expansion
from fastnorm._ops.conv.channels.filter_plan import FilterLayout, KeptLayouts, laid_out
from fastnorm._ops.conv.channels.forward_plan import ChannelMethod
from fastnorm._ops.conv.channels.pixels import Strides
from fastnorm._ops.conv.channels.pixels_plan import box_of, extents, offsets_of, pixel_pitch, product_cycles
from fastnorm._ops.conv.channels.products import Matrix
from fastnorm._ops.conv.problem_plan import Problem
from fastnorm._plan.blocks import up_to
from fastnorm._plan.operand import Shape
from fastnorm._plan.plan import Plan
from fastnorm._plan.size import larger, smaller
from fastnorm._runtime import tuning
from fastnorm._runtime.tuning import ConvChannels


def expansion_of(plan: Plan, problem: Problem, kept: KeptLayouts) -> Expansion:
    """For a dense 1 x 1 convolution with no stride, padding or residual, whose `out` is never stored."""
    x, wide, depth = problem.x, problem.out.element, problem.x.shape[1]
    (panels,) = laid_out(plan, problem, FilterLayout(wide, (1, 1, 1), is_depthwise=False), kept)
    strides = Strides(*x.strides)
    offsets = offsets_of(plan, problem.whole_reaches(), depth, strides)
    weights, bias = Matrix(panels.data, depth * panel_width(wide)), parameter(plan, problem.bias, wide)
    return Expansion(x.data, strides, offsets.data, depth, weights, bias, problem.activation)


class ExpandedMethod(ChannelMethod):
    """The problem's `x` has channels last, and stands for the expansion's result."""

    def __init__(self, problem: Problem, expansion: Expansion, in_channels: int) -> None:
        super().__init__(problem, 0)
        self._first, self._depth = expansion, in_channels

    def _pixels(self, block: Shape) -> int:
        """The most that a box reads. Its neighbours make their common ones again."""
        return math.prod(map(smaller, extents(self._axes, block), (block[0], *self._x.shape[2:])))

    def _boxes(self, whole: Shape) -> Iterator[Shape]:
        for rows in up_to(ConvChannels.EXPANDED_ROWS, math.prod(whole)):
            yield box_of(whole, rows, ConvChannels.EXPANDED_PLANES if self._axes[0].span else 1, ConvChannels.WIDEST)

    def _unit_cycles(self, squares: Shape, channels: int) -> int:
        wide, pixels = self._wide, self._pixels(squares)
        spilled = larger(0, pixels * channels * wide.size - ConvChannels.EXPANDED_BYTES)
        expanding = product_cycles(pixels, channels, self._depth, wide, tuning.Gemm.DEPTH)
        reading = (pixels * self._depth * wide.size + 2 * spilled) // ConvChannels.EXPANDED_BYTES_PER_CYCLE
        return super()._unit_cycles(squares, channels) + expanding + reading

    def _expansion(self, block: Shape, channels: int) -> Expansion:
        return self._first._replace(pitch=pixel_pitch(channels, self._wide), most_pixels=self._pixels(block))
