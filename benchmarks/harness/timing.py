"""Time calls so that no library is charged for another's threads or for the allocator."""

import ctypes
import math
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

Call = Callable[[], Any]

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks. Otherwise page faults swamp every library that has no arena of its own."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def busy_cores(duration: float) -> float:
    """Sleep, and return how many cores the other threads of this process used meanwhile."""
    before = time.process_time()
    time.sleep(duration)
    return (time.process_time() - before) / duration


def settle() -> None:
    """Wait, for a second at most, until the threads of the library that ran last have stopped spinning."""
    deadline = time.perf_counter() + 1
    while busy_cores(0.01) > 0.1 and time.perf_counter() < deadline:
        pass


def run_batch(call: Call, count: int) -> float:
    """Make `count` calls and return the mean time of one."""
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def batch_size(call: Call, duration: float) -> int:
    """Return how many calls last `duration` seconds. Finding out also warms the caches and wakes the threads."""
    count = 1
    while (each := run_batch(call, count)) * count < duration:
        count *= 2
    return math.ceil(duration / each)


def seconds(call: Call, duration: float = 0.02) -> float:
    """Return the median time of a call, over three batches or more that last about `duration` together."""
    count = batch_size(call, duration / 5)
    samples: list[float] = []
    while len(samples) < 3 or sum(samples) * count < duration:
        samples.append(run_batch(call, count))
    return statistics.median(samples)


def interleave(calls: Mapping[str, Call], rounds: int = 3) -> dict[str, float]:
    """Return each call's best time. They take turns, so that a slow spell of the machine meets them all."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            settle()
            best[name] = min(best[name], seconds(call))
    return best


def fastest(*calls: Call) -> Call:
    """Return the quickest of several ways to ask one library for the same result."""
    if len(calls) == 1:
        return calls[0]
    for call in calls:
        call()
    times = interleave({str(index): call for index, call in enumerate(calls)}, rounds=2)
    return calls[int(min(times, key=times.__getitem__))]


class BatchTimed:
    """Base of the asv timings: `setup` calls `prepare`, and the timed method calls `run`.

    asv 0.6.6 times one call per sample if a benchmark has a `setup`, and one call of microseconds is noise. So a
    sample is a batch of calls, read from a clock that runs slower by the size of the batch.
    """

    number = 1
    repeat = (5, 15, 1.0)
    warmup_time = 0.05
    call: Call
    count = 0

    def prepare(self, build: Callable[[], Call]) -> None:
        """Build and compile the call, on the first `setup` only: asv repeats it before each sample."""
        if not self.count:
            keep_freed_memory()
            self.call = build()
            self.call()
            self.count = batch_size(self.call, 0.01)

    def run(self) -> None:
        """Make one batch of calls."""
        run_batch(self.call, self.count)

    def timer(self) -> float:
        """Give asv the clock."""
        return time.perf_counter() / self.count
