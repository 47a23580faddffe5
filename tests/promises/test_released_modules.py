"""Whole `fastnorm.torch` modules that the released version pickled still open and train."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from released_samples import MODULES, RELEASED, make_module, run_module

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.parametrize("name", MODULES)


def released_module(name):
    # Loading restores attributes without calling `__init__`, so one that is added later needs a class default.
    return torch.load(RELEASED / f"{name}.pt", weights_only=False)


def test_a_released_module_gives_the_released_output(name):
    with np.load(RELEASED / "module_outputs.npz") as outputs:
        expected = outputs[name]
    assert_allclose(run_module(name, released_module(name)).detach().numpy(), expected, rtol=1e-5, atol=1e-5)


def test_a_released_module_trains_like_a_new_one(name):
    old, new = released_module(name), make_module(name)
    assert (type(old), repr(old)) == (type(new), repr(new))
    torch.testing.assert_close(old.state_dict(), new.state_dict(), rtol=0, atol=0)
    gradients = [torch.autograd.grad(run_module(name, m).square().sum(), list(m.parameters())) for m in (old, new)]
    torch.testing.assert_close(*gradients)


def test_a_new_pickle_names_the_released_class(name, tmp_path):
    torch.save(make_module(name), tmp_path / "new.pt")
    for path in tmp_path / "new.pt", RELEASED / f"{name}.pt":
        assert torch.serialization.get_unsafe_globals_in_checkpoint(path) == [f"fastnorm.torch.{name}"]
