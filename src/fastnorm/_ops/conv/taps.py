"""Which input each tap of one axis reads, and which outputs it adds to: all in closed form, for filters of any length.

Tap t adds input[position * hop + shift(t)] to output[position * phases + phase(t)]. An ordinary convolution has one
phase and its stride for a hop. A transposed one has a hop of 1 and its stride for phases, and runs backwards.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._simd.value import I64, Int, Value, as_value, minimum, select


class Taps(NamedTuple):
    """Each of the first `period` taps leads a phase, whose taps are `period` apart."""

    number: Int
    hop: Int
    phases: Int
    first_shift: Int
    remainder: Int  # of the first tap's offset, in phases
    dilation: Int
    period: Int
    advance: Int  # from the shift of a phase's tap to that of its next
    leaders: Int  # the phases to visit. Of two, both are, since they are written together

    def shift(self, tap: Int) -> Int:
        return self.first_shift + (self.remainder + tap * self.dilation) // self.phases

    def phase(self, leader: Int) -> Value:
        offset = self.remainder + leader * select(self.phases == 2, 1, self.dilation)
        return self.phases - 1 - offset % self.phases

    def led_by(self, leader: Value) -> tuple[Value, Value]:
        """How many taps the phases of earlier leaders have, and how many this one's has."""
        each, more = divmod(as_value(self.number), self.period)
        own = select(leader < self.period, each + (leader < more).to(I64), 0)
        return leader * each + minimum(leader, more), own


class Terms(NamedTuple):
    """The terms of one phase of all three axes, for one input channel.

    k runs through the phases, and within each through (depth tap, channel, width tap, height tap).
    """

    earlier: Value  # taps of earlier phases
    depth: Value
    height: Value
    width: Value

    @classmethod
    def of(cls, axes: Sequence[Taps], leaders: Sequence[Value]) -> "Terms":
        (before_d, d), (before_h, h), (before_w, w) = map(Taps.led_by, axes, leaders)
        all_h, all_w = axes[1].number, axes[2].number
        return cls(before_d * all_h * all_w + d * (before_h * all_w + h * before_w), d, h, w)

    @property
    def plane(self) -> Value:
        return self.height * self.width

    def first_k(self, depth_tap: Int, channels: Int) -> Value:
        return channels * (self.earlier + depth_tap * self.plane)
