"""How many threads a call may use, and the memory that each calling thread keeps."""

import contextlib
import math
import operator
import os
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from threading import get_ident

import numpy as np

from fastnorm._runtime.parallel import MAX_THREADS
from fastnorm._runtime.quota import container_quota

_KEPT_WORKSPACE_BYTES = 32 << 20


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


class _Process:
    limit = _default_threads()


@dataclass(slots=True)
class _Block:
    """A `num_threads` block. It names its thread, because a context may be copied to another."""

    limit: int
    thread: int | None  # None once it has ended, which need not be in order, nor in the context where it began
    outer: "_Block | None"


_innermost: ContextVar[_Block | None] = ContextVar("fastnorm.num_threads", default=None)


def thread_limit() -> int:
    """The most threads that a call from here may use."""
    block = _innermost.get()
    while block is not None:
        if block.thread == get_ident():
            return block.limit
        block = block.outer
    return _Process.limit


class Caller(threading.local):
    """The calling thread's memory. The class holds the default, so a read is one attribute lookup."""

    workspace = np.empty(0, np.uint8)


caller = Caller()


def grow_workspace(size: int) -> np.ndarray:
    """At least `size` bytes, which the calling thread keeps for its next calls unless they are too many."""
    workspace = np.empty(size, np.uint8)
    if size <= _KEPT_WORKSPACE_BYTES:
        caller.workspace = workspace
    return workspace


def _checked(n: int) -> int:
    try:
        count = operator.index(n)
    except TypeError:
        count = None
    if count is None or isinstance(n, bool):
        raise TypeError(f"n is {n!r}, expected an integer number of threads")
    if count < 1:
        raise ValueError(f"n is {count}, expected at least 1 thread")
    return min(count, MAX_THREADS)


def get_num_threads() -> int:
    """Return the most threads that a call from here uses.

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
    return thread_limit()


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
    _Process.limit = _checked(n)


def num_threads(n: int) -> contextlib.AbstractContextManager[None]:
    """Set the most threads that a call uses, within a ``with`` block.

    It holds for the calling thread alone. Under asyncio, it holds for the calling task and for those that it starts
    within the block, until the block ends.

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
    block = _Block(n, get_ident(), _innermost.get())
    try:
        _innermost.set(block)
        yield
    finally:
        block.thread = None
        still_open = _innermost.get()
        while still_open is not None and still_open.thread is None:
            still_open = still_open.outer
        _innermost.set(still_open)
