"""asv: start-up, and sharing a process with other callers and libraries. Lower is better throughout."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from .harness import contest
from .harness.contest import OURS
from .harness.timing import Call, batch_size, busy_cores, interleave, keep_freed_memory, run_batch
from .harness.workloads import TYPICAL, WORKLOADS

_FIRST_RESULTS = """
import numpy as np
import fastnorm

x = np.ones((64, 64), np.float32)
fastnorm.layer_norm(x)
fastnorm.matmul(x, x)
fastnorm.conv_transpose3d(x.reshape(1, 8, 8, 8, 8), x.reshape(8, 8, 4, 4, 4), stride=2)
fastnorm.dropout_backward(x, np.full(x.size // 8, 255, np.uint8), 2.0)
"""


def _compiled(family: str, library: str = OURS) -> Call:
    keep_freed_memory()
    call = contest.build(library, WORKLOADS[TYPICAL[family]].draw())
    call()
    return call


class Start:
    """From starting Python to a first result each of four families."""

    unit = "seconds"

    def _seconds(self, **environment: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", _FIRST_RESULTS], env=os.environ | environment, check=True)
        return time.perf_counter() - start

    def track_cold(self) -> float:
        with tempfile.TemporaryDirectory() as empty:
            return self._seconds(NUMBA_CACHE_DIR=empty)

    def track_warm(self) -> float:
        return min(self._seconds() for _ in range(3))  # the first run fills the cache if need be


class Callers:
    """The same calls, shared among eight Python threads or made by one. 1.25 is 0.8 of the throughput."""

    param_names = ("family",)
    params = (["matmul", "linear", "conv"],)
    unit = "eight callers' time / one caller's"

    def track_eight(self, family: str) -> float:
        call = _compiled(family)
        each = max(2, batch_size(call, 0.01))
        with ThreadPoolExecutor(8) as pool:
            times = interleave(
                {
                    "one": lambda: run_batch(call, 8 * each),
                    "eight": lambda: list(pool.map(run_batch, [call] * 8, [each] * 8)),
                },
                rounds=2,
            )
        return times["eight"] / times["one"]


class Neighbour:
    """Our product and a peer's in turns, where either side's spinning threads would take the other's cores."""

    param_names = ("peer",)
    params = (["numpy", "torch"],)
    unit = "time in turns / sum of times apart"

    def setup(self, peer: str) -> None:
        self.ours, self.theirs = _compiled("linear"), _compiled("linear", peer)

    def track_alternating(self, peer: str) -> float:
        times = interleave({OURS: self.ours, peer: self.theirs, "turns": lambda: (self.ours(), self.theirs())})
        return times["turns"] / (times[OURS] + times[peer])


class Idle:
    """The CPU that our workers use in the half second after a threaded call."""

    unit = "cores"

    def track_cpu(self) -> float:
        _compiled("linear")
        return round(busy_cores(0.5), 2)  # asv compares ratios, which the noise around zero would inflate
