"""What the tests of planners with no public function share: data of every type, views, teams and guard pages."""

import ctypes
import mmap
import sys

import layouts
import numpy as np

import fastnorm as fn

VIEWS = [np.asarray, layouts.fortran, layouts.reversed_axes, layouts.every_other_element, layouts.stride_zero]
UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def sample(rng, shape, dtype):
    """Integers over their whole range, or normal floats."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape).astype(dtype)


def each_team():
    for threads in 1, 2, 5:
        with fn.num_threads(threads):
            yield threads


def fenced(array, side="end"):
    """A contiguous copy that ends or starts at a page which may not be touched."""
    if sys.platform == "win32":
        return array.copy()
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (array.nbytes // page + 3) * page), np.uint8)
    for fence in memory[:page], memory[-page:]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(page), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, page if side == "start" else memory.size - page - array.nbytes)
    copy[...] = array
    return copy
