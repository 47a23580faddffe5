"""Many callers at once, the thread controls, and being a good neighbour in someone else's process."""

import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
from calls import LARGE_CALLS, find, same_bits
from processes import TIMEOUT, needs_linux, run_alone, run_python

import fastnorm

NO_THREAD_SETTINGS = dict.fromkeys(["OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "FASTNORM_NUM_THREADS"])
TWO_THREADS = {"FASTNORM_NUM_THREADS": 2, "OPENBLAS_NUM_THREADS": 1}
PRODUCT = find("matmul-large_blocked")


def call_from_eight_threads(calls):
    inputs = [call.arrays() for call in calls]
    barrier = threading.Barrier(8, timeout=TIMEOUT)

    def work(call, arrays):
        barrier.wait()
        return [call.run(arrays) for _ in range(3)]

    with ThreadPoolExecutor(8) as pool:
        # First the same call from all, which races to compile it, and then a different call from each.
        same = ([index] * 8 for index in range(len(calls)))
        different = ([(index + 5 * i) % len(calls) for i in range(8)] for index in range(0, len(calls), 4))
        for indices in itertools.chain(same, different):
            futures = [pool.submit(work, calls[index], inputs[index]) for index in indices]
            for index, repeats in zip(indices, [future.result() for future in futures], strict=True):
                expected = calls[index].run(inputs[index])
                assert all(same_bits(results, expected) for results in repeats), calls[index]


def test_many_callers():
    call_from_eight_threads(LARGE_CALLS)


def first_calls():
    call_from_eight_threads(list({call.op: call for call in LARGE_CALLS}.values()))
    with pytest.raises(ValueError, match="not initialized"):
        numba.threading_layer()


def test_many_first_calls_start_no_threading_layer_of_numba():
    run_alone(first_calls, env=TWO_THREADS)


def first_calls_that_compile():
    call_from_eight_threads([find("dropout_backward-large")])


def test_many_first_calls_with_an_empty_cache(tmp_path):
    run_alone(first_calls_that_compile, env=TWO_THREADS | {"NUMBA_CACHE_DIR": tmp_path})


def test_calls_release_the_gil():
    a, b = PRODUCT.arrays().values()
    out = fastnorm.matmul(a, b)
    go, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(TIMEOUT)  # from here on, the other thread runs only if a call lets it
    try:
        other.start()
        go.set()
        for _ in itertools.takewhile(lambda _: not ran.is_set(), range(2000)):
            fastnorm.matmul(a, b, out)
        assert ran.is_set()
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.fixture
def three_threads():
    before = fastnorm.get_num_threads()
    fastnorm.set_num_threads(3)
    yield
    fastnorm.set_num_threads(before)


def count_in_another_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fastnorm.get_num_threads).result()


def test_set_num_threads_is_for_the_whole_process(three_threads):
    assert fastnorm.get_num_threads() == count_in_another_thread() == 3


def test_num_threads_is_for_the_calling_thread_and_nests(three_threads):
    with fastnorm.num_threads(5):
        with fastnorm.num_threads(1):
            assert (fastnorm.get_num_threads(), count_in_another_thread()) == (1, 3)
        assert fastnorm.get_num_threads() == 5
    assert fastnorm.get_num_threads() == 3


def test_num_threads_is_undone_by_an_exception(three_threads):
    with pytest.raises(KeyError), fastnorm.num_threads(5):
        raise KeyError
    assert fastnorm.get_num_threads() == 3


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError), ("2", TypeError)])
def test_bad_thread_counts(three_threads, count, error):
    with pytest.raises(error):
        fastnorm.set_num_threads(count)
    with pytest.raises(error), fastnorm.num_threads(count):
        pass
    assert fastnorm.get_num_threads() == 3


def default_count(variables, prelude="pass"):
    code = f"{prelude}; import fastnorm; print(fastnorm.get_num_threads())"
    return int(run_python("-c", code, env=NO_THREAD_SETTINGS | variables))


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({"OMP_NUM_THREADS": 3}, 3),
        ({"OMP_NUM_THREADS": 3, "NUMBA_NUM_THREADS": 5}, 5),
        ({"OMP_NUM_THREADS": 3, "NUMBA_NUM_THREADS": 5, "FASTNORM_NUM_THREADS": 1}, 1),
    ],
)
def test_the_last_variable_wins(variables, count):
    assert default_count(variables) == count


@pytest.mark.parametrize("value", ["", "0", "2,1"])
def test_settings_meant_for_openmp_do_not_break_the_import(value):
    assert default_count({"OMP_NUM_THREADS": value}) >= 1


@needs_linux
def test_the_default_follows_the_affinity():
    assert default_count({}, "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])") == 1


def start_workers_and_idle():
    def count_threads():
        return len(os.listdir("/proc/self/task"))

    arrays, small = PRODUCT.arrays(), find("layer_norm-rows")
    before = count_threads()
    small.run(small.arrays())
    with fastnorm.num_threads(1):
        PRODUCT.run(arrays)
    assert count_threads() == before, "small or serial work started a thread"
    for _ in range(20):
        PRODUCT.run(arrays)
    assert count_threads() == before + 1, "two threads are the caller and one worker"

    time.sleep(0.2)
    start = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - start < 0.05, "an idle worker is spinning"


@needs_linux
def test_workers_start_on_demand_and_use_no_cpu_when_idle():
    run_alone(start_workers_and_idle, env=TWO_THREADS)


def interrupt_calls():
    arrays = PRODUCT.arrays()
    expected = PRODUCT.run(arrays)
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # Ctrl-C, on a timer
    for delay in np.geomspace(1e-5, 1e-2, 100):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                PRODUCT.run(arrays)
        assert same_bits(PRODUCT.run(arrays), expected)


@needs_linux
def test_the_call_after_ctrl_c_works():
    run_alone(interrupt_calls, env=TWO_THREADS)


def exit_after_a_call(leave_a_caller_running):
    arrays, called = PRODUCT.arrays(), threading.Event()

    def call_forever():
        while True:
            PRODUCT.run(arrays)
            called.set()

    PRODUCT.run(arrays)
    if leave_a_caller_running:
        threading.Thread(target=call_forever, daemon=True).start()
        called.wait()
    signal.alarm(60)  # kills an interpreter that hangs on its way out
    print("done")


@needs_linux
@pytest.mark.parametrize("leave_a_caller_running", [False, True])
def test_the_interpreter_exits(leave_a_caller_running):
    assert run_alone(exit_after_a_call, leave_a_caller_running, env=TWO_THREADS) == "done\n"


def call_with_changing_shapes():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    data = np.ones(30**3, np.float32)
    shapes = np.random.default_rng(0).permutation(list(itertools.product(range(1, 31), repeat=3))).tolist()
    fastnorm.warmup(["layer_norm", "matmul", "softmax", "sum"])
    for count, (m, k, n) in enumerate(shapes):
        x = data[: m * k * n].reshape(m, k, n)
        fastnorm.layer_norm(x)
        fastnorm.softmax(x)
        fastnorm.sum(x, 1)
        fastnorm.matmul(data[: m * k].reshape(m, k), data[: k * n].reshape(k, n))
        if count == len(shapes) // 4:
            settled = resident_bytes()
    growth = resident_bytes() - settled
    assert growth < 8 * 2**20, f"grew by {growth} bytes"  # 100 bytes kept by each call would be too much


@needs_linux
def test_memory_stays_flat_over_100_000_calls():
    run_alone(call_with_changing_shapes)
