"""The CPU quota is found under either version of control groups, however they are mounted and named."""

import math
import os

import pytest
from processes import needs_linux

from fastnorm._runtime.quota import container_quota


def quota(root, membership, cores_by_folder):
    for folder, cores in cores_by_folder.items():
        group = root / os.fsdecode(folder)
        group.mkdir(parents=True, exist_ok=True)
        if membership.startswith(b"0::"):
            (group / "cpu.max").write_text(f"{cores * 1000} 1000\n")
        else:
            (group / "cpu.cfs_quota_us").write_text(f"{cores * 1000}\n")
            (group / "cpu.cfs_period_us").write_text("1000\n")
    (root / "membership").write_bytes(membership)
    return container_quota(root, root / "membership")


@pytest.mark.parametrize("mount", ["cpu", "cpu,cpuacct", "cpuacct,cpu"])
def test_version_1_follows_the_cpu_controllers_own_path(tmp_path, mount):
    membership = b"7:memory:/small\n5:cpuset:/small\n3:cpu,cpuacct:/jobs/ours\n0::/small\n"
    folders = {f"{mount}/small": 1, "cpuset/jobs/ours": 1, f"{mount}/jobs": 6, f"{mount}/jobs/ours": 3}
    assert quota(tmp_path, membership, folders) == 3


@pytest.mark.parametrize(("folders", "cores"), [({"cpu": 4}, 4), ({"cpu": 4, "cpu/service": 2}, 2)])
def test_a_mount_that_starts_at_the_container(tmp_path, folders, cores):
    assert quota(tmp_path, b"3:cpu:/docker/1f2e/service\n", folders) == cores


@needs_linux
@pytest.mark.parametrize("name", [b"caf\xe9", b"a:b", b"form\x0cfeed"])
def test_a_group_may_have_any_name(tmp_path, name):
    assert quota(tmp_path, b"0::/" + name + b"\n", {name: 2}) == 2


def test_no_control_groups(tmp_path):
    assert container_quota(tmp_path / "absent", tmp_path / "absent") == math.inf
