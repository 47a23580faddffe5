"""Fixtures for the tests of the PyTorch adapter."""

import pytest


@pytest.fixture
def kernels_at_every_size(monkeypatch):
    """Seeded, and with no input too small for a module to give to a kernel."""
    torch = pytest.importorskip("torch")
    routes = pytest.importorskip("fastnorm.torch._bridge.routes")
    torch.manual_seed(0)
    smallest = pytest.importorskip("fastnorm.torch._layers.layer").Smallest
    for name in filter(str.isupper, vars(smallest)):
        monkeypatch.setattr(smallest, name, (0, 0))
    monkeypatch.setattr(routes, "_FASTER_IN_PYTORCH", set())


@pytest.fixture
def operators_run():
    """Call it with a function, to learn the names of PyTorch's own operators that this runs."""
    torch = pytest.importorskip("torch")

    def names(function):
        with torch.autograd.profiler.profile(use_kineto=False) as profile:
            function()
        return {event.name.removeprefix("aten::") for event in profile.function_events}

    return names
