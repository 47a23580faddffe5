"""Python's and NumPy's objects as compiled code sees them: addresses, a few fields and the C functions."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from fastnorm._runtime import jit
from fastnorm._runtime.machine import WORD, c_function, words
from fastnorm._runtime.native import native

# Byte offsets in PyObject, PyArrayObject and PyArray_Descr, fixed by the stable ABIs of Python and NumPy.
_HEAD = object.__basicsize__
TYPE, DATA, NDIM, SHAPE, STRIDES, OWNER, DTYPE, FLAGS = range(_HEAD - WORD, _HEAD + 7 * WORD, WORD)
TYPE_CODES = _HEAD + WORD  # kind, character, byte order and type number share this word
WRITEABLE = 0x400

_NEW_FROM_DESCR = 94  # in NumPy's table of C functions
_METH_FASTCALL = 0x80

# What a built-in function knows, as the items of its first argument.
_KNOWN = None, np.ndarray, tuple, int
NONE, NDARRAY, TUPLE, INT = range(len(_KNOWN))

tuple_size = c_function("PyTuple_Size", 1)
tuple_item = c_function("PyTuple_GetItem", 2)
set_tuple_item = c_function("PyTuple_SetItem", 3, types.int32)
new_tuple = c_function("PyTuple_New", 1)
new_bytes = c_function("PyBytes_FromStringAndSize", 2)
bytes_data = c_function("PyBytes_AsString", 1)
new_bool = c_function("PyBool_FromLong", 1)
as_integer = c_function("PyLong_AsSsize_t", 1)
as_bounded_integer = c_function("PyLong_AsLongLongAndOverflow", 2)  # -1 if it does not fit
hold = c_function("Py_IncRef", 1, types.void)
drop = c_function("Py_DecRef", 1, types.void)
release_gil = c_function("PyEval_SaveThread", 0)
take_gil = c_function("PyEval_RestoreThread", 1, types.void)


@native
def field(thing: int, offset: int) -> int:
    return int(words(thing + offset)[0])


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _table_entry(capsule: Any, name: bytes | None, index: int) -> int:
    """A word of the table of C functions that a library publishes in a capsule."""
    open_capsule = _python_function(
        "PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p
    )
    return int(open_capsule(capsule, name)[index])


@functools.cache
def array_constructor() -> int:
    """The address of PyArray_NewFromDescr."""
    return _table_entry(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None, _NEW_FROM_DESCR)


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def built_in(function: Callable[[int, int, int], int], known: tuple[Any, ...] = _KNOWN) -> Any:
    """Compile `function(known, arguments, count)` into a function that Python calls as cheaply as `len`."""
    name = function.__name__.lstrip("_")
    definition = _MethodDef(name.encode(), int(jit.request_native(function)), _METH_FASTCALL, None)
    jit.keep_forever(definition)
    define = _python_function("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return define(ctypes.addressof(definition), known, None)
