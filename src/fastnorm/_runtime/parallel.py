"""The one launcher: a private pool of native threads that share a range of work with their caller.

Each thread starts on a stretch of its own, which keeps data in its cache from call to call, and then steals from the
others. The caller waits only for workers that have begun, so a sleeping or descheduled one costs it nothing, and a
caller that finds the pool busy works alone. Workers never touch the interpreter, and a forked child starts its own.
"""

import os
import sys
from typing import NamedTuple

import numpy as np
from numba import types

from fastnorm._runtime import jit
from fastnorm._runtime.jit import native
from fastnorm._runtime.machine import (
    WORD,
    atomic_add,
    atomic_load,
    atomic_replace,
    atomic_swap,
    c_function,
    call,
    float_mode,
    pause,
    set_float_mode,
    words,
)

MAX_THREADS = 512


class Launch(NamedTuple):
    """One kernel over all its units, as words of a program. Its job follows."""

    kernel: int
    units: int
    grain: int
    threads: int
    cycles: int
    scratch_bytes: int
    words: int  # with the job's


KERNEL, UNITS, GRAIN, THREADS, CYCLES, SCRATCH_BYTES, LAUNCH_WORDS, JOB = range(len(Launch._fields) + 1)

# The pool is a list of records, each on a pair of cache lines of its own.
_RECORD_BYTES = 128
_BUSY, _WORKERS, _MISSED_CYCLES, _WORKER_ENTRY = range(4)  # the first record
_STATE, _ALARM, _POOL, _INDEX, _STEP, _BASES, _SCRATCH, _TEAM, _MODE = range(9)  # a thread's mailbox
_NEXT, _END = range(2)  # a thread's stretch
_IDLE, _ASLEEP, _POSTED, _WORKING = range(4)

_SPINS = 4096  # about 0.1 ms: bridges the Python between two calls, and leaves the core to other pools soon after
_SPINS_PER_YIELD = 256  # on a busy machine, the thread that waits for this core may be our own caller
_WAKE_CYCLES = 200_000  # waking costs the caller microseconds, so this much work goes by before it does

_new_lock = c_function("PyThread_allocate_lock", 0)
_free_lock = c_function("PyThread_free_lock", 1, types.void)
_acquire = c_function("PyThread_acquire_lock", 2, types.int32)
_release = c_function("PyThread_release_lock", 1, types.void)
_start_thread = c_function("PyThread_start_new_thread", 2, types.long_)
_yield_core = c_function("SwitchToThread" if sys.platform == "win32" else "sched_yield", 0, types.int32)


@native
def _mailbox(pool: int, thread: int) -> int:
    return pool + (2 * thread + 1) * _RECORD_BYTES


@native
def _stretch(pool: int, thread: int) -> int:
    return pool + (2 * thread + 2) * _RECORD_BYTES


@native
def _work(pool: int, thread: int, team: int, step: int, bases: int, scratch: int) -> None:
    kernel, grain = words(step)[KERNEL], words(step)[GRAIN]
    scratch += thread * words(step)[SCRATCH_BYTES]
    for turn in range(team):
        stretch = _stretch(pool, (thread + turn) % team)
        end = words(stretch)[_END]
        while atomic_load(stretch) < end:
            start = atomic_add(stretch, grain)
            if start < end:
                call(kernel, step + JOB * WORD, bases, start, min(start + grain, end), scratch)


def _serve(mailbox: int) -> int:
    """A worker's whole life."""
    mail = words(mailbox)
    spins = 0
    while spins >= 0:
        if atomic_load(mailbox) == _POSTED and atomic_replace(mailbox, _POSTED, _WORKING):
            set_float_mode(mail[_MODE])
            _work(mail[_POOL], mail[_INDEX], mail[_TEAM], mail[_STEP], mail[_BASES], mail[_SCRATCH])
            atomic_swap(mailbox, _IDLE)
            spins = 0
        elif spins < _SPINS:
            pause()
            spins += 1
            if spins % _SPINS_PER_YIELD == 0:
                _yield_core()
        elif atomic_replace(mailbox, _IDLE, _ASLEEP):
            _acquire(mail[_ALARM], 1)
            spins = 0
    return 0


@native
def hire(pool: int, threads: int) -> None:
    """Start the workers that a team of `threads` lacks, as far as the system allows. Call it holding the GIL."""
    for thread in range(words(pool)[_WORKERS] + 1, threads):
        alarm = _new_lock()
        if alarm == 0:
            return
        _acquire(alarm, 1)
        mail = words(_mailbox(pool, thread))
        mail[_ALARM], mail[_POOL], mail[_INDEX] = alarm, pool, thread
        if _start_thread(words(pool)[_WORKER_ENTRY], _mailbox(pool, thread)) == -1:
            _free_lock(alarm)
            return
        atomic_swap(pool + _WORKERS * WORD, thread)


@native
def _worth_sharing(pool: int, cycles: int) -> bool:
    if atomic_load(_mailbox(pool, 1)) != _ASLEEP:
        return True
    missed = words(pool)[_MISSED_CYCLES] + cycles
    words(pool)[_MISSED_CYCLES] = missed if missed < _WAKE_CYCLES else 0
    return bool(missed >= _WAKE_CYCLES)


@native
def _share(pool: int, team: int, step: int, bases: int, scratch: int) -> None:
    grain, units = words(step)[GRAIN], words(step)[UNITS]
    grains = (units + grain - 1) // grain
    for thread in range(team):
        stretch = words(_stretch(pool, thread))
        stretch[_NEXT] = grains * thread // team * grain
        stretch[_END] = min(grains * (thread + 1) // team * grain, units)
    for thread in range(1, team):
        mail = words(_mailbox(pool, thread))
        mail[_STEP], mail[_BASES], mail[_SCRATCH], mail[_TEAM], mail[_MODE] = step, bases, scratch, team, float_mode()
        if atomic_swap(_mailbox(pool, thread), _POSTED) == _ASLEEP:
            _release(mail[_ALARM])
    _work(pool, np.intp(0), team, step, bases, scratch)
    for thread in range(1, team):
        if not atomic_replace(_mailbox(pool, thread), _POSTED, _IDLE):
            spins = 0
            while atomic_load(_mailbox(pool, thread)) == _WORKING:
                pause()
                spins += 1
                if spins > _SPINS:
                    _yield_core()


@native
def launch(pool: int, step: int, bases: int, scratch: int) -> None:
    """Run one step: `kernel(job, bases, start, stop, scratch)` over all of its units."""
    team = min(words(step)[THREADS], atomic_load(pool + _WORKERS * WORD) + 1)
    shared = False
    if team > 1 and atomic_replace(pool, 0, 1):
        shared = _worth_sharing(pool, words(step)[CYCLES])
        if shared:
            _share(pool, team, step, bases, scratch)
        atomic_swap(pool, 0)
    if not shared:
        call(words(step)[KERNEL], step + JOB * WORD, bases, 0, words(step)[UNITS], scratch)


_memory = np.zeros((2 * MAX_THREADS + 2) * _RECORD_BYTES // WORD, np.int64)
jit.keep_forever(_memory)
_pool = _memory[-_memory.ctypes.data % _RECORD_BYTES // WORD :]


def pool_address() -> int:
    """The pool, ready to `hire`."""
    _pool[_WORKER_ENTRY] = jit.entry_point("worker", "", lambda: _serve)
    return int(_pool.ctypes.data)


def _forget_workers() -> None:
    _pool[:_WORKER_ENTRY] = _pool[_WORKER_ENTRY + 1 :] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
