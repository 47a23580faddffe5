"""The physical cores that this process may run on.

SMT siblings count once, since one thread of a kernel already fills a core's vector units.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


def physical_cores(cpus: Iterable[int], root: Path = Path("/sys/devices/system/cpu")) -> int:
    def core_of(cpu: int) -> bytes | int:
        try:
            return (root / f"cpu{cpu}/topology/thread_siblings_list").read_bytes()
        except OSError:
            return cpu

    return len(set(map(core_of, cpus)))


def _core_masks(records: bytes) -> Iterator[tuple[int, int]]:
    """The group and the CPUs of each core, from Windows's SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX records."""
    while records:
        size, mask, group = struct.unpack_from("<4xI24xQH", records)
        yield group, mask
        records = records[size:]


def windows_cores(records: bytes, group: int, affinity: int) -> int:
    """An affinity names CPUs of one group. A process that has all of those, or spans groups, may use every group."""
    cores = list(_core_masks(records))
    own = [mask for its_group, mask in cores if its_group == group]
    return len(cores) if affinity in (0, sum(own)) else sum(bool(mask & affinity) for mask in own)


def _ask_windows(kernel32: Any) -> int:
    by_core, size = 0, ctypes.c_uint32()
    kernel32.GetLogicalProcessorInformationEx(by_core, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    if not kernel32.GetLogicalProcessorInformationEx(by_core, records, ctypes.byref(size)):
        return 0
    this_process, this_thread = ctypes.c_void_p(-1), ctypes.c_void_p(-2)
    affinity, system, thread = ctypes.c_uint64(), ctypes.c_uint64(), ctypes.create_string_buffer(16)
    kernel32.GetProcessAffinityMask(this_process, ctypes.byref(affinity), ctypes.byref(system))
    kernel32.GetThreadGroupAffinity(this_thread, thread)
    (group,) = struct.unpack_from("<8xH", thread.raw)
    return windows_cores(records.raw[: size.value], group, affinity.value)


def macos_cores(libc: Any) -> int:
    """The system has no affinity to respect."""
    count, size = ctypes.c_int32(), ctypes.c_size_t(4)
    failed = libc.sysctlbyname(b"hw.physicalcpu", ctypes.pointer(count), ctypes.pointer(size), None, ctypes.c_size_t())
    return 0 if failed else count.value


def usable_cores() -> int:
    if sys.platform == "win32":
        count = _ask_windows(ctypes.WinDLL("kernel32"))
    elif sys.platform == "darwin":
        count = macos_cores(ctypes.CDLL(None))
    else:
        count = physical_cores(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return count or os.cpu_count() or 1
