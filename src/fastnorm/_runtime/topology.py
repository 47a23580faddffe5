"""The physical cores that this process may run on."""

from collections.abc import Iterable
from pathlib import Path


def physical_cores(cpus: Iterable[int], root: Path = Path("/sys/devices/system/cpu")) -> int:
    """SMT siblings count once, since one thread of a kernel already fills a core's vector units."""

    def core_of(cpu: int) -> bytes | int:
        try:
            return (root / f"cpu{cpu}/topology/thread_siblings_list").read_bytes()
        except OSError:
            return cpu

    return len(set(map(core_of, cpus)))
