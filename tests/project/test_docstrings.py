"""Every public name has a numpydoc docstring, and its examples are true."""

import doctest
import inspect
import re

import numpy as np
import pytest
from calls import OPERATIONS

import fastnorm

PUBLIC = [name for name in fastnorm.__all__ if callable(getattr(fastnorm, name))]
FUNCTIONS = [name for name in PUBLIC if not inspect.isclass(getattr(fastnorm, name))]
IMPORTS = {"np": np, "fn": fastnorm, "fastnorm": fastnorm}  # which examples take for granted, as NumPy's own do


def sections(name):
    """Return a docstring's sections by their headings, with the summary under ""."""
    parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(getattr(fastnorm, name)) or "", flags=re.MULTILINE)
    return dict(zip(["", *parts[1::2]], parts[::2], strict=True))


@pytest.mark.parametrize("name", PUBLIC)
def test_has_a_summary(name):
    assert sections(name)[""].split("\n\n")[0].strip().endswith(".")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_describes_exactly_its_parameters(name):
    entries = re.findall(r"^\**(\w[\w, ]*?)(?: :.*)?$", sections(name).get("Parameters", ""), flags=re.MULTILINE)
    described = [word for entry in entries for word in entry.split(", ")]
    assert sorted(described) == sorted(inspect.signature(getattr(fastnorm, name)).parameters)


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_has_returns_and_examples(name):
    assert sections(name).get("Returns", "").strip()
    assert ">>>" in sections(name).get("Examples", "")


@pytest.mark.parametrize("name", PUBLIC)
def test_examples_run(name):
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    threads = fastnorm.get_num_threads()
    try:
        for test in doctest.DocTestFinder().find(getattr(fastnorm, name), name, globs=IMPORTS):
            runner.run(test)
    finally:
        fastnorm.set_num_threads(threads)
    assert runner.failures == 0
