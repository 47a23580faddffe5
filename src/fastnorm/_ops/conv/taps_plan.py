"""Which taps of a convolution meet its input.

Arrays are (N, C, D, H, W), and a weight is (channels of the small side, those of the large side in a group, *kernel).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._ops.conv.taps import Taps
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import planned
from fastnorm._plan.size import choose, larger, smaller
from fastnorm._simd.value import ceil_div

MOST_STRIDE = 1 << 40  # keeps every product of an index and a stride within a word


class Window(NamedTuple):
    """One axis of the relation: large index = small index * stride + tap * dilation - padding."""

    kernel: int
    stride: int
    dilation: int
    padding: int


class Reach(NamedTuple):
    """The taps of one axis, less those at either end that meet only padding. `Taps` says what the fields mean."""

    number: int
    positions: int
    offset: int = 0  # of the first tap: input index * phases = output index * hop + offset
    dilation: int = 1
    hop: int = 1
    phases: int = 1
    first_place: int = 0  # in the kernel
    direction: int = 1

    @classmethod
    def of(cls, window: Window, in_size: int, out_size: int, transposed: bool) -> "Reach":
        small, large = (in_size, out_size) if transposed else (out_size, in_size)
        kernel, stride, dilation, padding = window
        if small == 1:  # no stride to speak of; with a phase for each output, no transposed tap meets the padding
            stride = int(large) if transposed else 1
        if stride > MOST_STRIDE:
            raise ValueError(f"stride is {stride}, expected at most {MOST_STRIDE}")
        low = larger(0, ceil_div(padding - (small - 1) * stride, dilation))
        high = smaller(kernel, ceil_div(padding + large, dilation))
        first = high - 1 if transposed else low
        offset, number = first * dilation - padding, larger(0, high - low)
        dilation = dilation if number > 1 else 1
        if transposed:
            return cls(number, ceil_div(out_size, stride), -offset, dilation, 1, stride, first, -1)
        return cls(number, out_size, offset, dilation, stride, 1, first)

    @classmethod
    def whole(cls, window: Window, out_size: int, transposed: bool) -> "Reach":
        """With every tap, in an order that does not depend on the sizes."""
        kernel, stride, dilation, padding = window
        if transposed:
            offset = padding - (kernel - 1) * dilation
            return cls(kernel, ceil_div(out_size, stride), offset, dilation, 1, stride, kernel - 1, -1)
        return cls(kernel, out_size, -padding, dilation, stride)

    @property
    def span(self) -> int:
        """From the first tap's shift to the last's."""
        taps = self.taps
        return planned(taps.shift(self.number - 1) - taps.first_shift)

    @property
    def period(self) -> int:
        return self.phases // math.gcd(self.phases, self.dilation)

    @property
    def leaders(self) -> int:
        return 2 if self.phases == 2 else smaller(self.number, self.period)

    @property
    def taps(self) -> Taps:
        first_shift, remainder = divmod(self.offset + self.phases - 1, self.phases)
        advance = self.period * self.dilation // self.phases
        return Taps(
            self.number,
            self.hop,
            self.phases,
            first_shift,
            remainder,
            self.dilation,
            self.period,
            advance,
            self.leaders,
        )

    def runs(self, most_gap: int) -> tuple[int, int]:
        """The runs and their extra slots. Taps share a run if their slots are at most this far apart."""
        span, common = self.span, math.gcd(self.hop, self.dilation)
        shifts, gap = smaller(self.number, span + 1), ceil_div(self.dilation, self.phases * common)
        if self.phases > 1:
            return choose(gap <= most_gap, 1, shifts), choose(gap <= most_gap, span, 0)
        runs = choose(gap <= most_gap, smaller(shifts, self.hop // common), shifts)
        return runs, (shifts - 1) // runs * gap


def tap_count(axes: Sequence[Reach]) -> int:
    return math.prod(axis.number for axis in axes)


def cropped(weight: Operand, axes: Sequence[Reach]) -> Operand:
    """The taps that the axes keep, in their order."""
    pairs = list(zip(axes, weight.strides[-3:], strict=True))
    shape = (*weight.shape[:-3], *(axis.number for axis in axes))
    strides = (*weight.strides[:-3], *(axis.direction * stride for axis, stride in pairs))
    return weight.view(shape, strides, sum(axis.first_place * stride for axis, stride in pairs))
