"""Which code is known to be pure: that of a few libraries, as they were installed.

A call is stopped before it enters any other code or changes a module, and so can be made again as plain Python.
"""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

from torch import nn

from fastnorm._runtime.signals import deferred_signals

LIBRARIES = {"torch", "transformers", "kernels", "sentence_transformers", "diffusers", "timm", "monai"}
OUTPUT_CAPTURING = "transformers.utils.output_capturing"
_HELPERS = {
    "fastnorm",
    "numba",
    "numpy",
    "einops",
    "packaging",
    "huggingface_hub",
    "typing_extensions",
    *sys.stdlib_module_names - {"random", "secrets", "uuid", "queue", "unittest"},
}
_IMPURE_NAMES = {"random", "print", "_callback_from_stance"}  # builtins show no frame, and the last starts a compiler
_PURE_BUILTINS = {"torch", "math", "_operator"}
_CHANGING = {nn.Module.__setattr__.__code__, nn.Module.__delattr__.__code__, nn.Module.register_buffer.__code__}
_SET_UP = {"_find_and_load", "maybe_install_capturing_hooks"}  # these run once, and are no part of the computation


class StopRecording(BaseException):
    """It passes through a library's own handlers."""


def _package(name: Any) -> str:
    return name.partition(".")[0] if isinstance(name, str) else ""


def is_library(module_name: str) -> bool:
    return _package(module_name) in LIBRARIES or _package(module_name) == "fastnorm"


def has_hooks(*tables: Mapping[int, Any]) -> bool:
    """A hook is there for its effect, whoever wrote it. Those with which `transformers` fills its results have none."""
    homes = (getattr(hook, "__globals__", {}).get("__name__") for table in tables for hook in table.values())
    return any(home != OUTPUT_CAPTURING for home in homes)


def is_hidden_code(thing: Any) -> bool:
    """Whether a call of it could do anything, and yet show no frame of Python."""
    while isinstance(thing, (functools.partial, MethodType, staticmethod)):
        thing = thing.func if isinstance(thing, functools.partial) else thing.__func__
    if (
        isinstance(thing, (type, FunctionType, weakref.ref))
        or not callable(thing)
        or isinstance(type(thing).__call__, FunctionType)
    ):
        return False
    home = getattr(thing, "__module__", None) or getattr(getattr(thing, "__objclass__", None), "__module__", None)
    is_wrapper = hasattr(thing, "__wrapped__") and not isinstance(thing, BuiltinFunctionType)  # as by `lru_cache`
    return _package(home) not in (LIBRARIES | _HELPERS if is_wrapper else _PURE_BUILTINS)


class Witness:
    """Sees each function that a call enters."""

    def __init__(self, modules: set[int]) -> None:
        self.library_code: dict[CodeType, dict[str, Any]] = {}  # with its globals
        self._modules, self._seen = modules, set[CodeType]()
        self._set_up: FrameType | None = None

    def _until_return(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._set_up = None
        return self._until_return

    def _check_setting(self, given: dict[str, Any]) -> None:
        if id(given["self"]) in self._modules:
            module, name = given["self"], given["name"]
            old = vars(module).get(name, module._buffers.get(name, self))
            new = given.get("value", given.get("tensor", given))
            if type(old) in (int, float) and isinstance(new, type(old)) and old == new:
                given["value"] = old  # in place of a size
            elif old is not new:
                raise StopRecording(f"it sets the attribute {name!r}")

    def enter(self, frame: FrameType, *_: Any) -> Any:
        code = frame.f_code
        if code in self._seen or self._set_up:
            return None
        if code.co_name in _SET_UP:
            self._set_up = frame
            return self._until_return
        if code in _CHANGING:
            return self._check_setting(frame.f_locals)
        package = _package(frame.f_globals.get("__name__"))
        if package in LIBRARIES and _IMPURE_NAMES.isdisjoint(code.co_names):
            self.library_code[code] = frame.f_globals
        elif (
            package not in _HELPERS
            and not code.co_filename.startswith("<eval_with_key>")
            and not package.startswith("namedtuple_")
        ):
            raise StopRecording(f"it calls {code.co_qualname}, which is not known to be pure")
        self._seen.add(code)
        return None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """No finaliser or signal handler runs meanwhile, since it would be stopped."""
        outer, collects = sys.gettrace(), gc.isenabled()
        with deferred_signals():
            gc.disable()
            sys.settrace(self.enter)
            try:
                yield
            finally:
                sys.settrace(outer)
                if collects:
                    gc.enable()
