"""Fixtures and settings that make every run of the tests the same run."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# No deadline, because an example may have to compile a kernel.
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


@pytest.fixture
def rng():
    return np.random.default_rng(2023)
