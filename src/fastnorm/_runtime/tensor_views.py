"""Another library's tensors as NumPy arrays on the same memory, in a tenth of a microsecond each.

DLPack's C exchange table describes a tensor without a capsule, and without marking its storage as shared.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numba import types

from fastnorm._runtime import dlpack, objects
from fastnorm._runtime.dlpack import BOOL, BRAIN_FLOAT, CPU, FLOAT, SIGNED, UNSIGNED
from fastnorm._runtime.machine import WORD, c_function, call, halves, stack_words, trailing_zeros, words
from fastnorm._runtime.native import native
from fastnorm._runtime.objects import field, tuple_item

_DEVICE, _NDIM, _CODE_AND_BITS, _SHAPE, _STRIDES, _BYTE_OFFSET = (
    getattr(dlpack.Tensor, name).offset for name in ("device_type", "ndim", "code", "shape", "strides", "byte_offset")
)
_MAX_NDIM = 64

# By DLPack's code and the size in bytes.
_TYPES = {(FLOAT, 2): np.float16, (FLOAT, 4): np.float32, (FLOAT, 8): np.float64, (BRAIN_FLOAT, 2): ml_dtypes.bfloat16}
_TYPES |= {(SIGNED, 4): np.int32, (SIGNED, 8): np.int64, (UNSIGNED, 1): np.uint8, (BOOL, 1): np.bool_}
_CODES, _SIZES = 7, 4

# What the built-in knows.
_TENSOR, _PARAMETER, _IS_LAZY, _DTYPES, _DESCRIBE, _CONSTRUCTOR, _NDARRAY, _NONE, _FALSE = range(9)
_ERROR, _MESSAGE = 9, 10

_is_subtype = c_function("PyType_IsSubtype", 2, types.int32)
_call_with = c_function("PyObject_CallOneArg", 2)
_set_error = c_function("PyErr_SetObject", 2, types.void)
_tensor_space, _strides_space = stack_words(ctypes.sizeof(dlpack.Tensor) // WORD), stack_words(_MAX_NDIM)


@native
def _is_plain(known: int, tensor: int) -> bool:
    kind = field(tensor, objects.TYPE)
    if kind != tuple_item(known, _TENSOR) and kind != tuple_item(known, _PARAMETER):
        return False
    answer = _call_with(tuple_item(known, _IS_LAZY), tensor)
    objects.drop(answer)
    return bool(answer == tuple_item(known, _FALSE))


@native
def _view(known: int, tensor: int) -> int:
    """A new reference, or 0."""
    head, strides = _tensor_space(), _strides_space()
    describe = objects.as_integer(tuple_item(known, _DESCRIBE))
    if not describe or not _is_plain(known, tensor) or call(describe, tensor, head) & 1:
        return 0
    ndim, kind = halves(head + _NDIM)[0], halves(head + _CODE_AND_BITS)[0]
    code, size = kind & 0xFF, kind >> 11 & 0x1F
    if halves(head + _DEVICE)[0] != CPU or ndim > _MAX_NDIM or code >= _CODES or not 0 < size <= WORD:
        return 0
    dtype = tuple_item(tuple_item(known, _DTYPES), code * _SIZES + trailing_zeros(size))
    if dtype == tuple_item(known, _NONE) or (ndim and not field(head, _STRIDES)):
        return 0
    is_empty = False
    for axis in range(ndim):
        words(strides)[axis] = words(field(head, _STRIDES))[axis] * size
        is_empty |= words(field(head, _SHAPE))[axis] == 0
    if not field(head, 0) and not is_empty:  # its storage was freed
        return 0
    data = field(head, 0) + field(head, _BYTE_OFFSET) or tensor  # NumPy would allocate for a null pointer
    constructor, ndarray = objects.as_integer(tuple_item(known, _CONSTRUCTOR)), tuple_item(known, _NDARRAY)
    objects.hold(dtype)
    array = call(constructor, ndarray, dtype, ndim, field(head, _SHAPE), strides, data, objects.WRITEABLE, 0)
    if array:
        objects.hold(tensor)
        words(array + objects.OWNER)[0] = tensor
    return int(array)


def _views(known: int, arguments: int, count: int) -> int:
    viewed = objects.new_tuple(count)
    for index in range(count if viewed else 0):
        item = words(arguments)[index]
        if _is_subtype(field(item, objects.TYPE), tuple_item(known, _TENSOR)):
            item = _view(known, item)
        else:
            objects.hold(item)
        if not item:
            _set_error(tuple_item(known, _ERROR), tuple_item(known, _MESSAGE))
            objects.drop(viewed)
            return 0
        objects.set_tuple_item(viewed, index, item)
    return int(viewed)


def viewer(tensor: Any, parameter: type, is_lazy: Callable[[Any], bool]) -> Callable[..., Any]:
    """Return `views(*things)`: a tuple with an array in place of each instance of `tensor`.

    It raises `NotImplementedError` for a subclass other than `parameter`, for a tensor whose memory `is_lazy` says
    does not hold its values, for any but a dense CPU tensor of a type that the kernels read, and for every tensor if
    the class has no table that we know.
    """
    keys = [(code, 1 << power) for code in range(_CODES) for power in range(_SIZES)]
    dtypes = tuple(np.dtype(_TYPES[key]) if key in _TYPES else None for key in keys)
    describe = dlpack.describer(tensor)
    served = "plain tensors on the CPU" if describe else "tensors whose class has the exchange table of DLPack 1"
    known = tensor, parameter, is_lazy, dtypes, describe, objects.array_constructor(), np.ndarray, None, False
    return objects.built_in(_views, (*known, NotImplementedError, f"the kernels read only {served}"))
