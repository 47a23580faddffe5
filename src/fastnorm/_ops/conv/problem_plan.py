"""What both ways to convolve are asked to do, and the planning that they share."""

from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._ops.common.copy_plan import contiguous, copy
from fastnorm._ops.common.epilogue import finish_alone
from fastnorm._ops.common.map_plan import map_elements
from fastnorm._ops.common.split_plan import SplitSum
from fastnorm._ops.conv.taps_plan import Reach, Window
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan
from fastnorm._plan.size import larger, smaller
from fastnorm._runtime import tuning
from fastnorm._simd.element import Element


class Problem(NamedTuple):
    """out = activation(convolution of x + bias + residual). None of the arrays is empty."""

    x: Operand
    weight: Operand
    out: Operand
    windows: Sequence[Window]
    groups: int
    transposed: bool
    bias: Operand | None = None
    residual: Operand | None = None  # of out's shape
    activation: int = 0  # as in an `Epilogue`

    @property
    def channels(self) -> tuple[int, int]:
        """The output and the input channels of one group."""
        return self.out.shape[1] // self.groups, self.x.shape[1] // self.groups

    def reaches(self) -> list[Reach]:
        sizes = zip(self.windows, self.x.shape[2:], self.out.shape[2:], strict=True)
        return [Reach.of(*each, self.transposed) for each in sizes]

    def whole_reaches(self) -> list[Reach]:
        return [Reach.whole(*each, self.transposed) for each in zip(self.windows, self.out.shape[2:], strict=True)]


def by_group(weight: Operand, groups: int, transposed: bool) -> Operand:
    """As (group, output channel, input channel, *kernel)."""
    weight = weight.split_axis(0, groups, weight.shape[0] // groups)
    return weight.transpose([0, 2, 1, 3, 4, 5]) if transposed else weight


def has_channels_last(operand: Operand) -> bool:
    return operand.shape[1] > 1 and operand.strides[1] == 1


def with_cache_misses(cycles: int, nbytes: int) -> int:
    """Each further cache-full that a unit works on costs it a fifth more."""
    return cycles + cycles * (larger(0, nbytes - tuning.Conv.SLAB_BYTES) // (tuning.Conv.SLAB_BYTES // 20)) // 100


def split_gradient(plan: Plan, boxes: int, small: Operand, large: Operand, dweight: Operand, wide: Element) -> SplitSum:
    """Each part writes a whole weight, and together those stay small beside the inputs."""
    affordable = larger(small.nbytes + large.nbytes, 1 << 22) // (2 * dweight.size * wide.size)
    return SplitSum(plan, boxes, smaller(small.size // small.shape[1] // tuning.Conv.PART_POSITIONS, affordable))


def fill_without_sums(plan: Plan, problem: Problem) -> None:
    """For the outputs that no tap reaches. Here `x` may be empty."""
    out, nothing = problem.out, plan.zero(problem.out.element)
    bias = problem.bias.expand(1).expand(1).expand(1) if problem.bias else nothing
    if not problem.residual and not problem.activation:
        copy(plan, bias, out)
        return
    # Not in place: a later launch may read the residual again.
    aliases = set(plan.in_place)
    sources = [contiguous(plan, bias, out.element.wide), problem.residual or nothing]
    map_elements(plan, finish_alone, sources, out, (float(problem.activation),))
    plan.in_place = aliases
