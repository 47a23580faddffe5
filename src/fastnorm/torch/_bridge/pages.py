"""Giving the memory of weights that have been packed back to the system. Both ways are Linux's, and lose nothing."""

import contextlib
import ctypes
import mmap
import sys

import numpy as np

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_IS_THE_FILE_S = 1 << 61  # in an entry of the page map. A private page that has been written lacks it


def unmap_file_pages(dense: np.ndarray) -> None:
    """A checkpoint stays mapped for as long as any of its tensors lives. A later read would map these pages again."""
    first, stop = -(-dense.ctypes.data // mmap.PAGESIZE), (dense.ctypes.data + dense.nbytes) // mmap.PAGESIZE
    if _libc and stop > first:
        with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            pagemap.seek(first * 8)
            entries = np.frombuffer(pagemap.read((stop - first) * 8), np.uint64)
            if len(entries) == stop - first and (entries & _IS_THE_FILE_S).all():
                size = ctypes.c_size_t(len(entries) * mmap.PAGESIZE)
                _libc.madvise(ctypes.c_void_p(first * mmap.PAGESIZE), size, mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """glibc keeps the holes that freed weights leave between live ones."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(0)
