"""The pool's workers: any team, the caller's float mode, and no signals."""

import ctypes
import os
import platform
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from processes import TIMEOUT, needs_linux, run_alone

import fastnorm as fn
from fastnorm._runtime.topology import physical_cores
from fastnorm._runtime.workspace import caller

pytestmark = needs_linux

ROUND_UPWARD = {"x86_64": 0x800, "aarch64": 0x400000}


def tasks():
    return set(os.listdir("/proc/self/task"))


def run_large_teams():
    x = np.arange(1 << 22, dtype=np.float32)
    for threads in 5, 6, 21, 64, 65, 200, 3:
        with fn.num_threads(threads):
            for _ in range(5):
                y = x.copy()
                fn.dropout_backward(y, np.full(x.size // 8, 255, np.uint8), 2, out=y)  # wrong if a unit runs twice
                assert np.array_equal(y, 2 * x), threads
    assert len(tasks()) > 128


def test_each_unit_runs_once_in_a_team_of_any_size():
    run_alone(run_large_teams)


def hire_from_many_callers():
    x, barrier = np.ones(1 << 20, np.float32), threading.Barrier(8, timeout=TIMEOUT)
    with fn.num_threads(1):
        fn.silu(x)
    fn.set_num_threads(6)
    with ThreadPoolExecutor(8) as callers:
        list(callers.map(lambda _: barrier.wait(), range(8)))
        before = tasks()
        list(callers.map(lambda _: (barrier.wait(), fn.silu(x)), range(8)))
        assert len(tasks() - before) == 5


def test_first_calls_at_once_start_each_worker_once():
    run_alone(hire_from_many_callers)  # workers start without the GIL, as on a free-threaded Python


def look_at_signal_masks():
    before, own = tasks(), signal.pthread_sigmask(signal.SIG_BLOCK, [])
    with fn.num_threads(3):
        fn.silu(np.ones(1 << 20, np.float32))
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == own
    assert len(tasks() - before) == 2
    for task in tasks() - before:
        mask = int(Path(f"/proc/self/task/{task}/status").read_text().split("SigBlk:")[1].split()[0], 16)
        blocked = {number for number in signal.Signals if mask >> number - 1 & 1}
        assert blocked >= {signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGCHLD, signal.SIGUSR1}


def test_workers_block_signals():
    run_alone(look_at_signal_masks)


@pytest.mark.skipif(platform.machine() not in ROUND_UPWARD, reason="the mode's number differs from CPU to CPU")
def test_workers_round_as_their_caller_does():
    x, mask = np.linspace(1, 2, 1 << 21, dtype=np.float32), np.full(1 << 18, 255, np.uint8)

    def scaled(threads):
        with fn.num_threads(threads):
            return fn.dropout_backward(x, mask, 1.25)

    nearest, _, set_rounding = scaled(1), scaled(4), ctypes.CDLL("libm.so.6").fesetround
    set_rounding(ROUND_UPWARD[platform.machine()])
    try:
        alone, *together = (scaled(threads) for threads in (1, *[4] * 10))
    finally:
        set_rounding(0)
    assert (alone > nearest).any()
    assert all(np.array_equal(y, alone) for y in together)
    assert np.array_equal(scaled(4), nearest)


def test_a_large_team_keeps_its_workspace():
    def workspaces():
        x, weight = np.zeros((1, 128, 16, 24, 24), np.float32), np.zeros((128, 128, 3, 3, 3), np.float32)
        with fn.num_threads(64):
            return [fn.conv3d(x, weight, padding=1).any() or caller.workspace for _ in range(2)]

    with ThreadPoolExecutor(1) as fresh:
        first, second = fresh.submit(workspaces).result()
    assert first is second
    assert first.size


@pytest.mark.parametrize(("cpus", "cores"), [([0, 1, 2, 3], 2), ([0, 2], 1), ([0, 1], 2), ([0, 2, 7, 8], 3)])
def test_smt_siblings_count_once(tmp_path, cpus, cores):
    for cpu in range(4):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 2},{cpu % 2 + 2}\n")
    assert physical_cores(cpus, tmp_path) == cores
