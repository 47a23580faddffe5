"""The least time that this machine needs for a workload's arithmetic and for moving its bytes."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

import fastnorm

from .contest import parts
from .problems import Problem, Workload
from .timing import interleave

_CPU = binding.get_host_cpu_features()
_LANES = 16 if _CPU.get("avx512f") else 8 if _CPU.get("avx") else 4
# Enough independent sums to hide the latency of an FMA, and few enough to stay in registers.
_SUMS = 24 if _CPU.get("neon") else 12


@intrinsic
def _multiply_add(typing_context: Any, state: Any, steps: Any) -> Any:
    """Apply `s = s * f + f` to each row of `state`, in registers. The last row is `f`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), _LANES)
        fma_type = ir.FunctionType(vector, [vector, vector, vector])
        fma = cgutils.get_or_insert_function(builder.module, fma_type, f"llvm.fmuladd.v{_LANES}f32")
        data = builder.bitcast(context.make_array(state)(context, builder, args[0]).data, vector.as_pointer())
        *rows, last = (cgutils.gep(builder, data, row) for row in range(_SUMS + 1))
        factor = builder.load(last, align=4)
        with cgutils.for_range(builder, args[1]):
            for row in rows:  # LLVM moves these loads and stores out of the loop
                builder.store(builder.call(fma, [builder.load(row, align=4), factor, factor]), row, align=4)

    return numba.void(state, steps), generate


@numba.njit(nogil=True)
def _compute(steps: int) -> float:
    state = np.full((_SUMS + 1, _LANES), 0.5, np.float32)
    _multiply_add(state, steps)
    return state.sum()


@numba.njit(cache=True)
def _stream(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):
        target[i] = ~source[i]


@numba.njit(cache=True, parallel=True)
def _stream_rows(source: np.ndarray, target: np.ndarray) -> None:
    for row in numba.prange(len(source)):
        _stream(source[row], target[row])


@functools.cache
def peak_flops() -> float:
    """Measure the float32 operations a second of all threads together."""
    threads, steps = fastnorm.get_num_threads(), 3_000_000
    _compute(1)
    with ThreadPoolExecutor(threads) as pool:
        times = interleave({"fma": lambda: list(pool.map(_compute, [steps] * threads))}, rounds=10)
    return 2 * _LANES * _SUMS * steps * threads / times["fma"]


def _bytes_moved(problem: Problem, result: Any) -> int:
    """Count each input and output once, and a mask at one bit for each element."""
    values = [*problem.args, *problem.options.values(), *parts(result)]
    return sum(a.size // 8 if a.dtype == bool else a.nbytes for a in values if isinstance(a, np.ndarray))


def least_seconds(workload: Workload, problem: Problem, result: Any, peak: float) -> float:
    """Return the longer of the time for the flops at `peak` and the time to copy as many bytes as the call moves.

    A kernel that only reads, or that skips padded taps, can beat it.
    """
    threads = fastnorm.get_num_threads()
    source, target = np.ones((2, threads, max(1, _bytes_moved(problem, result) // (8 * threads))), np.int32)
    copies = {
        "serial": functools.partial(_stream, source.ravel(), target.ravel()),
        "parallel": functools.partial(_stream_rows, source, target),
    }
    for copy in copies.values():
        copy()
    arithmetic = workload.flops / peak * (2 if workload.dtype == "f64" else 1)
    return max(arithmetic, min(interleave(copies, rounds=1).values()))
