"""Borrowing the threads of another library's OpenMP runtime, which would otherwise spin on the cores that ours need.

The runtimes of GNU, LLVM and Intel all export the entry point that GCC compiles a parallel region to.
"""

import ctypes
import functools
import os
from pathlib import Path

import numpy as np

from fastnorm._runtime import jit
from fastnorm._runtime.board import MODE, OPENMP, TEAM, work
from fastnorm._runtime.machine import call, float_mode, set_float_mode, words
from fastnorm._runtime.native import native

_FUNCTIONS = "GOMP_parallel", "omp_in_parallel", "omp_get_thread_num"
_PARALLEL, _IN_PARALLEL, _THREAD_NUMBER, _MEMBER_ENTRY, _IS_USABLE = range(5)  # a runtime's record
_C_INT = 0xFFFFFFFF
_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process


def _member(board: int) -> int:
    """What each thread of the region runs. The runtime may grant fewer than the team, whose stretches are stolen."""
    thread = call(words(words(board)[OPENMP])[_THREAD_NUMBER]) & _C_INT
    if thread < words(board)[TEAM]:
        own_mode = float_mode()
        set_float_mode(words(board)[MODE])
        work(board, thread)
        set_float_mode(own_mode)
    return 0


@native
def can_lend(runtime: int) -> bool:
    return bool(runtime and words(runtime)[_IS_USABLE] and not call(words(runtime)[_IN_PARALLEL]) & _C_INT)


@native
def run(runtime: int, board: int) -> None:
    """Do what the board says. The region has the runtime's usual size, since GNU's ends the threads that one omits."""
    words(board)[OPENMP] = runtime
    call(words(runtime)[_PARALLEL], words(runtime)[_MEMBER_ENTRY], board, 0, 0)


def _was_forked() -> bool:
    """Even before this module was imported."""
    status = Path("/proc/self/stat")
    return status.exists() and bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


@functools.cache
def runtime_of(library: str) -> int:
    """The address of a record of the runtime that this loaded library calls, or 0 if it has none."""
    scopes = [None, library] if os.name == "posix" else []  # in the order in which the dynamic linker looks
    found = next((scope for scope in map(ctypes.CDLL, scopes) if all(hasattr(scope, f) for f in _FUNCTIONS)), None)
    if found is None:
        return 0
    functions = [ctypes.cast(found[name], ctypes.c_void_p).value for name in _FUNCTIONS]
    # A forked child has the runtime's state without its threads, and would wait for them for ever.
    record = np.array([*functions, int(jit.request_native(_member)), not _was_forked()], np.int64)
    os.register_at_fork(after_in_child=lambda: record.put(_IS_USABLE, 0))
    jit.keep_forever(record)
    return int(record.ctypes.data)
