"""Timing each launch for a profile. The executor is exchanged meanwhile, so that other calls pay nothing."""

import collections
import ctypes
import itertools
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastnorm._runtime import program
from fastnorm._runtime.board import ORIGIN
from fastnorm._runtime.machine import WORD
from fastnorm._runtime.program import built_ins


class Work(NamedTuple):
    operation: str
    layer: str
    flops: int
    nbytes: int


class Event(NamedTuple):
    work: Work
    start: int  # in nanoseconds, like the next
    duration: int
    thread: int


def flops_of(operation: str, shapes: Sequence[Sequence[int]], result: Sequence[int]) -> int:
    """The textbook count for a product, from the shapes of its first operands; 0 for anything else."""
    if "backward" in operation or not shapes[0]:
        return 0
    if operation.startswith("conv"):
        return 2 * math.prod(shapes[0] if "transpose" in operation else result) * math.prod(shapes[1][1:])
    if operation == "attention":
        return 2 * math.prod(result[:-1]) * shapes[1][-2] * (shapes[0][-1] + result[-1])
    if operation == "matmul" and len(shapes[0]) > 1:  # whose operands may be marked as transposed
        depth = shapes[1][0] if len(shapes[1]) == 1 else math.prod(shapes[0][-2:]) // max(result[-2], 1)
        return 2 * math.prod(result) * depth
    return 2 * math.prod(result) * shapes[0][-1] if operation.endswith(("linear", "matmul")) else 0


class _Thread(threading.local):
    works: Callable[[int], Work] | None = None  # of the graph that it runs, by a launch's origin


this_thread = _Thread()
listeners: list[list[Event]] = []
_lock = threading.Lock()
_Observer = ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_ssize_t)


def _array_call(arrays: Sequence[Any], results: Any) -> Work:
    """It is named after the outermost of our functions that led here."""
    callers = (
        (frame.f_globals.get("__name__", ""), frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
    ours = itertools.takewhile(lambda caller: caller[0].startswith("fastnorm._"), callers)
    *_, name = "packing", *(name for module, name in ours if module.endswith("api") and not name.startswith("_"))
    made = [each for each in (results if type(results) is tuple else [results]) if each is not None]
    every = {id(each): getattr(each, "nbytes", 0) for each in (*arrays, *made)}
    flops = flops_of(name, [getattr(each, "shape", ()) for each in arrays], made[0].shape) if made else 0
    return Work(name, "", flops, sum(every.values()))


def _origin(launch: int) -> int:
    return ctypes.c_ssize_t.from_address(launch + ORIGIN * WORD).value


class _Observed:
    def __init__(self, execute: Callable[..., Any]) -> None:
        self.execute = execute

    def __call__(self, code: bytes, workspace: Any, arrays: tuple[Any, ...]) -> Any:
        # No Python code may run in the callback: Ctrl-C would be raised there, and ctypes would drop it.
        ends = collections.defaultdict[int, int](time.perf_counter_ns)  # by the launch's address
        address = ctypes.cast(observer := _Observer(ends.__getitem__), ctypes.c_void_p).value
        start = time.perf_counter_ns()
        results = self.execute(code, workspace, arrays, address)
        del observer
        for origin, (*_, last) in itertools.groupby(ends, _origin):
            work = this_thread.works(origin) if this_thread.works else _array_call(arrays, results)
            event = Event(work, start, ends[last] - start, threading.get_native_id())
            start = ends[last]
            for events in listeners:
                events.append(event)
        return results


def listen(events: list[Event]) -> None:
    program.load()
    with _lock:
        if not listeners:
            built_ins.execute = _Observed(built_ins.execute)
        listeners.append(events)


def stop_listening(events: list[Event]) -> None:
    with _lock:
        listeners[:] = [each for each in listeners if each is not events]
        if not listeners and isinstance(built_ins.execute, _Observed):
            built_ins.execute = built_ins.execute.execute
