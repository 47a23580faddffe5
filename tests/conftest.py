"""Fixtures and settings that make every run of the tests the same run."""

import numpy as np
import pytest
import targets
from hypothesis import HealthCheck, settings

# No deadline, because an example may have to compile a kernel.
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


@pytest.fixture
def rng():
    return np.random.default_rng(2023)


def pytest_addoption(parser):
    parser.addoption("--vectors", choices=targets.STAND_INS, help="run kernels in another CPU's vector and tile sizes")


@pytest.fixture(scope="session", autouse=True)
def vectors(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if name := pytestconfig.getoption("vectors"):
            targets.stand_in(patch, name)
        yield
