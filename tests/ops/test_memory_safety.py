"""No call reads or writes a byte outside its arrays, or writes to an input.

Each array lies against a page that may not be touched. The calls run in a worker process, where a fault is one failure.
"""

import ctypes
import faulthandler
import functools
import itertools
import mmap
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import layouts
import numpy as np
import pytest
import targets
from calls import CALLS, assert_same_values, find, record_no_recipes
from numpy.lib.array_utils import byte_bounds
from processes import TIMEOUT, collect_rarely

pytestmark = [pytest.mark.every_kernel, pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")]

PAGE = mmap.PAGESIZE
PROT_NONE = 0
CANARY = 0xFF  # a run of these is NaN in every float type
VIEWS = [layouts.fortran, layouts.reversed_axes, layouts.padded_rows, layouts.split_heads, layouts.stride_zero]


@functools.cache
def libc():
    return ctypes.CDLL(None)


def protect(memory, access):
    address, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size)
    assert libc().mprotect(address, size, access) == 0


class Guarded:
    """A copy of an array, strides and all, that ends or starts ``gap`` bytes from an inaccessible page."""

    def __init__(self, array, side, gap, writable):
        low, high = byte_bounds(array)
        room = -(-(high - low + gap) // PAGE) * PAGE
        memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
        self.bytes = memory[PAGE:-PAGE]
        self.bytes[:] = CANARY
        start = gap if side == "start" else room - gap - (high - low)
        self.array = np.ndarray(array.shape, array.dtype, self.bytes, start + array.ctypes.data - low, array.strides)
        self.array[...] = array
        protect(memory[:PAGE], PROT_NONE)
        protect(memory[-PAGE:], PROT_NONE)
        if not writable:
            protect(self.bytes, mmap.PROT_READ)

    def wipe_and_check(self):
        """Return whether every byte around and between the elements is as it was."""
        self.array[...] = np.full(self.array.itemsize, CANARY, np.uint8).view(self.array.dtype)[0]
        return bool((self.bytes == CANARY).all())


def run_guarded(name, dtype):
    call = find(name)
    with pytest.MonkeyPatch.context() as patch:
        if dtype != call.dtypes[0]:  # so both ways of planning are guarded
            record_no_recipes(patch)
        in_every_placement(call, dtype)


def in_every_placement(call, dtype):
    # An unaligned array cannot touch the page, so it stops one byte short.
    placements = [(np.asarray, gap) for gap in (0, 1)] + [(view, 0) for view in ([] if call.is_large else VIEWS)]
    drawn = call.arrays(dtype)
    for (layout, gap), side in itertools.product(placements, ("start", "end")):
        note = f"{call}, {dtype}, {layout.__name__}, {gap} bytes from a guard page at the {side}"
        print(note, file=sys.stderr, flush=True)  # after a fault, the last line names the culprit
        arrays = {key: layout(array) for key, array in drawn.items()}
        expected = call.run(arrays)
        inputs = {key: Guarded(array, side, gap, writable=False).array for key, array in arrays.items()}
        assert_same_values(call.run(inputs), expected, dtype, note)
        if call.takes_out:
            out_layout = layout if layout in layouts.OUTPUT_LAYOUTS else np.asarray
            out = [Guarded(out_layout(y), side, gap, writable=True) for y in call.blank_out(expected)]
            assert_same_values(call.run(inputs, [y.array for y in out]), expected, dtype, note)
            assert all(y.wipe_and_check() for y in out), f"{note}: wrote outside out="


def read_byte(side, distance):
    faulthandler.disable()
    array = Guarded(np.full(10, 7, np.uint8), side, 0, writable=False).array
    return ctypes.string_at(array.ctypes.data + (9 + distance if side == "end" else -distance), 1)[0]


def run_logged(log, function, *arguments):
    with open(log, "w") as sys.stderr:
        faulthandler.enable(sys.stderr, all_threads=False)
        try:
            return function(*arguments)
        finally:
            faulthandler.disable()
            sys.stderr = sys.__stderr__


def prepare_worker(vectors):
    collect_rarely()
    if vectors:
        targets.stand_in(pytest.MonkeyPatch(), vectors)


@pytest.fixture(scope="session")
def in_worker(tmp_path_factory, pytestconfig):
    """Run a function in a process that serves every test until it dies, and raise ``ChildProcessError`` if it does."""
    log = tmp_path_factory.mktemp("worker") / "log"
    pools = []

    def run(function, *arguments):
        if not pools:
            vectors = pytestconfig.getoption("vectors")
            pools.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_worker, (vectors,)))
        try:
            return pools[0].submit(run_logged, log, function, *arguments).result(TIMEOUT)
        except (BrokenProcessPool, TimeoutError):
            for process in pools.pop()._processes.values():
                process.kill()
            raise ChildProcessError(f"the worker died or hung:\n{log.read_text()}") from None

    yield run
    for pool in pools:
        pool.shutdown()


@pytest.mark.parametrize("side", ["start", "end"])
def test_the_guard_catches_one_stray_byte(in_worker, side):
    assert in_worker(read_byte, side, 0) == 7
    with pytest.raises(ChildProcessError):
        in_worker(read_byte, side, 1)


@pytest.mark.parametrize(("call", "dtype"), [(call, dtype) for call in CALLS for dtype in call.dtypes], ids=str)
def test_call_stays_inside_its_arrays(in_worker, call, dtype):
    in_worker(run_guarded, repr(call), dtype)
