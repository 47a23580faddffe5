"""Child processes get right results, whatever the parent was doing with threads."""

import multiprocessing
import threading

import numba
import numpy as np
import pytest
from calls import LARGE_CALLS, find, same_bits
from processes import TIMEOUT, needs_linux, run_alone

pytestmark = needs_linux

TWO_THREADS = {"FASTNORM_NUM_THREADS": 2}
ONE_OF_EACH = list({call.op: repr(call) for call in LARGE_CALLS}.values())
PRODUCT = "matmul-large_blocked"


def compute(name):
    call = find(name)
    return call.run(call.arrays())


def check_children(method, names):
    with multiprocessing.get_context(method).Pool(2) as pool:
        results = pool.map_async(compute, names, chunksize=1).get(TIMEOUT / 2)
    for name, result in zip(names, results, strict=True):
        assert same_bits(result, compute(name)), name


def after_our_calls(method):
    names = ONE_OF_EACH if method == "fork" else [PRODUCT] * 2
    for name in names:
        compute(name)
    check_children(method, names)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_after_the_parent_used_us(method):
    run_alone(after_our_calls, method, env=TWO_THREADS)


def after_torch():
    import torch

    torch.set_num_threads(2)
    torch.ones(2000, 2000).exp()  # starts OpenMP's threads
    check_children("fork", [PRODUCT] * 4)


def test_after_the_parent_used_torch():
    pytest.importorskip("torch")
    run_alone(after_torch, env=TWO_THREADS)


def after_prange():
    @numba.njit(parallel=True)
    def fill(x):
        for i in numba.prange(x.size):
            x[i] = i

    fill(np.empty(1000))
    check_children("fork", [PRODUCT] * 4)


def test_after_the_parent_ran_its_own_prange():
    run_alone(after_prange, env=TWO_THREADS | {"NUMBA_NUM_THREADS": 2})


def during_calls():
    call, stop = find(PRODUCT), threading.Event()
    arrays = call.arrays()
    expected = call.run(arrays)
    verdicts = []

    def keep_calling():
        while not stop.is_set():
            verdicts.append(same_bits(call.run(arrays), expected))

    caller = threading.Thread(target=keep_calling, daemon=True)
    caller.start()
    for _ in range(10):
        check_children("fork", [PRODUCT] * 2)
    assert caller.is_alive()
    stop.set()
    caller.join()
    assert set(verdicts) == {True}


def test_while_another_thread_is_inside_a_call():
    run_alone(during_calls, env=TWO_THREADS)


def during_a_compilation():
    compiling = threading.Event()

    class Listener(numba.core.event.Listener):
        def on_start(self, event):
            compiling.set()

        def on_end(self, event):
            pass

    numba.core.event.register("numba:compile", Listener())
    name = "dropout_backward-large"
    threading.Thread(target=compute, args=[name]).start()
    assert compiling.wait(TIMEOUT / 2)
    check_children("fork", [name])


def test_while_another_thread_compiles(tmp_path):
    run_alone(during_a_compilation, env=TWO_THREADS | {"NUMBA_CACHE_DIR": tmp_path})


def in_grandchildren():
    compute(PRODUCT)
    child = multiprocessing.get_context("fork").Process(target=after_our_product)
    child.start()
    child.join()
    assert child.exitcode == 0


def after_our_product():
    compute(PRODUCT)
    check_children("fork", [PRODUCT] * 2)


def test_a_child_may_fork_again():
    run_alone(in_grandchildren, env=TWO_THREADS)
