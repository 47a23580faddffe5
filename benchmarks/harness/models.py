"""Check and time a whole model in several libraries."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from . import contest
from .timing import Call, interleave

# Of the error, by the format of the weights. Those of integers only tell a rounded model from a wrong one.
_TOLERANCES = {"float32": 1e-3, "bfloat16": 3e-2, "int8": 0.3, "q8_0": 0.15, "q4_0": 0.7}


class Entry(NamedTuple):
    """One library's part in a race."""

    call: Call
    answer: Call | None = None  # what to compare, if not the timed call's result

    def answered(self) -> np.ndarray:
        """Return what to compare."""
        (array,) = contest.parts((self.answer or self.call)())
        return contest.as_float64(array)


class Model(NamedTuple):
    """`precisions` names the libraries that race, each with the format of its weights."""

    title: str
    build: Callable[[str], Entry]
    precisions: dict[str, str]
    reference: str = "torch"  # whose float32 answer is taken for right
    least_tolerance: float = 0


class Result(NamedTuple):
    """By library. An error is the length of the difference from the reference, over the reference's own length."""

    times: dict[str, float]
    errors: dict[str, float]


def measure(model: Model, libraries: Iterable[str], rounds: int) -> Result:
    """Raise `AssertionError` at a wrong answer, and `NotImplementedError` if something is not to be had."""
    entries = {library: model.build(library) for library in libraries}
    expected = (entries.get(model.reference) or model.build(model.reference)).answered()
    errors = {}
    for library, entry in entries.items():
        answer = entry.answered()
        if answer.shape != expected.shape:
            raise AssertionError(f"{model.title}: {library} gives shape {answer.shape}, expected {expected.shape}")
        errors[library] = float(np.linalg.norm(answer - expected) / np.linalg.norm(expected))
        if not errors[library] <= max(_TOLERANCES[model.precisions[library]], model.least_tolerance):
            raise AssertionError(f"{model.title}: {library} is off by {errors[library]:.1e}")
        entry.call()  # which may compile
    return Result(interleave({library: entry.call for library, entry in entries.items()}, rounds), errors)
