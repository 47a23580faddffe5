"""Counting cores on Windows and macOS, from what those systems answer."""

import ctypes
import struct
import sys
from types import SimpleNamespace

import pytest

from fastnorm._runtime import topology


def records(*cores):
    return b"".join(struct.pack("<IIBB20xHQH6x", 0, 48, 1, 0, 1, mask, group) for group, mask in cores)


@pytest.mark.parametrize(
    ("group", "affinity", "count"), [(0, 0b11, 1), (0, 0b10110, 3), (1, 0b1, 1), (0, 0b11111, 5), (1, 0, 5)]
)
def test_windows_counts_siblings_once_within_the_affinity(group, affinity, count):
    machine = records((0, 0b11), (0, 0b1100), (0, 0b10000), (1, 0b11), (1, 0b1100))
    assert topology.windows_cores(machine, group, affinity) == count


@pytest.mark.skipif(sys.platform != "win32", reason="asks Windows")
def test_windows_follows_a_real_affinity():
    kernel32, process, before = ctypes.WinDLL("kernel32"), ctypes.c_void_p(-1), ctypes.c_uint64()
    assert kernel32.GetProcessAffinityMask(process, ctypes.byref(before), ctypes.byref(ctypes.c_uint64()))
    assert kernel32.SetProcessAffinityMask(process, ctypes.c_uint64(before.value & -before.value))
    try:
        assert topology.usable_cores() == 1
    finally:
        kernel32.SetProcessAffinityMask(process, before)


@pytest.mark.parametrize(("status", "count"), [(0, 6), (-1, 0)])
def test_macos_is_asked_for_its_physical_cores(status, count):
    def sysctlbyname(name, answer, *rest):
        answer[0] = {b"hw.physicalcpu": 6}[name]
        return status

    assert topology.macos_cores(SimpleNamespace(sysctlbyname=sysctlbyname)) == count
