"""Stopping a trace at the first thing that its graph would not show.

A symbolic trace records operations on tensors, and silently drops the rest: side effects, random numbers, global
switches, and tests of what kind of object a value is.
"""

import dis
import functools
import math
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

_TORCH = Path(torch.__file__).parent
_TRUSTED = (
    *(str(_TORCH / part) for part in ("fx", "nn", "functional.py", "overrides.py", "_jit_internal.py", "_tensor.py")),
    str(Path(__file__).parent),
)
_UNSEEN_OPCODES = {
    *("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_SUBSCR"),
    *("PUSH_EXC_INFO", "IMPORT_NAME", "IS_OP", "MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"),
}
_PURE_FUNCTIONS = {len, min, max, sum, abs, *(each for each in vars(math).values() if callable(each))}


class UntraceableError(Exception):
    pass


def is_code(thing: Any) -> bool:
    if isinstance(thing, ModuleType):
        return thing in (math, operator) or thing.__name__.partition(".")[0] == "torch"
    return isinstance(thing, (FunctionType, BuiltinFunctionType, type)) and thing is not type


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


class Watch:
    """Vets each function of the user's before it runs, through the thread's profile hook."""

    def __init__(self, count_nodes: Callable[[], int]) -> None:
        self.tests_for_none = False
        self.attribute_names: set[str] = set()
        self.outer_values: list[Any] = []  # of the globals and the closures
        self._count_nodes = count_nodes
        self._frames: dict[FrameType, int] = {}  # with the nodes that there were at its latest call into C

    def run(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        sys.setprofile(self._observe)
        self._frames[sys._getframe()] = 0
        try:
            return function(*arguments, **keywords)
        finally:
            del self._frames[sys._getframe()]
            sys.setprofile(self._observe)  # which an exception from it has removed

    def _observe(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            if frame.f_back in self._frames and not frame.f_code.co_filename.startswith(_TRUSTED):
                self._vet(frame)
                self._frames[frame] = 0
        elif event.startswith("c_") and frame in self._frames and frame.f_code is not Watch.run.__code__:
            if function in _PURE_FUNCTIONS or function.__name__ in ("items", "keys", "values"):
                return
            is_torchs = (function.__module__ or "").startswith("torch")
            if not is_torchs or (event == "c_return" and self._frames[frame] == self._count_nodes()):
                raise UntraceableError(f"it calls {function.__name__}")
            self._frames[frame] = self._count_nodes()

    def _vet(self, frame: FrameType) -> None:
        code = frame.f_code
        for instruction in _instructions(code):
            kind, name = instruction.opname, instruction.argval
            if kind in _UNSEEN_OPCODES or (kind == "STORE_DEREF" and name in code.co_freevars):
                raise UntraceableError(f"{code.co_qualname} does more than compute")
            if kind == "LOAD_GLOBAL":
                if not is_code(value := frame.f_globals.get(name, frame.f_builtins.get(name))):
                    raise UntraceableError(f"{code.co_qualname} reads the global {name}")
                self.outer_values.append(value)
            self.tests_for_none |= kind.endswith("_NONE")
        self.attribute_names |= {*code.co_names}
        if not any(code in caller.f_code.co_consts for caller in self._frames):  # or it closes over locals of the call
            self.outer_values += [frame.f_locals.get(name) for name in code.co_freevars]
