"""Which taps of a convolution meet its input, and where a slab keeps what they read.

Arrays are (N, C, D, H, W), and a weight is (channels of the small side, those of the large side in a group, *kernel).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._ops.conv.slab import Axis, Boxes, Extent, Slab
from fastnorm._ops.conv.taps import Taps
from fastnorm._ops.conv.terms import Placement, TermList, list_terms
from fastnorm._plan.blocks import even_block
from fastnorm._plan.operand import Operand, Shape, absent
from fastnorm._plan.plan import Plan, planned
from fastnorm._plan.size import choose, larger, smaller
from fastnorm._runtime import tuning
from fastnorm._simd.element import INDEX, Element
from fastnorm._simd.memory import Pointer, padded
from fastnorm._simd.value import ceil_div

MOST_STRIDE = 1 << 40  # keeps every product of an index and a stride within a word


class Window(NamedTuple):
    """One axis of the relation: large index = small index * stride + tap * dilation - padding."""

    kernel: int
    stride: int
    dilation: int
    padding: int


def long_axes_last(*operands: Operand) -> list[int]:
    """An order of the spatial axes that moves those of size 1 out of the way of the vectors."""
    return sorted(range(3), key=lambda axis: any(operand.shape[2 + axis] > 1 for operand in operands))


def reordered(order: Sequence[int], *operands: Operand) -> list[Operand]:
    return [operand.transpose([0, 1, *(2 + axis for axis in order)]) for operand in operands]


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
        taps, common = self.taps, math.gcd(self.hop, self.dilation)
        span = planned(taps.shift(self.number - 1) - taps.first_shift)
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


def sheet_block(whole: Shape, positions: int, lanes: int) -> Shape:
    """The samples, height and width of a box whose sheets have about this many positions."""
    all_samples, _, all_rows, all_columns = whole
    width = choose(all_columns <= positions, all_columns, even_block(all_columns, positions, lanes))
    height = even_block(all_rows, larger(1, positions // width))
    samples = even_block(all_samples, larger(1, positions // (height * width)))
    return choose(height == all_rows, samples, 1), height, width


class SlabLayout:
    """The slab of one input, for boxes of one size. Width taps at most `most_gap` slots apart share a run."""

    def __init__(self, x: Operand, axes: Sequence[Reach], block: Shape, element: Element, most_gap: int = 0) -> None:
        self._x, self._axes, self.block = x, axes, block
        samples, depth, height, width = block
        shapes = list(map(Reach.runs, axes, (depth, height, most_gap)))
        self.runs, self._extras = [runs for runs, _ in shapes], [extra for _, extra in shapes]
        self.gap = self._extras[2]
        self.row = samples * (width + self.gap)
        self._plane = padded((height + self._extras[1]) * self.row + 2 * element.lanes, element)
        self._depth_run = (depth + self._extras[0]) * self._plane
        self.width_run = self.runs[1] * self.runs[0] * self._depth_run
        self.pitch = padded(self.runs[2] * self.width_run, element)

    @property
    def boxes(self) -> Boxes:
        return Boxes(Extent(self._x.shape[0], *(axis.positions for axis in self._axes)), Extent(*self.block), self.gap)

    @property
    def slab(self) -> Slab:
        x = self._x
        fields = zip(x.shape[2:], x.strides[2:], self._axes, self.runs, self._extras, strict=True)
        depth, height, width = (
            Axis(size, choose(size > 1, stride, 1), axis.taps, runs, extra)
            for size, stride, axis, runs, extra in fields
        )
        return Slab(x.data, x.strides[0], x.strides[1], depth, height, width, self._plane, self.pitch)

    @property
    def placements(self) -> tuple[Placement, ...]:
        slab = self.slab
        return (
            Placement(slab.depth, self._depth_run, self._plane),
            Placement(slab.height, self.runs[0] * self._depth_run, self.row),
            Placement(slab.width, self.width_run, 1),
        )


def term_offsets(
    plan: Plan, axes: tuple[Placement, ...], channels: int, pitch: int, tap_table: Operand | None = None
) -> Pointer:
    """Where each k starts. A kernel lists them at each call, so that no plan grows with the filter."""
    depth, height, width = (planned(placement.axis.taps.number) for placement in axes)
    offsets = plan.temporary((channels, depth * height * width), INDEX)
    job = TermList(axes, channels, pitch, offsets.data, tap_table.data if tap_table else absent(INDEX))
    plan.run(list_terms, job, depth * height, depth * height * width * (tuning.Conv.TAP + channels))
    return offsets.data
