"""Fixtures and settings that make every run of the tests the same run."""

import os
import re

import numpy as np
import pytest
import targets
from calls import FAMILY_OF
from hypothesis import HealthCheck, settings
from processes import collect_rarely

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports ONNX Runtime

# No deadline, because an example may have to compile a kernel.
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


@pytest.fixture
def rng():
    return np.random.default_rng(2023)


def pytest_configure():
    # Workers inherit this. BLAS's threads spin after each product of a twin, on the core that another worker needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts would compile the package


def family_of(item):
    """The family whose kernels a test runs, by its folder or by a parameter named `call` or `op`."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    op = getattr(parameters.get("call"), "op", parameters.get("op"))
    for name in item.path.parent.name, FAMILY_OF.get(str(op)):
        if name in FAMILY_OF.values():
            return name
    return None


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """Give each family to one worker, so that no two compile the same kernel.

    xdist hands out the largest groups first, so the tests that span families come last and find the cache filled.
    """
    for item in items:
        if family := family_of(item):
            item.add_marker(pytest.mark.xdist_group(family))


def pytest_collection_finish():
    collect_rarely()


def list_if_skipped(node, report):
    # In the workers, since xdist passes on only one of the files that the same line skips.
    if report.skipped and (path := node.config.getoption("list_skips")):
        with open(path, "a", encoding="utf-8") as file:
            file.write(re.split(r"[\[@]", report.nodeid)[0] + "\n")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return list_if_skipped(collector, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return list_if_skipped(item, (yield))


def pytest_addoption(parser):
    parser.addoption("--vectors", choices=targets.STAND_INS, help="run kernels in another CPU's vector and tile sizes")
    parser.addoption("--list-skips", metavar="FILE", help="append the skipped files and functions, for `pytest @FILE`")


@pytest.fixture(scope="session", autouse=True)
def vectors(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if name := pytestconfig.getoption("vectors"):
            targets.stand_in(patch, name)
        yield
