"""What the commands measure: time and error."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np


def best_time(call: Callable[[], Any], seconds: float = 0.1) -> float:
    """Return what the fastest call took, out of as many as fit in `seconds`."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def relative_error(result: Any, expected: Any) -> float:
    """Return the largest difference, as a share of the largest expected value. NaN counts as infinite."""
    if isinstance(expected, tuple):
        return max(relative_error(*pair) for pair in zip(result, expected, strict=True))
    if np.shape(result) != np.shape(expected):
        return math.inf
    if np.array_equal(result, expected):
        return 0.0
    with np.errstate(all="ignore"):
        result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
        largest = np.abs(result - expected).max(initial=0, where=result != expected)
        error = float(largest / np.abs(expected).max(initial=0, where=np.isfinite(expected)))
    return math.inf if math.isnan(error) else error
