"""The memory that each calling thread keeps for its calls: the board, temporaries and every thread's scratch."""

import threading

import numpy as np

from fastnorm._runtime.board import BOARD_BYTES, RECORD_BYTES

_KEPT_BYTES, _KEPT_BYTES_PER_THREAD = 32 << 20, 4 << 20


class _Caller(threading.local):
    """The class holds the default, so a read is one attribute lookup."""

    workspace = np.empty(0, np.uint8)


caller = _Caller()


def new_workspace(size: int) -> np.ndarray:
    workspace = np.empty(size, np.uint8)
    workspace[: RECORD_BYTES + BOARD_BYTES] = 0
    return workspace


def grow_workspace(size: int, threads: int) -> np.ndarray:
    """At least `size` bytes, which the calling thread keeps unless they are too many for this team."""
    most = _KEPT_BYTES + threads * _KEPT_BYTES_PER_THREAD
    # With room to spare, or a sequence that grows by one token would get fresh pages at every call.
    workspace = new_workspace(max(size, min(len(caller.workspace) * 5 // 4, most)))
    if size <= most:
        caller.workspace = workspace
    return workspace
