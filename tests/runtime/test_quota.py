"""The default thread count stays within a container's CPU quota."""

import math

import pytest

from fastnorm._runtime.threads import container_quota


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"pod/app/cpu.max": "400000 100000", "pod/cpu.max": "200000 100000", "other/cpu.max": "1 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_quota_is_the_least_of_the_group_and_its_ancestors(tmp_path, files, cores):
    for name, text in {"membership": "0::/pod/app", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert container_quota(tmp_path, tmp_path / "membership") == cores
