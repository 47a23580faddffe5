"""Ask each library for the same problem, and check what it answers.

A module in `contenders/` has a function for each operation that its library offers. The function takes fastnorm's
arguments, does untimed what a user would do once (convert, pack, compile), and returns the call to time.
"""

import importlib
import itertools
import math
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

import fastnorm
from fastnorm import reference

from .problems import Problem
from .timing import Call

OURS = "fastnorm"
PEERS = {
    "numpy": "NumPy",
    "torch": "PyTorch",
    "onednn": "oneDNN",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "jax": "JAX",
    "llama_cpp": "llama.cpp",
}
OPTIONAL_PEERS = {"onednn", "openvino", "llama_cpp"}  # a table is made without them if they are missing
KERNEL_PEERS = [peer for peer in PEERS if peer != "llama_cpp"]

# Shares of the largest exact value. A peer's is loose: it only has to be computing the same thing.
_TOLERANCE = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
_QUANTIZED_TOLERANCE = 2.5e-2  # against the weight as stored, so this is for rounding x
_PEER_TOLERANCE = 0.1


def optional(module: str) -> ModuleType:
    """Import a module. Raises `NotImplementedError`, which asv takes for a skip, if something is not installed."""
    try:
        return importlib.import_module(module, __package__)
    except ModuleNotFoundError as error:
        raise NotImplementedError(f"{error.name} is not installed") from error


def contender(library: str) -> ModuleType:
    """Import a library's module, if it is installed."""
    return optional(f"..contenders.with_{library}")


def _is_installed(library: str) -> bool:
    try:
        contender(library)
    except NotImplementedError:
        return False
    return True


def present(libraries: Iterable[str]) -> list[str]:
    """Leave out the optional peers that are missing."""
    return [library for library in libraries if library not in OPTIONAL_PEERS or _is_installed(library)]


def build(library: str, problem: Problem) -> Call:
    """Return the call to time, or raise `NotImplementedError` if the library lacks the operation or the type."""
    prepare = getattr(contender(library), problem.op, None)
    if prepare is None:
        raise NotImplementedError(f"{library} has no {problem.op}")
    return prepare(*problem.args, **problem.options)


def build_available(libraries: Iterable[str], problem: Problem) -> dict[str, Call]:
    """Return the calls of those libraries that can solve the problem."""
    calls = {}
    for library in libraries:
        try:
            calls[library] = build(library, problem)
        except NotImplementedError:
            continue
    return calls


def parts(result: Any) -> list[Any]:
    """Return the arrays of a result, without the gradients that were not asked for."""
    return [part for part in (result if isinstance(result, tuple | list) else [result]) if part is not None]


def as_float64(array: Any) -> np.ndarray:
    """Convert any library's array."""
    return np.asarray(array.detach().double() if hasattr(array, "detach") else array, np.float64)


def _quantized_linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, quantize: str) -> np.ndarray:
    return reference.linear(x, fastnorm.pack_weight(weight, quantize=quantize).unpack(), bias)


# The operations of `problems` that are a particular use of a function, and not its name.
_USES = {"linear_in_place": reference.linear, "quantized_linear": _quantized_linear}


def exact(problem: Problem) -> list[np.ndarray]:
    """Solve the problem in float64."""
    options = dict(problem.options)
    needs = options.pop("needs", itertools.repeat(True))
    solve = _USES.get(problem.op) or getattr(reference, problem.op)
    return list(itertools.compress(parts(solve(*problem.args, **options)), needs))


def relative_error(result: Any, expected: list[np.ndarray]) -> float:
    """Return the largest error as a share of the largest exact value, for the worst array of the result."""
    errors = []
    for got, wanted in zip(map(as_float64, parts(result)), expected, strict=True):
        if got.shape != np.shape(wanted):
            raise AssertionError(f"a result has shape {got.shape}, expected {np.shape(wanted)}")
        # An array that should be all zeros has no scale, so its error counts as it is.
        errors.append(np.abs(got - wanted).max() / (np.abs(wanted).max() or 1))
    return float(np.max(errors))


def _dropout_error(library: str, result: Any, x: np.ndarray, p: float) -> float:
    """Judge dropout by the mask that came with it, since every library draws its own."""
    y, mask = result
    keep = fastnorm.unpack_mask(mask, x.shape) if library == OURS else np.asarray(mask)
    if abs(keep.mean() - (1 - p)) > 6 * math.sqrt(p * (1 - p) / x.size):
        raise AssertionError(f"{library} kept {keep.mean():.4f} of the elements, expected {1 - p}")
    return relative_error(y, [reference.dropout(x, p, keep)])


def check(calls: dict[str, Call], problem: Problem) -> None:
    """Make each call once, which also compiles it, and raise `AssertionError` at a wrong result."""
    x = problem.args[0]
    expected = None if problem.op == "dropout" else exact(problem)
    tolerance = _QUANTIZED_TOLERANCE if "quantize" in problem.options else _TOLERANCE[x.dtype.name]
    for library, call in calls.items():
        if expected is None:
            error = _dropout_error(library, call(), x, problem.options["p"])
        else:
            error = relative_error(call(), expected)
        if not error <= (tolerance if library == OURS else _PEER_TOLERANCE):
            raise AssertionError(f"{library}'s {problem.op} is off by {error:.1e} of the largest value")


def lead(times: dict[str, float]) -> float:
    """Return the fastest peer's time over ours."""
    return min(time for library, time in times.items() if library != OURS) / times[OURS]
