"""The least time that this machine needs for a workload's arithmetic, or for moving its bytes."""

from typing import Any, NamedTuple

import numpy as np

import fastnorm
from fastnorm._runtime import target

from . import contest, probes
from .contest import OURS
from .problems import Problem, Workload
from .timing import Call, interleave, seconds

TRAFFIC = "bytes"
_SHORTEST = 3e-6  # a probe that ends sooner measures its own call
_NOISE, _EXTRA_ROUNDS = 1.05, 10


class Share(NamedTuple):
    """What sets the least time, with that time over ours; or without a `value`, why there is no limit."""

    reason: str
    value: float | None = None

    def __str__(self) -> str:
        return f"none: {self.reason}" if self.value is None else f"{self.value:.0%} of {self.reason}"


def _instruction(workload: Workload) -> str | None:
    """Name what our kernel multiplies with, if the workload has products and the CPU one instruction for them."""
    if not workload.flops:
        return None
    if "quantize" in workload.options:
        return None if target.current.byte_dot == "plain" else target.current.byte_dot
    if workload.op.startswith("matmul") and workload.dtype == "bf16" and target.current.bfloat16_dot:
        return "bfloat16 dot"
    return "float64 FMA" if workload.dtype == "f64" else "float32 FMA"


def _uses_winograd(problem: Problem, result: Any) -> bool:
    """Tell by the bits, which repeat exactly if the method is the same."""
    if not problem.op.startswith("conv"):
        return False
    direct = contest.build(OURS, problem._replace(options=problem.options | {"method": "direct"}))()
    return not all(map(np.array_equal, contest.parts(result), contest.parts(direct)))


def _bytes_read(problem: Problem) -> int:
    """Count each input once, a mask at one bit for each element, and a quantised weight as it is stored."""
    inputs = [*problem.args, *problem.options.values()]
    if quantize := problem.options.get("quantize"):
        inputs[1] = fastnorm.pack_weight(inputs[1], quantize=quantize)
    arrays = (each for each in inputs if isinstance(each, np.ndarray | fastnorm.PackedWeight))
    return sum(array.nbytes // (8 if array.dtype == bool else 1) for array in arrays)


class Roofline:
    """The limits of one workload. Its `probes` are to be timed in turns with the workload itself."""

    def __init__(self, workload: Workload, problem: Problem, result: Any) -> None:
        self.probes: dict[str, Call] = {}
        self._flops, self._instruction = workload.flops, _instruction(workload)
        if _uses_winograd(problem, result):
            return
        ways = list(probes.traffic(_bytes_read(problem), sum(part.nbytes for part in contest.parts(result))))
        if self._instruction:
            self.probes[self._instruction], self._probe_flops = probes.arithmetic(self._instruction)
        for call in (*ways, *self.probes.values()):
            call()
        self.probes[TRAFFIC] = min(ways, key=lambda way: seconds(way, duration=0.01))

    def _tighter(self, times: dict[str, float]) -> tuple[str, float]:
        limits = {TRAFFIC: times[TRAFFIC]}
        if self._instruction:
            limits[self._instruction] = times[self._instruction] * self._flops / self._probe_flops
        return max(limits.items(), key=lambda limit: limit[1])

    def share(self, times: dict[str, float]) -> Share:
        """Return our share of the tighter limit, given our time and those of the probes."""
        if not self.probes:
            return Share("Winograd")
        reason, least = self._tighter(times)
        if least > times[OURS]:  # the probe may have met only slow spells
            again = interleave(self.probes, _EXTRA_ROUNDS)
            reason, least = self._tighter({probe: min(times[probe], again[probe]) for probe in again})
        if least < _SHORTEST:
            return Share("tiny")
        return Share(reason, least / times[OURS]) if least <= _NOISE * times[OURS] else Share("beats the probe")
