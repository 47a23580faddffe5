"""The gradients of a group or batch norm, by the formulas of `backward`, from four sums for each channel.

    dbias = sum(dy)        dweight = (sum(dy * u) - shift * dbias) * gain
    dx = (dy * weight - level - u * slope) * rstd

If the statistics are constants, dx = dy * weight * rstd.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fastnorm._ops.common.matrices import Block
from fastnorm._ops.norm.channel_statistics import Ledger
from fastnorm._ops.norm.channel_steps import Steps
from fastnorm._ops.norm.patches import Mapping, Patch, Volume, in_frame
from fastnorm._simd.control import cases, loop, when
from fastnorm._simd.memory import Pointer, finish_streaming
from fastnorm._simd.scratch import Buffer
from fastnorm._simd.value import Int, Value, fma


class ChannelBackward(NamedTuple):
    steps: Steps
    weight: Pointer  # every array from here on may be null
    dx: Volume
    dweight: Pointer  # like dbias, a float64 row for each sample
    dbias: Pointer
    is_training: Int
    streaming: Int

    def scratch(self) -> list[Buffer]:
        return self.steps.scratch()


def _dx(inputs: Sequence[Value], coefficients: Sequence[Value]) -> Value:
    (x, dy), (weight, rstd, level, slope) = inputs, coefficients[2:]
    # The product is rounded as the level was, so that a group of one element gets exactly 0.
    return fma(in_frame(x, coefficients), -slope, dy * weight - level) * rstd


def _dx_for_constants(inputs: Sequence[Value], coefficients: Sequence[Value]) -> Value:
    weight, rstd = coefficients[2:]
    return inputs[0] * weight * rstd


def _close(job: ChannelBackward, ledger: Ledger) -> None:
    steps, row = job.steps, ledger.sample * ledger.grid.channels + ledger.channel
    sum_u, _, sum_dy, sum_product = map(ledger.total, range(4))
    for span in ledger.spans():
        moments, weight = ledger.moments(span, steps.given, steps.eps), ledger.parameter(job.weight, span, 1.0)
        dbias = sum_dy[span]
        dweight = (sum_product[span] - moments.shift * dbias) * moments.gain
        for partials, value in (job.dweight, dweight), (job.dbias, dbias):
            with when(partials.present):
                partials[span.moved(row)] = value
        sum_dy[span], sum_product[span] = dbias * weight, dweight * weight
        ledger.set_coefficients(span, weight, moments.rstd)
        ledger.gain[span] = moments.gain
    ledger.pool(2)
    for span in ledger.spans():
        # Centring h, whose mean is not 0 if the statistics were given, cancels the shift.
        slope = sum_product[span] * ledger.share * ledger.gain[span]
        ledger.set_coefficients(span, (sum_dy[span] - sum_u[span] * slope) * ledger.share, slope, first=4)


def differentiate_channels(job: ChannelBackward, start: Value, stop: Value, *scratch: Pointer) -> None:
    inputs = job.steps.inputs

    def map_patch(patch: Patch, table: Block, room: Sequence[Pointer]) -> None:
        with when(job.dx.data.present):
            for is_training in cases(job.is_training != 0):
                form = (_dx, 6, inputs) if is_training else (_dx_for_constants, 4, inputs[1:])
                Mapping(*form, job.dx, job.streaming).run(patch, table, room)

    job.steps.run(loop(start, stop), scratch, lambda ledger: _close(job, ledger), map_patch)
    finish_streaming(job.streaming)
