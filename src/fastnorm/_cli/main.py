"""The command, which checks and times operations. With ``warmup`` it fills the cache; ``bench`` times a model."""

import argparse
import sys
import time
from collections.abc import Sequence
from functools import partial

import numpy as np

import fastnorm
from fastnorm import reference
from fastnorm._cli.bench import bench
from fastnorm._cli.measures import best_time, relative_error
from fastnorm._cli.models import open_model
from fastnorm._ops.common.example import FLOAT32, Demo
from fastnorm._ops.families import all_examples
from fastnorm._runtime.jit import side_by_side

DEMOS = {example.op: example for example in all_examples() if isinstance(example, Demo)}
_TOLERANCE = 1e-4  # of a result's largest value; float32 rounding stays some 100 times below it
_PAUSE = 0.15  # seconds: BLAS's threads spin for a while after a product, and would slow the next row
_HEAP_BYTES = 30 << 20  # just under the most that glibc's thresholds adapt to


def _keep_freed_memory() -> None:
    """Once glibc has freed a large block it reuses smaller ones, so that neither side is timed on page faults."""
    np.empty(_HEAP_BYTES, np.uint8)


def _check(name: str) -> bool:
    """Print one operation's row, and return whether its result is right."""
    demo = DEMOS[name]
    arrays = demo.arrays()
    arguments, options = demo.split(arrays)
    prepared, _ = demo.split(demo.converted(arrays))  # outside the timing
    ours = partial(getattr(fastnorm, name), *prepared, **options)
    result = ours()
    ours_time = best_time(ours)
    numpy_time = best_time(partial(demo.numpy, *arguments))
    twin = partial(getattr(reference, name), **options)
    error = relative_error(*demo.compare(result, twin, arguments))
    right = error <= _TOLERANCE
    print(
        f"{name:<26}{demo.name:<28}{error:>7.0e}"
        f"{ours_time * 1e3:>9.3f} ms{numpy_time * 1e3:>9.3f} ms{numpy_time / ours_time:>8.1f}x"
        + ("" if right else "  WRONG"),
        flush=True,
    )
    time.sleep(_PAUSE)
    return right


def _demo(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fastnorm",
        description="Check operations against the float64 reference, and time them beside careful NumPy in float32.",
        epilog=f"Operations: {', '.join(DEMOS)}. "
        "See also 'fastnorm warmup --help', to fill the kernel cache, and 'fastnorm bench --help', to time a model.",
    )
    parser.add_argument("operations", nargs="*", metavar="operation", help="what to run (default: all)")
    parser.add_argument("--version", action="version", version=f"fastnorm {fastnorm.__version__}")
    names = parser.parse_args(argv).operations or list(DEMOS)
    if unknown := [name for name in names if name not in DEMOS]:
        parser.error(f"unknown operation {', '.join(unknown)}; choose from {', '.join(DEMOS)}")

    fastnorm.show_config()
    print("\nCompiling what the cache lacks: about a minute for all operations on two cores.", flush=True)
    start = time.perf_counter()
    side_by_side(call for name in names for call in DEMOS[name].warm_ups([FLOAT32]))
    print(f"Ready after {time.perf_counter() - start:.1f} s\n")
    print(f"{'operation':<26}{'float32 case':<28}{'error':>7}{'fastnorm':>12}{'NumPy':>12}{'lead':>9}", flush=True)
    _keep_freed_memory()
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
    parser.add_argument("names", nargs="*", metavar="name", help="functions or .onnx files (default: every function)")
    parser.add_argument(
        "--dtypes",
        nargs="+",
        default=["float32"],
        choices=["float32", "float64", "float16", "bfloat16"],
        metavar="dtype",
        help="for functions, any of %(choices)s (default: float32)",
    )
    options = parser.parse_args(argv)

    files = [name for name in options.names if not name.isidentifier()]
    operations = [name for name in options.names if name not in files]

    fastnorm.show_config()
    start = time.perf_counter()
    try:
        for file in files:
            print(f"\nWarming {file}", flush=True)
            fastnorm.warmup(open_model(parser, file))
        if operations or not files:
            print(f"\nWarming {', '.join(operations) or 'every operation'} for {', '.join(options.dtypes)}", flush=True)
            fastnorm.warmup(operations or None, options.dtypes)
    except ValueError as error:
        parser.error(str(error))
    print(f"Ready after {time.perf_counter() - start:.1f} s")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 1 after a wrong result. Bad arguments exit with 2."""
    argv = list(sys.argv[1:] if argv is None else argv)
    command = {"warmup": _warmup, "bench": bench}.get(argv[0]) if argv else None
    return command(argv[1:]) if command else _demo(argv)
