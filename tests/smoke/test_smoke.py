"""Every kernel function gives right results, in as few compiled variants as will do.

`.ci/neon` runs this file under emulation, where compiling takes nearly all the time. So the table of calls is first
planned with kernels that do nothing, which shows what each row would compile, and the rows are chosen from that.
"""

import ctypes
import importlib
import inspect
import pkgutil
import platform
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from calls import CALLS, LARGE_CALLS, SMALL_CALLS, WARM_UP_CALLS, find
from numpy.testing import assert_allclose
from planner_cases import PLANNER_CASES

import fastnorm
from fastnorm import reference
from fastnorm._ops.common import example
from fastnorm._plan import recipes
from fastnorm._runtime import jit, target

FLOAT32, FLOAT64, FLOAT16, BFLOAT16 = map(np.dtype, (np.float32, np.float64, np.float16, ml_dtypes.bfloat16))
# What rounding may change, as a share of a result's largest value.
ROUNDING = {FLOAT32: 2e-5, FLOAT64: 1e-12, FLOAT16: 2e-3, BFLOAT16: 1.6e-2}

do_nothing = ctypes.CFUNCTYPE(ctypes.c_ssize_t)(lambda: 0)


def kernel_functions():
    """Find the kernels by their shape, ``kernel(job, start, stop, ...) -> None``."""
    for package in pkgutil.iter_modules(fastnorm.__path__, "fastnorm."):
        if not (package.ispkg and package.name.startswith("fastnorm._")):
            continue
        for found in pkgutil.walk_packages(importlib.import_module(package.name).__path__, f"{package.name}."):
            for name, function in inspect.getmembers(importlib.import_module(found.name), inspect.isfunction):
                if function.__module__ == found.name and not name.startswith("_"):
                    signature = inspect.signature(function)
                    if list(signature.parameters)[1:3] == ["start", "stop"] and signature.return_annotation is None:
                        yield f"{found.name}.{name}"


KERNELS = sorted(kernel_functions())


def is_for_this_target(kernel):
    return target.current.masked_loads or not kernel.endswith(".convolve_planes")


class Case(NamedTuple):
    call: object
    dtype: np.dtype = FLOAT32
    order: str = "C"

    def arrays(self):
        return {key: np.asarray(array, order=self.order) for key, array in self.call.arrays(self.dtype).items()}

    def run(self):
        self.call.run(self.arrays())

    def pairs(self):
        arrays = self.arrays()
        results = self.call.run(arrays)
        return zip(results, run_twin(self.call, arrays, results), strict=True)

    def __str__(self):
        return f"{self.call} in {self.dtype}, {self.order} order"


class PlannerCase(NamedTuple):
    pairs: object
    dtype: np.dtype = FLOAT32

    def run(self):
        list(self.pairs())


def variants_needed(case):
    """Return the (kernel, variant) pairs that a case would compile."""
    needed, compile_for_real = set(), jit.request

    def record(name, variant, define):
        if not variant:  # the executor and the pool
            return compile_for_real(name, variant, define)
        module = variant.split()[0]
        needed.add((f"{module}.{name}", variant))
        return ctypes.cast(do_nothing, ctypes.c_void_p).value

    recipes.forget()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jit, "request", record)
            case.run()
    finally:
        recipes.forget()
    return needed


def kernels_of(variants):
    return {kernel for kernel, _ in variants}


def has_twin(call):
    """Attention's twin draws no mask and reads no saved statistics, which a row makes up."""
    is_made_up = call.op.startswith("attention") and call.arguments.keys() & {"rng", "logsumexp"}
    return hasattr(reference, call.op) and not is_made_up


@pytest.fixture(scope="module")
def needs():
    """The variants that each case needs. Cases beyond the small float32 rows join only for a kernel that those miss."""
    small = [Case(call) for call in SMALL_CALLS if FLOAT32 in call.dtypes]
    further = [
        *(case._replace(order="F") for case in small),
        *(Case(call) for call in LARGE_CALLS if FLOAT32 in call.dtypes),
        *(Case(call) for call in WARM_UP_CALLS if "out" in call.arguments),
        *(Case(call, dtype) for call in CALLS for dtype in call.dtypes if dtype != FLOAT32),
    ]
    needs = {case: variants_needed(case) for case in small if has_twin(case.call)}
    needs |= {case: variants_needed(case) for case in map(PlannerCase, PLANNER_CASES)}
    missing = set(filter(is_for_this_target, KERNELS)).difference(*map(kernels_of, needs.values()))
    for case in further:
        if missing and has_twin(case.call) and missing & kernels_of(variants := variants_needed(case)):
            needs[case] = variants
            missing -= kernels_of(variants)
    return needs


@pytest.fixture(scope="module")
def chosen(needs):
    """For each kernel, the case that adds the fewest variants to those of the kernels before it."""
    chosen, compiled = {}, set()
    for kernel in KERNELS:
        if cases := [case for case, variants in needs.items() if kernel in kernels_of(variants)]:
            chosen[kernel] = min(cases, key=lambda case: len(needs[case] - compiled))
            compiled |= needs[chosen[kernel]]
    return chosen


def run_twin(call, arrays, results):
    """Make the call again, with the reference twin standing in for the function."""
    twin, answers = getattr(reference, call.op), []

    def stand_in(*arguments, **keywords):
        keywords.pop("needs", None)
        keywords.pop("out", None)
        if call.op == "dropout":  # whose twin is given the mask that was drawn
            keywords.pop("rng")
            answers.append((twin(*arguments, mask=results[1], **keywords), results[1]))
        else:
            answers.append(twin(*arguments, **keywords))
        return answers[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(example, "function_of", lambda name: stand_in)
        expected = call.run(arrays)
    assert answers, "the row did not reach the twin"
    return expected


def check(case):
    for result, expected in case.pairs():
        if result is not None:
            rounding = 0 if result.dtype.kind in "iu" else ROUNDING[case.dtype]
            result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
            limit = rounding * np.abs(expected).max(initial=0)
            assert_allclose(result, expected, rtol=0, atol=limit, equal_nan=False, err_msg=str(case), strict=True)


@pytest.mark.skipif(platform.machine() not in ("aarch64", "arm64"), reason="needs an Arm CPU, or .ci/neon")
def test_the_target_on_arm_is_neon(capsys):
    fastnorm.show_config()
    assert "NEON, 32 registers of 128 bits" in capsys.readouterr().out


def test_every_planned_kernel_is_known(needs):
    planned = kernels_of(set().union(*needs.values()))
    assert planned
    assert planned <= set(KERNELS)


@pytest.mark.every_kernel
@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel(chosen, kernel):
    if not is_for_this_target(kernel):
        pytest.skip("needs masked loads")
    assert kernel in chosen, "neither the table of calls nor planner_cases.py reaches this kernel"
    check(chosen[kernel])


def test_every_row_that_compiles_nothing_more(needs, chosen):
    compiled = set().union(*(needs[case] for case in chosen.values()))
    for case, variants in needs.items():
        if variants and variants <= compiled:
            check(case)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("layer_norm", FLOAT16),
        ("sum", FLOAT16),
        ("linear", BFLOAT16),
        ("silu", BFLOAT16),
        ("gelu", FLOAT64),
        ("softmax", FLOAT64),
    ],
    ids=str,
)
def test_other_types(op, dtype):
    check(Case(next(call for call in SMALL_CALLS if call.op == op and dtype in call.dtypes), dtype))


@pytest.mark.parametrize("name", ["linear-int8_many_rows", "linear-q4_0_one_row"])
def test_quantised_weights_of_either_width(name):
    check(Case(find(name)))


def test_several_threads():
    with fastnorm.num_threads(3):
        check(Case(next(call for call in LARGE_CALLS if call.op == "layer_norm")))
