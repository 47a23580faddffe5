"""The CPU quota of the container that the process runs in, from control groups of version 1 or 2."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def _quota_in(folder: Path) -> float:
    """The cores that one control group allows."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            quota, period = (int(word) for name in names for word in (folder / name).read_bytes().split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf


def _groups(membership: Path) -> dict[str, str]:
    """The process's group under each controller. Version 2 has one, without a name."""
    try:
        lines = os.fsdecode(membership.read_bytes()).split("\n")
    except OSError:
        return {}
    entries = (line.split(":", 2) for line in lines if line.count(":") >= 2)
    return {controller: group for _, controllers, group in entries for controller in controllers.split(",")}


def _lineage(mount: Path, group: str) -> Iterator[Path]:
    """The folders of a group and its ancestors. A container's mount may start part of the way down to it."""
    parts = Path(group.lstrip("/")).parts
    while parts and not os.path.isdir(mount.joinpath(*parts)):
        parts = parts[1:]
    return (mount.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def container_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The cores that this process's control groups and their ancestors allow."""
    groups = _groups(membership)
    folders = list(_lineage(root, groups.get("", "/")))
    for mount in root.glob("*cpu*"):
        if "cpu" in mount.name.split(","):  # version 1 names a mount after all the controllers that share it
            folders += _lineage(mount, groups.get("cpu", "/"))
    return min(map(_quota_in, folders))
