"""How many threads a call may use, and the memory that each calling thread keeps."""

import contextlib
import math
import operator
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastnorm._runtime.parallel import MAX_THREADS

_KEPT_WORKSPACE_BYTES = 32 << 20


def _quota_in(folder: Path) -> float:
    """The cores that one control group allows."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf


def container_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The cores that this process's control groups and their ancestors allow, in version 1 or 2."""
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups.update([group, *group.parents])
    return min(_quota_in(mount / group) for mount in (root, root / "cpu") for group in groups)


def _default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = math.ceil(min(cores, container_quota()))
    for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "FASTNORM_NUM_THREADS"):
        text = os.environ.get(name, "").split(",")[0].strip()  # OpenMP lists one count for each level of nesting
        if text.isdecimal() and int(text) > 0:
            count = int(text)
        elif text and name.startswith("FASTNORM"):
            warnings.warn(f"{name} is {text!r}, expected a positive integer: ignored", RuntimeWarning, stacklevel=2)
    return min(count, MAX_THREADS)


class Caller(threading.local):
    """The calling thread's settings. The class holds the defaults, so a read is one attribute lookup."""

    threads = _default_threads()
    workspace = np.empty(0, np.uint8)


caller = Caller()


def grow_workspace(size: int) -> np.ndarray:
    """At least `size` bytes, which the calling thread keeps for its next calls unless they are too many."""
    workspace = np.empty(size, np.uint8)
    if size <= _KEPT_WORKSPACE_BYTES:
        caller.workspace = workspace
    return workspace


def _checked(n: int) -> int:
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n is {n!r}, expected an integer number of threads")
    if n < 1:
        raise ValueError(f"n is {n}, expected at least 1 thread")
    return min(operator.index(n), MAX_THREADS)


def get_num_threads() -> int:
    """Return the most threads that a call from this thread uses.

    The default follows the CPU affinity and the container's quota, then ``OMP_NUM_THREADS``, ``NUMBA_NUM_THREADS``
    and ``FASTNORM_NUM_THREADS``, the last one winning.

    Returns
    -------
    int

    Examples
    --------
    >>> fn.get_num_threads() >= 1
    True
    """
    return caller.threads


def set_num_threads(n: int) -> None:
    """Set the most threads that a call uses, for the whole process. Results do not depend on it.

    Parameters
    ----------
    n : int
        At least 1; more than 512 counts as 512. A `num_threads` block overrides it.

    Examples
    --------
    >>> before = fn.get_num_threads()
    >>> fn.set_num_threads(1)
    >>> fn.get_num_threads()
    1
    >>> fn.set_num_threads(before)
    """
    Caller.threads = _checked(n)


def num_threads(n: int) -> contextlib.AbstractContextManager[None]:
    """Set the most threads that a call uses, within a ``with`` block and for the calling thread alone.

    Parameters
    ----------
    n : int
        At least 1.

    Returns
    -------
    context manager

    Examples
    --------
    >>> with fn.num_threads(3):
    ...     fn.get_num_threads()
    3
    """
    return _override(_checked(n))


@contextlib.contextmanager
def _override(n: int) -> Iterator[None]:
    outer = vars(caller).get("threads")
    caller.threads = n
    try:
        yield
    finally:
        if outer is None:
            vars(caller).pop("threads", None)
        else:
            caller.threads = outer
