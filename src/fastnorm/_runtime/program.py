"""The border between Python and the kernels: two built-in functions that read NumPy's array headers directly.

A Numba dispatcher would spend longer on typing and unboxing its arguments than a small kernel runs, and has no
16-bit floats. Here one call runs a whole program: a list of words, made once by a planner.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastnorm._runtime import jit, parallel
from fastnorm._runtime.jit import native
from fastnorm._runtime.machine import WORD, c_function, halves, stack_words, words
from fastnorm._runtime.parallel import LAUNCH_WORDS, hire, launch
from fastnorm._runtime.target import CACHE_LINE


class Header(NamedTuple):
    """A program's first words. The tables that jobs point into follow, then its guards, then its launches."""

    pool: int
    team: int
    shared_bytes: int
    guards: int
    launches: int
    table_words: int


POOL, TEAM, SHARED_BYTES, GUARDS, LAUNCHES, TABLE_WORDS, HEADER_WORDS = range(len(Header._fields) + 1)
# A guard: two arrays, each as (base, first byte, end byte), that must lie apart unless they may coincide.
GUARD_WORDS = 7
# Jobs name memory as a base and an offset. The call's arrays follow these.
NULL_BASE, TABLES_BASE, WORKSPACE_BASE, FIRST_ARRAY_BASE = range(4)

# Byte offsets in PyObject, PyArrayObject and PyArray_Descr, fixed by the stable ABIs of Python and NumPy.
_HEAD = object.__basicsize__
_TYPE, _DATA, _NDIM, _SHAPE, _STRIDES, _OWNER, _DTYPE, _FLAGS = range(_HEAD - WORD, _HEAD + 7 * WORD, WORD)
_TYPE_CODES = _HEAD + WORD  # kind, character, byte order and type number share this word
_WRITEABLE = 0x400

MAX_ARRAYS, _MAX_NDIM = 16, 64
_METH_FASTCALL = 0x80

_tuple_size = c_function("PyTuple_Size", 1)
_tuple_item = c_function("PyTuple_GetItem", 2)
_new_bytes = c_function("PyBytes_FromStringAndSize", 2)
_new_bool = c_function("PyBool_FromLong", 1)
_release_gil = c_function("PyEval_SaveThread", 0)
_take_gil = c_function("PyEval_RestoreThread", 1, types.void)
_description_space = stack_words(MAX_ARRAYS * (2 + 2 * _MAX_NDIM))
_bases_space = stack_words(FIRST_ARRAY_BASE + 2 * MAX_ARRAYS)  # those given, and as many results


@native
def _field(thing: int, offset: int) -> int:
    return int(words(thing + offset)[0])


def _describe(known: int, arguments: int, count: int) -> int:
    """describe(arrays): bytes that spell each type and layout; False unless all are plain arrays or None."""
    arrays, none, ndarray = words(arguments)[0], _tuple_item(known, 0), _tuple_item(known, 1)
    space = _description_space()
    text, length = words(space), 0
    for index in range(_tuple_size(arrays)):
        array = _tuple_item(arrays, index)
        if array == none:
            text[length] = 0
            length += 1
            continue
        if _field(array, _TYPE) != ndarray:
            return int(_new_bool(0))
        ndim = halves(array + _NDIM)[0]
        text[length] = _field(_field(array, _DTYPE), _TYPE_CODES)
        text[length + 1] = ndim | halves(array + _FLAGS)[0] & _WRITEABLE
        length += 2
        for axis in range(ndim):
            text[length] = words(_field(array, _SHAPE))[axis]
            text[length + 1] = words(_field(array, _STRIDES))[axis]
            length += 2
    return int(_new_bytes(space, length * WORD))


@native
def _collide(guard: int, bases: int) -> bool:
    rule = words(guard)
    one, other = words(bases)[rule[0]], words(bases)[rule[3]]
    return bool(one + rule[1] < other + rule[5] and other + rule[4] < one + rule[2] and not (rule[6] and one == other))


def _execute(known: int, arguments: int, count: int) -> int:
    """execute(program, workspace, arrays): True when done; False, with nothing written, if a guard fails."""
    program, arrays, none = _field(words(arguments)[0], _DATA), words(arguments)[2], _tuple_item(known, 0)
    workspace = (_field(words(arguments)[1], _DATA) + CACHE_LINE - 1) & -CACHE_LINE
    header, tables, bases = words(program), program + HEADER_WORDS * WORD, _bases_space()
    words(bases)[NULL_BASE], words(bases)[TABLES_BASE], words(bases)[WORKSPACE_BASE] = 0, tables, workspace
    for index in range(_tuple_size(arrays)):
        array = _tuple_item(arrays, index)
        words(bases)[FIRST_ARRAY_BASE + index] = 0 if array == none else _field(array, _DATA)
    at = tables + header[TABLE_WORDS] * WORD
    for _ in range(header[GUARDS]):
        if _collide(at, bases):
            return int(_new_bool(0))
        at += GUARD_WORDS * WORD
    hire(header[POOL], header[TEAM])
    thread_state = _release_gil()
    for _ in range(header[LAUNCHES]):
        launch(header[POOL], at, bases, workspace + header[SHARED_BYTES])
        at += words(at)[LAUNCH_WORDS] * WORD
    _take_gil(thread_state)
    return int(_new_bool(1))


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _built_in(function: Callable[..., int]) -> Any:
    name = function.__name__.lstrip("_")
    definition = _MethodDef(name.encode(), jit.entry_point(name, "", lambda: function), _METH_FASTCALL, None)
    jit.keep_forever(definition)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(definition), (None, np.ndarray), None)


class _BuiltIns:
    """Until `load` runs, which importing must not do, nothing is described and so no plan is found."""

    def __init__(self) -> None:
        self.describe: Callable[..., bytes | bool] = lambda arrays: False
        self.execute: Callable[..., bool] = lambda *arguments: False


built_ins = _BuiltIns()


@functools.cache
def load() -> int:
    """Compile or load the built-ins, and return the pool's address."""
    built_ins.execute = _built_in(_execute)
    built_ins.describe = _built_in(_describe)
    return parallel.pool_address()
