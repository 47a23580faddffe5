"""A group or batch norm as one map for each channel: y = u * gain + offset, with the weight and the bias folded in."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fastnorm._ops.norm.channel_statistics import Ledger, Statistics
from fastnorm._ops.norm.channel_steps import Steps
from fastnorm._ops.norm.patches import Mapping, Volume, in_frame
from fastnorm._simd.control import loop
from fastnorm._simd.element import LARGEST
from fastnorm._simd.memory import Pointer, finish_streaming
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Float, Int, Value, as_value, clamp, fma, is_finite, select


class Activation(NamedTuple):
    """What follows the norm in a graph."""

    function: Callable[..., Value]
    numbers: tuple[Float, ...] = ()  # its further arguments


class ChannelForward(NamedTuple):
    steps: Steps
    weight: Pointer  # like the bias, in the working type, and null if absent
    bias: Pointer
    y: Volume
    wanted: Statistics
    streaming: Int
    activation: Activation | None

    def scratch(self) -> list[Buffer]:
        return self.steps.scratch()


def normalise_channels(job: ChannelForward, start: Value, stop: Value, *scratch: Pointer) -> None:
    steps, largest = job.steps, LARGEST[job.weight.element.kind]

    def y(inputs: Sequence[Value], coefficients: Sequence[Value]) -> Value:
        value = fma(in_frame(inputs[0], coefficients), *coefficients[2:])
        if not job.activation:
            return value
        return job.activation.function(value, *(as_value(each).to(value.kind) for each in job.activation.numbers))

    def close(ledger: Ledger) -> None:
        for span in ledger.spans():
            moments = ledger.moments(span, steps.given, steps.eps)
            gain = moments.gain * ledger.parameter(job.weight, span, 1.0)
            gain = select(is_finite(gain), clamp(gain, -largest, largest), gain)  # a constant group gives 0 * gain
            ledger.set_coefficients(span, gain, ledger.parameter(job.bias, span, 0.0) - moments.shift * gain)
            ledger.note(span, moments, job.wanted)
        ledger.report(job.wanted)

    steps.run(loop(start, stop), scratch, close, Mapping(y, 4, steps.inputs, job.y, job.streaming).run)
    finish_streaming(job.streaming)
