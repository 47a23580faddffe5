"""Which input index each tap of a convolution reads, and where a slab keeps it."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnorm._kernels.conv.slab import Axis, Extent, Slab
from fastnorm._kernels.pack import padded
from fastnorm._ops.operand import Operand
from fastnorm._simd.element import Element
from fastnorm._simd.value import ceil_div

_FARTHEST = 1 << 40  # keeps every product of an index and a stride within a word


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
            step, phases = 1, min(window.stride, out_size)
            taps = [Tap(reach % window.stride, -(reach // window.stride), place) for place, reach in enumerate(reaches)]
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


class SlabLayout:
    """The slab of one input, for boxes of one size."""

    def __init__(self, x: Operand, axes: Sequence[Taps], block: Extent, element: Element) -> None:
        runs = [taps.runs(reach) for taps, reach in zip(axes, (block.depth, block.height, 0), strict=True)]
        extras = [max((slot for _, slot in places.values()), default=0) for _, places in runs]
        depth, height, width = (
            Axis(size, stride if size > 1 else 1, taps.step, len(firsts), firsts, extra)
            for size, stride, taps, (firsts, _), extra in zip(
                x.shape[2:], x.strides[2:], axes, runs, extras, strict=True
            )
        )
        row = block.samples * block.width
        plane = padded((block.height + height.extra) * row + element.lanes, element)
        depth_run = (block.depth + depth.extra) * plane
        strides = (depth_run, plane), (depth.runs * depth_run, row), (height.runs * depth.runs * depth_run, 0)
        self.slab = Slab(x, *x.strides[:2], depth, height, width, plane, padded(width.runs * strides[2][0], element))
        self._axes, self._runs, self._strides = axes, runs, strides

    def offsets(self, channels: int) -> list[int]:
        """Where each k starts."""
        offsets = [
            [places[tap.shift][0] * run_stride + places[tap.shift][1] * slot_stride for tap in taps.taps]
            for taps, (_, places), (run_stride, slot_stride) in zip(self._axes, self._runs, self._strides, strict=True)
        ]
        return _for_each_k(self._axes, offsets, channels, self.slab.pitch)


def weight_offsets(axes: Sequence[Taps], strides: Sequence[int], channels: int, channel_stride: int) -> list[int]:
    """Where each k lies in a weight whose kernel axes have these strides."""
    offsets = [[tap.place * stride for tap in taps.taps] for taps, stride in zip(axes, strides, strict=True)]
    return _for_each_k(axes, offsets, channels, channel_stride)


def tap_count(axes: Sequence[Taps]) -> int:
    return math.prod(len(taps.taps) for taps in axes)


def _for_each_k(axes: Sequence[Taps], offsets: Sequence[list[int]], channels: int, channel_stride: int) -> list[int]:
    by_phase = [
        [
            [offset for _, offset in group]
            for _, group in itertools.groupby(zip(taps.taps, values, strict=True), lambda pair: pair[0].phase)
        ]
        for taps, values in zip(axes, offsets, strict=True)
    ]
    starts = [channel * channel_stride for channel in range(channels)]
    table: list[int] = []
    for depths, heights, widths in itertools.product(*by_phase):
        plane = [width + height for width in widths for height in heights]
        table += [depth + start + offset for depth in depths for start in starts for offset in plane]
    return table
