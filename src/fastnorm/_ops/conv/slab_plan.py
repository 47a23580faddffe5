"""Which input index each tap of a convolution reads, and where a slab keeps it.

Arrays are (N, C, D, H, W), and a weight is (channels of the small side, those of the large side in a group, *kernel).
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastnorm._ops.common.copy_plan import even_block
from fastnorm._ops.conv.slab import Axis, Extent, Slab, Tiling
from fastnorm._plan.operand import Operand
from fastnorm._simd.element import Element
from fastnorm._simd.memory import padded
from fastnorm._simd.value import ceil_div

_FARTHEST = 1 << 40  # keeps every product of an index and a stride within a word
LINE = 384  # positions: enough tiles to spread the cost of fetching their weights


class Window(NamedTuple):
    """One axis of the relation: large index = small index * stride + tap * dilation - padding."""

    kernel: int
    stride: int
    dilation: int
    padding: int


class Tap(NamedTuple):
    """Adds input[position * step + shift] to output[position * phases + phase]."""

    phase: int
    shift: int
    place: int  # in the kernel


class Taps(NamedTuple):
    """The taps of one axis that meet both the input and the output, in order of phase and shift."""

    taps: list[Tap]
    step: int
    phases: int
    positions: int

    @classmethod
    def of(cls, window: Window, in_size: int, out_size: int, transposed: bool) -> "Taps":
        reaches = [place * window.dilation - window.padding for place in range(window.kernel)]
        if transposed:
            # A lone input has no stride to speak of: with a phase for each output, no tap meets the padding.
            stride = window.stride if in_size > 1 else out_size
            step, phases = 1, min(stride, out_size)
            taps = [Tap(reach % stride, -(reach // stride), place) for place, reach in enumerate(reaches)]
        else:
            step, phases = window.stride if out_size > 1 else 1, 1
            taps = [Tap(0, reach, place) for place, reach in enumerate(reaches)]
        if step > _FARTHEST:
            raise ValueError(f"stride is {step}, expected at most {_FARTHEST}")

        def meets(tap: Tap) -> bool:
            first = ceil_div(max(-tap.shift, 0), step)
            return bool(
                tap.phase < phases and first * phases + tap.phase < out_size and first * step + tap.shift < in_size
            )

        return cls(sorted(filter(meets, taps)), step, phases, ceil_div(out_size, phases))

    def phase_starts(self) -> list[int]:
        return list(np.searchsorted([tap.phase for tap in self.taps], np.arange(self.phases + 1)).tolist())

    def runs(self, reach: int) -> tuple[list[int], dict[int, tuple[int, int]]]:
        """The first shift of each run, and each shift's run and slot. A run spans no gap over `reach` slots."""
        firsts: list[int] = []
        places, last = {}, 0
        for shift in sorted({tap.shift for tap in self.taps}, key=lambda shift: (shift % self.step, shift)):
            if not firsts or (shift - last) % self.step or shift - last > reach * self.step:
                firsts.append(shift)
            places[shift], last = (len(firsts) - 1, (shift - firsts[-1]) // self.step), shift
        return firsts, places


def long_axes_last(*operands: Operand) -> list[int]:
    """An order of the spatial axes that moves those of size 1 out of the way of the vectors."""
    return sorted(range(3), key=lambda axis: any(operand.shape[2 + axis] > 1 for operand in operands))


def reordered(order: Sequence[int], *operands: Operand) -> list[Operand]:
    return [operand.transpose([0, 1, *(2 + axis for axis in order)]) for operand in operands]


def line_block(whole: Extent, line: int, lanes: int) -> Extent:
    """One plane of a box, of about `line` positions."""
    width = whole.width if whole.width <= line else even_block(whole.width, line, lanes)
    height = even_block(whole.height, max(1, line // width))
    samples = even_block(whole.samples, max(1, line // (height * width))) if height == whole.height else 1
    return Extent(samples, 1, height, width)


class SlabLayout:
    """The slab of one input, for boxes of one size. With `gaps`, near width taps share a run."""

    def __init__(self, x: Operand, axes: Sequence[Taps], block: Extent, element: Element, gaps: bool = False) -> None:
        reaches = block.depth, block.height, element.lanes * gaps // max(1, len(axes[2].taps) - 1)
        runs = [taps.runs(reach) for taps, reach in zip(axes, reaches, strict=True)]
        extras = [max((slot for _, slot in places.values()), default=0) for _, places in runs]
        depth, height, width = (
            Axis(size, stride if size > 1 else 1, taps.step, len(firsts), firsts, extra)
            for size, stride, taps, (firsts, _), extra in zip(
                x.shape[2:], x.strides[2:], axes, runs, extras, strict=True
            )
        )
        self.tiling = Tiling(Extent(x.shape[0], *(taps.positions for taps in axes)), block, width.extra)
        plane = padded((block.height + height.extra) * self.tiling.row + 2 * element.lanes, element)
        depth_run = (block.depth + depth.extra) * plane
        self.width_run = height.runs * depth.runs * depth_run
        self.slab = Slab(
            x, x.strides[0], x.strides[1], depth, height, width, plane, padded(width.runs * self.width_run, element)
        )
        self._axes = axes
        # For each tap of each axis: its run and its slot, and the offset that those make.
        self.places = [[places[tap.shift] for tap in taps.taps] for taps, (_, places) in zip(axes, runs, strict=True)]
        strides = (depth_run, plane), (depth.runs * depth_run, self.tiling.row), (self.width_run, 1)
        self.tap_offsets = [
            [run * run_stride + slot * slot_stride for run, slot in places]
            for places, (run_stride, slot_stride) in zip(self.places, strides, strict=True)
        ]

    def offsets(self, channels: int) -> list[int]:
        """Where each k starts."""
        return for_each_k(_taps_in_order(self._axes, self.tap_offsets, channels), channels, self.slab.pitch)


def tap_places(axes: Sequence[Taps], strides: Sequence[int], channels: int) -> list[tuple[int, int, int]]:
    """For each tap: its offset in a kernel of these strides, its k for the first channel, and its step in k."""
    offsets = [[tap.place * stride for tap in taps.taps] for taps, stride in zip(axes, strides, strict=True)]
    return list(_taps_in_order(axes, offsets, channels))


def for_each_k(places: Iterable[tuple[int, int, int]], channels: int, channel_stride: int) -> list[int]:
    """The offset of each k, from those of the taps."""
    taps, channel = np.array(list(places), np.int64).reshape(-1, 3, 1), np.arange(channels)
    table = np.empty(len(taps) * channels, np.int64)
    table[taps[:, 1] + channel * taps[:, 2]] = taps[:, 0] + channel * channel_stride
    return list(table.tolist())


def tap_count(axes: Sequence[Taps]) -> int:
    return math.prod(len(taps.taps) for taps in axes)


def _taps_in_order(axes: Sequence[Taps], offsets: Sequence[list[int]], channels: int) -> Iterator[tuple[int, int, int]]:
    """k runs through the phases, and within each through (depth tap, channel, width tap, height tap)."""

    def by_phase(taps: Taps, values: list[int]) -> list[list[int]]:
        groups = itertools.groupby(zip(taps.taps, values, strict=True), lambda pair: pair[0].phase)
        return [[value for _, value in group] for _, group in groups]

    k = 0
    for depths, heights, widths in itertools.product(*map(by_phase, axes, offsets)):
        plane = [width + height for width in widths for height in heights]
        for depth in depths:
            yield from ((depth + offset, k + index, len(plane)) for index, offset in enumerate(plane))
            k += channels * len(plane)
