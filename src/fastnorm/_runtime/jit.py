"""The one road to a function's machine code: from memory, from disk, or compiled beside whatever else is missing."""

import contextlib
import ctypes
import functools
import gc
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsInt

from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from fastnorm._runtime import cache, compiling, native, target
from fastnorm._runtime.object_code import new_machine, object_code
from fastnorm._runtime.progress import Progress, log
from fastnorm._runtime.signals import deferred_signals
from fastnorm._runtime.threads import compiler_threads

planning_lock = global_compiler_lock  # for planning that compiles as it goes: one lock has no order to get wrong
_addresses: dict[tuple[str, str], int] = {}
_pending: dict[tuple[str, str], "_Pending"] = {}
_progress = Progress()


class _Postponed(BaseException):
    """Ends a call of `side_by_side` that would have to wait."""


class _Caller(threading.local):
    postpones = False


_caller = _Caller()


class _Pending:
    """An address that `int` waits for."""

    def __init__(self, key: tuple[str, str], task: compiling.Task) -> None:
        self._key, self._task = key, task

    def __int__(self) -> int:
        if self._key not in _addresses:
            if _caller.postpones and not self._task.done.is_set():
                raise _Postponed
            self.settle()
            if isinstance(self._task.outcome, BaseException):
                raise self._task.outcome
        return _addresses[self._key]

    def settle(self) -> None:
        with deferred_signals(), global_compiler_lock:
            compiling.wait(self._task, _progress.show)
            if _pending.get(self._key) is self:
                del _pending[self._key]
                if isinstance(self._task.outcome, bytes):
                    _addresses[self._key] = _link(self._task.outcome, _symbol(*self._key))
            if all(each._task.done.is_set() for each in _pending.values()):
                compiling.join_helpers()
                _progress.hide()


def _symbol(name: str, variant: str) -> str:
    return f"fastnorm_{name}_{hashlib.sha256(variant.encode()).hexdigest()[:16]}"


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Making IR allocates many objects that all stay alive, and Python's collector would walk the heap in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def request(name: str, variant: str, define: Callable[[str], list[str]]) -> SupportsInt:
    """The address of the function in the IR that `define(symbol)` returns. Ask for all before taking `int` of any."""
    key = name, f"{variant} for {target.current}"
    if key in _addresses:
        return _addresses[key]
    # Numba fills its registries on first use, and never recovers from an exception part of the way through.
    with deferred_signals(), global_compiler_lock:
        if key not in _addresses and key not in _pending:
            if code := cache.load(*key):
                _addresses[key] = _link(code, _symbol(*key))
            else:
                log.debug("compiling %s: %s", *key)
                _progress.begin()
                _engine()
                with _uncollected():
                    work = functools.partial(_build, key, define(_symbol(*key)))
                _pending[key] = _Pending(key, compiling.submit(work, compiler_threads()))
                _progress.show()
        return _addresses.get(key) or _pending[key]


def request_native(function: Callable[..., int]) -> SupportsInt:
    """`request` for a function of the runtime."""
    return request(function.__name__.lstrip("_"), "", functools.partial(native.modules_of, function))


def side_by_side(calls: Iterable[Callable[[], object]]) -> None:
    """Make calls that may be repeated. One that lacks a kernel is broken off, and made again once that is there."""
    waiting, outer = list(calls), _caller.postpones
    while waiting:
        calls, waiting = waiting, []
        try:
            _caller.postpones = True
            for call in calls:
                try:
                    call()
                except _Postponed:
                    waiting.append(call)
        finally:
            _caller.postpones = outer
        for pending in _pending.copy().values():
            pending.settle()
            if isinstance(error := pending._task.outcome, BaseException):
                raise error


def _build(key: tuple[str, str], texts: list[str]) -> bytes:
    code = object_code(texts, _symbol(*key))
    cache.save(*key, code)
    return code


@functools.cache
def _engine() -> Any:
    _ = cpu_target.target_context  # initialises LLVM, and registers the C library's functions with its linker
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), new_machine())
    keep_forever(engine)
    return engine


def _link(code: bytes, symbol: str) -> int:
    _engine().add_object_file(binding.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return int(_engine().get_function_address(symbol))


def keep_forever(thing: object) -> None:
    """Shield `thing` from the interpreter's shutdown: a worker or a daemon thread may be using it until the end."""
    ctypes.pythonapi["Py_IncRef"](ctypes.py_object(thing))


def _before_fork() -> None:
    """A child would inherit our lock, or one of LLVM's, from a thread that it does not have."""
    global_compiler_lock.acquire()
    compiling.join_helpers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=global_compiler_lock.release, after_in_child=global_compiler_lock.release
    )
