"""Another library's tensors as NumPy arrays on the same memory, in a tenth of a microsecond each.

DLPack's C exchange table describes a tensor without a capsule, and without marking its storage as shared.
"""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numba import types

from fastnorm._runtime import objects
from fastnorm._runtime.jit import native
from fastnorm._runtime.machine import WORD, c_function, call, halves, stack_words, trailing_zeros, words
from fastnorm._runtime.objects import field, tuple_item

_DESCRIBE_TENSOR = 5  # dltensor_from_py_object_no_sync, in the table of DLPack 1
_DEVICE, _NDIM, _CODE_AND_BITS, _SHAPE, _STRIDES, _BYTE_OFFSET = 8, 16, 20, 24, 32, 40  # in a DLTensor
_CPU, _MAX_NDIM = 1, 64

# By DLPack's code and the size in bytes.
_TYPES = {(2, 2): np.float16, (2, 4): np.float32, (2, 8): np.float64, (4, 2): ml_dtypes.bfloat16, (6, 1): np.bool_}
_TYPES |= {(0, 4): np.int32, (0, 8): np.int64, (1, 1): np.uint8}
_CODES, _SIZES = 7, 4

# What the built-in knows.
_TENSOR, _PARAMETER, _IS_LAZY, _DTYPES, _DESCRIBE, _CONSTRUCTOR, _NDARRAY, _NONE, _FALSE = range(9)
_ERROR, _MESSAGE = 9, 10

_is_subtype = c_function("PyType_IsSubtype", 2, types.int32)
_call_with = c_function("PyObject_CallOneArg", 2)
_set_error = c_function("PyErr_SetObject", 2, types.void)
_tensor_space, _strides_space = stack_words(6), stack_words(_MAX_NDIM)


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
    if not _is_plain(known, tensor) or call(objects.as_integer(tuple_item(known, _DESCRIBE)), tensor, head) & 1:
        return 0
    ndim, kind = halves(head + _NDIM)[0], halves(head + _CODE_AND_BITS)[0]
    code, size = kind & 0xFF, kind >> 11 & 0x1F
    if halves(head + _DEVICE)[0] != _CPU or ndim > _MAX_NDIM or code >= _CODES or not 0 < size <= WORD:
        return 0
    dtype = tuple_item(tuple_item(known, _DTYPES), code * _SIZES + trailing_zeros(size))
    if dtype == tuple_item(known, _NONE):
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
    does not hold its values, and for any but a dense CPU tensor of a type that the kernels read.
    """
    keys = [(code, 1 << power) for code in range(_CODES) for power in range(_SIZES)]
    dtypes = tuple(np.dtype(_TYPES[key]) if key in _TYPES else None for key in keys)
    describe = objects.table_entry(tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api", _DESCRIBE_TENSOR)
    known = tensor, parameter, is_lazy, dtypes, describe, objects.array_constructor(), np.ndarray, None, False
    return objects.built_in(_views, (*known, NotImplementedError, "the kernels read only plain tensors on the CPU"))
