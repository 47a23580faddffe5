"""asv: what real programs do, and a repeated shape alone in its process does not. Lower is better throughout."""

import itertools
import os
import time
from pathlib import Path

import numpy as np

import fastnorm

from .harness import contest
from .harness.contest import OURS
from .harness.simulation import simulate_teams
from .harness.timing import interleave, keep_freed_memory
from .harness.workloads import FEW_UNITS, TYPICAL, WORKLOADS

_DATA = np.ones(1 << 20, np.float32)


def _block(*shape: int) -> np.ndarray:
    return _DATA[: np.prod(shape)].reshape(shape)


def _mean_seconds(function, argument_lists) -> float:
    start = time.perf_counter()
    for arguments in argument_lists:
        function(*arguments)
    return (time.perf_counter() - start) / len(argument_lists)


class NewShapes:
    """A stream of lengths that the process has not seen, with all its planning, and then the same stream again."""

    streams = {
        "layer_norm": lambda n: (_block(n, 384), _block(384)),
        "matmul": lambda n: (_block(n, 64), _block(n, 64).T),
        "attention": lambda n: (_block(9, 1, 64), _block(3, n, 64), _block(3, n, 64)),
        "conv_transpose3d": lambda n: (_block(1, 8, 8, 8, n), _block(8, 8, 3, 3, 3)),
    }
    param_names = ("op",)
    params = (list(streams),)
    unit = "first time / second time"

    def track_first_sight(self, op: str) -> float:
        keep_freed_memory()
        function, stream = getattr(fastnorm, op), self.streams[op]
        function(*stream(1000))
        calls = [stream(n) for n in range(8, 520)]
        return _mean_seconds(function, calls) / _mean_seconds(function, calls)


class ManyShapes:
    """100,000 different shapes: the last tenth beside the second."""

    def setup(self) -> None:
        shapes = np.random.default_rng(0).permutation(list(itertools.product(range(1, 48), repeat=3)))[:100_000]
        self.tenths = [[(_block(*shape),) for shape in tenth] for tenth in np.split(shapes, 10)]

    def track_time(self) -> float:
        times = [_mean_seconds(fastnorm.rms_norm, tenth) for tenth in self.tenths]
        return times[-1] / times[1]

    def track_memory(self) -> float:
        def resident_after(tenth) -> int:
            _mean_seconds(fastnorm.rms_norm, tenth)
            return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        sizes = list(map(resident_after, self.tenths))
        return sizes[-1] / sizes[1]

    track_time.unit = track_memory.unit = "late / early"


class InsidePyTorch:
    """An operation of the adapter and one of PyTorch's in turns, with no variable set."""

    param_names = ("op",)
    params = (["layer_norm", "conv3d"],)
    unit = "time in turns / sum of times apart"

    def setup(self, op: str) -> None:
        torch = contest.contender("torch").torch
        import fastnorm.torch as adapter

        keep_freed_memory()
        x, weight = torch.randn(1, 32, 24, 24, 24), torch.randn(32, 32, 3, 3, 3)
        calls = {"layer_norm": lambda: adapter.layer_norm(x, (24, 24)), "conv3d": lambda: adapter.conv3d(x, weight)}
        self.ours, self.theirs = calls[op], lambda: torch.nn.functional.gelu(x)
        self.ours()

    def track_alternating(self, op: str) -> float:
        times = interleave({OURS: self.ours, "torch": self.theirs, "turns": lambda: (self.ours(), self.theirs())})
        return times["turns"] / (times[OURS] + times["torch"])


class ManyCores:
    """The simulated time on 64 cores, over a 64th of that on one."""

    workloads = {workload.name: workload for workload in (FEW_UNITS[0], WORKLOADS[TYPICAL["linear"]])}
    param_names = ("workload",)
    params = (list(workloads),)
    unit = "critical path / ideal"

    def track_critical_path(self, name: str) -> float:
        keep_freed_memory()
        results = simulate_teams(contest.build(OURS, self.workloads[name].draw()), (64,), rounds=1)
        return 64 * results[64].critical_path / results[1].total_work
