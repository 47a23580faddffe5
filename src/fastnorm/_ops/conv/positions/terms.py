"""The tables that say where each term k of a convolution's sums lies. A unit is a pair of a depth and a height tap."""

from typing import NamedTuple

from fastnorm._ops.conv.positions.slab import Axis
from fastnorm._ops.conv.taps import Terms
from fastnorm._simd.control import loop, when
from fastnorm._simd.memory import Pointer
from fastnorm._simd.value import Int, Value


class Placement(NamedTuple):
    """How the runs and slots of one axis lie in memory."""

    axis: Axis
    run_stride: Int
    slot_stride: Int
    weight_stride: Int = 0

    def offset(self, tap: Int) -> Value:
        run, slot = self.axis.place(tap)
        return run * self.run_stride + slot * self.slot_stride


class TermList(NamedTuple):
    axes: tuple[Placement, ...]
    channels: Int
    pitch: Int  # from one channel to the next
    offsets: Pointer  # of each k
    taps: Pointer  # null, or for each tap: its offset in the weight, its k for the first channel, and its stride in k


def list_terms(job: TermList, start: Value, stop: Value) -> None:
    depth, height, width = job.axes
    axes = [placement.axis.taps for placement in job.axes]
    for unit in loop(start, stop):
        d, h = divmod(unit, axes[1].number)
        row = depth.offset(d) + height.offset(h)
        for w in loop(axes[2].number):
            ranks, leaders = zip(
                *(divmod(tap, taps.period) for tap, taps in zip((d, h, w), axes, strict=True)), strict=True
            )
            terms, offset = Terms.of(axes, leaders), row + width.offset(w)
            k = terms.first_k(ranks[0], job.channels) + ranks[2] * terms.height + ranks[1]
            for channel in loop(job.channels):
                job.offsets[k + channel * terms.plane] = offset + channel * job.pitch
            with when(job.taps.present):
                entry = job.taps + 3 * (unit * axes[2].number + w)
                entry[0] = d * depth.weight_stride + h * height.weight_stride + w * width.weight_stride
                entry[1], entry[2] = k, terms.plane
