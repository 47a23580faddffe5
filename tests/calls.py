"""The table of calls behind the embedding tests. A function joins all of them by its family's ``examples.py``."""

import inspect

import numpy as np

import fastnorm
from fastnorm._ops.common.example import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Demo, WarmUpOnly
from fastnorm._ops.families import FAMILIES, examples_of
from fastnorm._plan import operation
from fastnorm._plan.arguments import Outs

# What rounding in another order may change, as a share of a result's largest value.
_ROUNDING = {FLOAT32: 1e-4, FLOAT64: 1e-11, FLOAT16: 3e-3, BFLOAT16: 2e-2}


class Call:
    """One row: an example, with its results and its ``out=`` as lists."""

    def __init__(self, family, example):
        self.family, self.example, self.arrays = family, example, example.arrays
        self.op, self.name, self.arguments = example.op, example.name, example.arguments
        self.dtypes, self.batch = example.dtypes, example.batch
        self.is_large, self.is_mixed = example.is_large, example.is_mixed
        self.parameters = inspect.signature(getattr(fastnorm, self.op)).parameters
        self.takes_out = "out" in self.parameters
        self.takes_several_outs = self.takes_out and self.parameters["out"].annotation == Outs

    def __repr__(self):
        return repr(self.example)

    def run(self, arrays, out=None):
        """Make the call and return a list of its results, which is also the form that ``out`` takes."""
        if out is not None:
            arrays = arrays | {"out": tuple(out) if self.takes_several_outs else out[0]}
        result = self.example.call(arrays)
        if hasattr(result, "unpack"):
            return [result.unpack()]
        return list(result) if isinstance(result, tuple) else [result]

    def count_out(self, results):
        """Return how many of the results ``out=`` holds."""
        return len(results) if self.takes_several_outs else 1

    def blank_out(self, results):
        """Make arrays for ``out=``, full of NaN so that an element left unwritten shows."""
        return [np.full(np.shape(y), np.nan, y.dtype) for y in results[: self.count_out(results)]]


def same_bits(results, expected):
    return [(y.dtype, y.shape, y.tobytes()) for y in results] == [(y.dtype, y.shape, y.tobytes()) for y in expected]


def assert_same_values(results, expected, dtype, note=""):
    """Assert that two lists of results differ by no more than the rounding of ``dtype``."""
    for y, wanted in zip(results, expected, strict=True):
        assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype), note
        if y.tobytes() == wanted.tobytes() and np.isfinite(y).all():  # the usual case, at a fraction of the cost
            continue
        y, wanted = np.asarray(y, np.float64), np.asarray(wanted, np.float64)
        limit = _ROUNDING[dtype] * np.abs(wanted).max()
        error = np.abs(y - wanted).max()
        assert error <= limit, f"{note}: off by {error:.3g}, where rounding explains {limit:.3g}"


CALLS = [
    Call(family, example)
    for family in FAMILIES
    for example in examples_of(family)
    if not isinstance(example, Demo | WarmUpOnly)
]
WARM_UP_CALLS = [Call(family, each) for family in FAMILIES for each in examples_of(family) if type(each) is WarmUpOnly]
SMALL_CALLS = [call for call in CALLS if not call.is_large]
LARGE_CALLS = [call for call in CALLS if call.is_large]
FAMILY_OF = {call.op: call.family for call in CALLS}
OPERATIONS = sorted(FAMILY_OF)


def one_for_each_form(calls):
    """The first of the rows that differ only in what conversion ignores: sizes above 1, and the values of options."""

    def form(call):
        drawn = call.example.drawn.values()
        arrays = [(*(size > 1 for size in each.shape), str(each.type), each.convert) for each in drawn]
        return call.op, *call.arguments, *arrays, *call.dtypes, call.is_mixed

    first = {}
    for call in calls:
        first.setdefault(form(call), call)
    return list(first.values())


def record_no_recipes(patch):
    """Give planners plain integers. That halves the time of calls which each take a new path through them."""
    patch.setattr(operation, "Trace", lambda: None)


def find(name):
    """Return the row with this test id."""
    return next(call for call in CALLS if repr(call) == name)
