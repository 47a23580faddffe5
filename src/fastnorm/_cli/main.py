"""The command: ``python -m fastnorm`` checks and times operations; ``python -m fastnorm warmup`` fills the cache."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import fastnorm
from fastnorm import reference
from fastnorm._cli.demo_cases import CASES

_TOLERANCE = 1e-4  # of a result's largest value; float32 rounding stays some 100 times below it


def _best_time(call: Callable[[], Any]) -> float:
    """Return the seconds that the fastest call took, out of as many as fit in a tenth of a second."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.1:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _error(result: Any, expected: Any) -> float:
    """Return the largest difference, as a share of the largest expected value. NaN counts as infinite."""
    if isinstance(expected, tuple):
        return max(_error(*pair) for pair in zip(result, expected, strict=True))
    if np.shape(result) != np.shape(expected):
        return math.inf
    error = float(np.max(np.abs(np.subtract(result, expected, dtype=np.float64))) / np.max(np.abs(expected)))
    return math.inf if math.isnan(error) else error


def _check(name: str) -> bool:
    """Print one operation's row, and return whether its result is right."""
    case = CASES[name]
    # The start of the row shows what is being compiled, during the seconds that this takes.
    print(f"{name:<26}{case.title:<32}", end="", flush=True)
    arguments = case.arguments()
    ours = partial(getattr(fastnorm, name), *case.prepare(*arguments), **case.options)
    start = time.perf_counter()
    result = ours()
    print(f"{time.perf_counter() - start:>9.2f} s", end="", flush=True)

    ours_time = _best_time(ours)
    numpy_time = _best_time(partial(case.numpy, *arguments))
    twin = partial(getattr(reference, name), **case.options)
    error = _error(*case.compare(result, twin, arguments))
    right = error <= _TOLERANCE
    print(
        f"{error:>9.0e}{ours_time * 1e3:>9.3f} ms{numpy_time * 1e3:>9.3f} ms{numpy_time / ours_time:>8.1f}x"
        + ("" if right else "  WRONG"),
        flush=True,
    )
    # BLAS's threads spin for a while after a product, and would slow the next row.
    time.sleep(0.15)
    return right


def _demo(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fastnorm",
        description="Check operations against the float64 reference, and time them beside plain NumPy in float32.",
        epilog=f"Operations: {', '.join(CASES)}. To fill the kernel cache ahead of time, see 'fastnorm warmup --help'.",
    )
    parser.add_argument("operations", nargs="*", metavar="operation", help="what to run (default: all)")
    parser.add_argument("--version", action="version", version=f"fastnorm {fastnorm.__version__}")
    names = parser.parse_args(argv).operations or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"unknown operation {', '.join(unknown)}; choose from {', '.join(CASES)}")

    fastnorm.show_config()
    print("\nA first call compiles its kernels, which takes a few seconds; later runs load them from the cache.\n")
    print(
        f"{'operation':<26}{'float32 case':<32}{'first call':>11}{'error':>9}{'fastnorm':>12}{'NumPy':>12}{'lead':>9}"
    )
    if wrong := [name for name in names if not _check(name)]:
        print(f"\nWrong results from: {', '.join(wrong)}", file=sys.stderr)
        return 1
    print(f"\nEvery result is within {_TOLERANCE:.0e} of the reference, relative to its largest value.")
    return 0


def _warmup(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fastnorm warmup",
        description="Compile kernels into the disk cache, so that later processes on this kind of CPU only load them.",
        epilog="Set NUMBA_CACHE_DIR to choose the folder.",
    )
    parser.add_argument("operations", nargs="*", metavar="operation", help="function names (default: all)")
    parser.add_argument(
        "--dtypes",
        nargs="+",
        default=["float32"],
        choices=["float32", "float64", "float16", "bfloat16"],
        metavar="dtype",
        help="any of %(choices)s (default: float32)",
    )
    options = parser.parse_args(argv)

    fastnorm.show_config()
    print(f"\nWarming {', '.join(options.operations) or 'every operation'} for {', '.join(options.dtypes)}", flush=True)
    start = time.perf_counter()
    try:
        fastnorm.warmup(options.operations or None, options.dtypes)
    except ValueError as error:
        parser.error(str(error))
    print(f"Ready after {time.perf_counter() - start:.1f} s")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 1 after a wrong result. Bad arguments exit with 2."""
    argv = list(sys.argv[1:] if argv is None else argv)
    return _warmup(argv[1:]) if argv[:1] == ["warmup"] else _demo(argv)
