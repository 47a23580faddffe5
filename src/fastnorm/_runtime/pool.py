"""A private pool of native threads, which never touch the interpreter. A forked child starts its own.

The threads form a tree. Each calls its children to the board, works, and then waits for those that have begun, so a
sleeping or descheduled one costs it nothing, and waking and joining take time in the logarithm of the team.
"""

import os
import signal
import sys

import numpy as np
from numba import types

from fastnorm._runtime import jit, tuning
from fastnorm._runtime.board import CYCLES, LAUNCH, MAY_WAKE, MODE, RECORD_BYTES, TEAM, work
from fastnorm._runtime.machine import (
    WORD,
    atomic_load,
    atomic_replace,
    atomic_swap,
    c_function,
    pause,
    set_float_mode,
    stack_words,
    words,
)
from fastnorm._runtime.native import native
from fastnorm._runtime.threads import MAX_THREADS

# The pool is a list of records: its own, then a mailbox for each thread.
_BUSY, _WORKERS, _MISSED_CYCLES, _WORKER_ENTRY = range(4)
_STATE, _ALARM, _POOL, _INDEX, _BOARD = range(5)
_IDLE, _ASLEEP, _POSTED, _WORKING = range(4)

_SPINS, _SPINS_PER_YIELD = tuning.Threads.SPINS, tuning.Threads.SPINS_PER_YIELD
_WAKE_CYCLES, _CHILDREN = tuning.Threads.WAKE_CYCLES, tuning.Threads.CHILDREN

_new_lock = c_function("PyThread_allocate_lock", 0)
_free_lock = c_function("PyThread_free_lock", 1, types.void)
_acquire = c_function("PyThread_acquire_lock", 2, types.int32)
_release = c_function("PyThread_release_lock", 1, types.void)
_start_thread = c_function("PyThread_start_new_thread", 2, types.long_)
_yield_core = c_function("SwitchToThread" if sys.platform == "win32" else "sched_yield", 0, types.int32)

_HAS_SIGNAL_MASKS = hasattr(signal, "pthread_sigmask")
_SET_MASK = int(getattr(signal, "SIG_SETMASK", 0))
_FAULTS = tuple(int(getattr(signal, name, 0)) for name in ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"))
_fill_signals = c_function("sigfillset", 1, types.int32)
_remove_signal = c_function("sigdelset", 2, types.int32)
_mask_signals = c_function("pthread_sigmask", 3, types.int32)
_signal_set = stack_words(16)


@native
def _mailbox(pool: int, thread: int) -> int:
    return pool + (thread + 1) * RECORD_BYTES


@native
def _lead(pool: int, board: int, thread: int) -> None:
    """Work beside this thread's children."""
    first, team = _CHILDREN * thread + 1, words(board)[TEAM]
    end = min(team, first + _CHILDREN)
    for child in range(first, end):
        mailbox = _mailbox(pool, child)
        words(mailbox)[_BOARD] = board
        if not words(board)[MAY_WAKE]:
            atomic_replace(mailbox, _IDLE, _POSTED)
        elif atomic_swap(mailbox, _POSTED) == _ASLEEP:
            _release(words(mailbox)[_ALARM])
    work(board, thread)
    for child in range(first, end):
        if not atomic_replace(_mailbox(pool, child), _POSTED, _IDLE):
            spins = 0
            while atomic_load(_mailbox(pool, child)) == _WORKING:
                pause()
                spins += 1
                if spins > _SPINS:
                    _yield_core()


def _serve(mailbox: int) -> int:
    """A worker's whole life."""
    mail = words(mailbox)
    spins = 0
    while spins >= 0:
        if atomic_load(mailbox) == _POSTED and atomic_replace(mailbox, _POSTED, _WORKING):
            set_float_mode(words(mail[_BOARD])[MODE])
            _lead(mail[_POOL], mail[_BOARD], mail[_INDEX])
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
def _start_worker(entry: int, mailbox: int) -> bool:
    """It is born with signals blocked, which leaves them to the program's own threads. Faults still reach a handler."""
    blocked, before = _signal_set(), _signal_set()
    if _HAS_SIGNAL_MASKS:
        _fill_signals(blocked)
        for fault in _FAULTS:
            _remove_signal(blocked, fault)
        _mask_signals(_SET_MASK, blocked, before)
    has_started = _start_thread(entry, mailbox) != -1
    if _HAS_SIGNAL_MASKS:
        _mask_signals(_SET_MASK, before, 0)
    return bool(has_started)


@native
def claim(pool: int, threads: int) -> int:
    """Take the pool, starting the workers that it lacks as far as the system allows. The team's size; 0 if busy."""
    if not atomic_replace(pool + _BUSY * WORD, 0, 1):
        return 0
    for thread in range(words(pool)[_WORKERS] + 1, threads):
        mail, alarm = words(_mailbox(pool, thread)), _new_lock()
        if alarm == 0:
            return thread
        _acquire(alarm, 1)
        mail[_ALARM], mail[_POOL], mail[_INDEX] = alarm, pool, thread
        if not _start_worker(words(pool)[_WORKER_ENTRY], _mailbox(pool, thread)):
            _free_lock(alarm)
            return thread
        words(pool)[_WORKERS] = thread
    return threads


@native
def run(pool: int, board: int) -> None:
    """Do what the board says, and give the pool back. Small launches take only the workers that are awake."""
    missed = words(pool)[_MISSED_CYCLES] + words(words(board)[LAUNCH])[CYCLES]
    words(board)[MAY_WAKE] = missed >= _WAKE_CYCLES
    words(pool)[_MISSED_CYCLES] = missed if missed < _WAKE_CYCLES else 0
    _lead(pool, board, np.intp(0))
    atomic_swap(pool + _BUSY * WORD, 0)


_memory = np.zeros((MAX_THREADS + 2) * RECORD_BYTES // WORD, np.int64)
jit.keep_forever(_memory)
_pool = _memory[-_memory.ctypes.data % RECORD_BYTES // WORD :]


def address() -> int:
    """The pool, ready to `claim`."""
    _pool[_WORKER_ENTRY] = int(jit.request_native(_serve))
    return int(_pool.ctypes.data)


def _forget_workers() -> None:
    _pool[:_WORKER_ENTRY] = _pool[_WORKER_ENTRY + 1 :] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
