"""The one place that asks Numba to compile, and that loads the result."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target

from fastnorm._runtime import cache, target
from fastnorm._runtime.signals import deferred_signals

_OPTIONS = {"nopython": True, "error_model": "numpy", "boundscheck": False, "debug": False, "_nrt": False}
planning_lock = global_compiler_lock  # for planning that compiles as it goes: one lock has no order to get wrong
_addresses: dict[tuple[str, str], int] = {}

if hasattr(os, "register_at_fork"):
    # A child would inherit the lock from a thread that it does not have.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def native(function: Callable[..., Any]) -> Any:
    """`numba.njit` for a function that only compiled code calls. NUMBA_DISABLE_JIT does not reach it."""
    return CPUDispatcher(function, targetoptions=_OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True})


def compile_entry(function: Callable[..., Any]) -> Any:
    """Compile a C function whose arguments and result are machine words."""
    signature = numba.intp(*[numba.intp] * function.__code__.co_argcount)
    with global_compiler_lock:
        # NUMBA_DISABLE_JIT is meant for the user's code, but also disables Numba's own `min`, `int` and the like.
        config.reload_config()  # or the compiler would, and undo the next line
        was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
        try:
            return numba.cfunc(signature, **_OPTIONS)(function)
        finally:
            config.DISABLE_JIT = was_disabled


def entry_point(name: str, variant: str, define: Callable[[], Callable[..., Any]]) -> int:
    """The address of the function that `define` returns: from memory, from disk, or compiled now."""
    variant = f"{variant} for {target.current}"
    if (name, variant) not in _addresses:
        # Numba fills its registries on first use, and never recovers from an exception part of the way through.
        with deferred_signals(), global_compiler_lock:
            if (name, variant) not in _addresses:
                _addresses[name, variant] = _link(cache.load(name, variant) or _build(name, variant, define()))
    return _addresses[name, variant]


def _build(name: str, variant: str, function: Callable[..., Any]) -> bytes:
    compiled = compile_entry(function)
    _, _, (object_code, _) = compiled._library.serialize_using_object_code()
    payload: bytes = compiled.native_name.encode() + b"\0" + object_code
    cache.save(name, variant, payload)
    return payload


def _link(payload: bytes) -> int:
    """Load object code into an engine of its own, since Numba's symbol names repeat from one process to the next."""
    symbol, _, object_code = payload.partition(b"\0")
    _ = cpu_target.target_context  # registers the helpers that Numba's wrappers refer to
    machine = binding.Target.from_triple(target.TRIPLE).create_target_machine(jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    keep_forever(engine)
    return int(engine.get_function_address(symbol.decode()))


def keep_forever(thing: object) -> None:
    """Shield `thing` from the interpreter's shutdown: a worker or a daemon thread may be using it until the end."""
    ctypes.pythonapi["Py_IncRef"](ctypes.py_object(thing))
