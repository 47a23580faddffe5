"""Kernels that do nothing but multiply or move bytes, run by fastnorm's own pool in the vectors of its target."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fastnorm
from fastnorm._ops.gemm.tile import dot_pairs
from fastnorm._plan.operation import operation
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import Input
from fastnorm._runtime import target, tuning
from fastnorm._simd import dot
from fastnorm._simd.control import loop
from fastnorm._simd.element import FLOAT32
from fastnorm._simd.memory import Pointer, Span, finish_streaming
from fastnorm._simd.value import I8, I16, I32, Value, Var, call_llvm, constant, fma, pairwise, round_up

from .timing import Call

# The kernel cache notices edits only within the package, so this is part of every job's form.
_VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

_STEPS, _UNITS_OF_A_THREAD = 2000, 64  # long enough to hide the launch

# The arrays of a kernel, as (read, written), for each share of written bytes that a probe can have.
_MIXES = {Fraction(w, r + w): (r, w) for r, w in [(1, 0), (4, 1), (2, 1), (1, 1), (1, 2), (0, 1)]}
_UNIT_BYTES = 256  # of each stream
_PREFETCH_BYTES = 2048


# Each step depends on the one before, and where it can through a factor, or LLVM would multiply only once.
def _multiply_add(total: Value, factor: Value) -> Value:
    return fma(total, factor, total)


def _bfloat16_dot(total: Value, factor: Value) -> Value:
    return dot_pairs(factor.view(I32), factor.view(I32), total)


def _byte_dot(total: Value, factor: Value) -> Value:
    if dot.is_one_instruction():
        sums = dot.ByteDot(total.view(I32), range(16), terms=4)
        sums.add(factor.view(I32), factor.view(I32))
        return sums.total.view(total.kind)
    name = "x86.avx512.pmaddubs.w.512" if target.current.vector_bytes == 64 else "x86.avx2.pmadd.ub.sw"
    return Value(call_llvm(name, total.view(I16).type, total.view(I8).node, factor.view(I8).node)).view(total.kind)


class _Instruction(NamedTuple):
    step: Callable[[Value, Value], Value]
    lane: type[np.floating]
    products: int  # in a lane


_INSTRUCTIONS = {
    "float32 FMA": _Instruction(_multiply_add, np.float32, 1),
    "float64 FMA": _Instruction(_multiply_add, np.float64, 1),
    "bfloat16 dot": _Instruction(_bfloat16_dot, np.float32, 2),
    **dict.fromkeys(["vpdpbusd", "vpmaddubsw", "sdot"], _Instruction(_byte_dot, np.float32, 4)),
}


class _Arithmetic(NamedTuple):
    version: str
    instruction: str
    data: Pointer


def _chains() -> int:
    """Enough independent sums to hide the instruction's latency, and few enough to stay in registers."""
    return target.current.registers * 3 // 4


def _probe_arithmetic(job: _Arithmetic, start: Value, stop: Value) -> None:
    lanes = job.data.element.lanes
    rows = [Span(start * _chains() * lanes + chain * lanes, lanes) for chain in range(_chains())]
    sums = [Var(job.data[row]) for row in rows]
    factor = sums[0].get()
    for _ in loop((stop - start) * _STEPS):
        for total in sums:
            total.set(_INSTRUCTIONS[job.instruction].step(total.get(), factor))
    job.data[rows[0]] = pairwise(sums)


@operation
def _run_arithmetic(plan: Plan, data: Input, *, instruction: str) -> tuple[()]:
    plan.run(_probe_arithmetic, _Arithmetic(_VERSION, instruction, data.data), data.shape[0], cycles=1 << 40)
    return ()


def arithmetic(instruction: str) -> tuple[Call, int]:
    """Return a call that repeats the instruction in the registers of every thread, and its flops."""
    _, lane, products = _INSTRUCTIONS[instruction]
    lanes = target.current.vector_bytes // np.dtype(lane).itemsize
    data = np.zeros((fastnorm.get_num_threads() * _UNITS_OF_A_THREAD, _chains(), lanes), lane)
    return partial(_run_arithmetic, (instruction,), data), 2 * products * data.size * _STEPS


class _Traffic(NamedTuple):
    version: str
    sources: tuple[Pointer, ...]
    targets: tuple[Pointer, ...]
    streaming: bool
    prefetches: bool


def _probe_traffic(job: _Traffic, start: Value, stop: Value) -> None:
    lanes, length = FLOAT32.lanes, _UNIT_BYTES // FLOAT32.size
    seen = [Var(constant(1, I32, lanes)) for _ in range(4)]
    for at in loop(start * length, stop * length, length):
        for turn, offset in enumerate(range(0, length, lanes)):
            bits = seen[turn % len(seen)]
            for source in job.sources:
                if job.prefetches and offset * FLOAT32.size % target.CACHE_LINE == 0:
                    source.prefetch(at + offset + _PREFETCH_BYTES // FLOAT32.size)
                bits.set(bits | source[Span(at + offset, lanes)].view(I32))
            for out in job.targets:
                out[Span(at + offset, lanes, streaming=job.streaming)] = bits.view(FLOAT32.kind)
    if not job.targets:  # or LLVM would drop the loads
        job.sources[0][Span(start * length, lanes)] = pairwise(seen).view(FLOAT32.kind)
    finish_streaming(int(job.streaming))


@operation
def _run_traffic(
    plan: Plan, streams: Input, *, reads: int, writes: int, units: int, is_shared: bool, streaming: bool, ahead: bool
) -> tuple[()]:
    rows = tuple(streams.view((), (), row * streams.strides[0]).data for row in range(reads + writes))
    job = _Traffic(_VERSION, rows[:reads], rows[reads:], streaming, ahead)
    cycles = max(units * len(rows) * _UNIT_BYTES // 32, plan.threads * tuning.Threads.CYCLES_PER_THREAD)
    plan.run(_probe_traffic, job, units, cycles if is_shared else 0)
    return ()


def _streams(count: int, units: int) -> np.ndarray:
    """Return aligned rows that start in different cache sets."""
    pitch = round_up(units * _UNIT_BYTES, tuning.PAGE_BYTES) + 5 * target.CACHE_LINE
    memory = np.ones(count * pitch + target.CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % target.CACHE_LINE :][: count * pitch].view(np.float32).reshape(count, -1)


def traffic(read: int, written: int) -> Iterator[Call]:
    """Yield ways to move this many bytes, with no larger a share written. Which is quickest depends on the CPU."""
    total = read + written
    reads, writes = _MIXES[max(share for share in _MIXES if share <= written / total + 0.01)]
    is_cached = total <= target.L2_BYTES
    # More streams keep more cache lines in flight.
    for copies in (1,) if is_cached or reads + writes > 2 else (1, 4 // (reads + writes)):
        count = copies * (reads + writes)
        units = max(1, total // (count * _UNIT_BYTES))
        streams = _streams(count, units)
        teams = (False, True) if is_cached else (True,)
        stores = (False, True) if writes and not is_cached else (False,)
        prefetching = (False, True) if reads and not is_cached else (False,)
        for way in itertools.product(teams, stores, prefetching):
            yield partial(_run_traffic, (copies * reads, copies * writes, units, *way), streams)
