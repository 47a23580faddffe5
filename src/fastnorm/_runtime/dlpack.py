"""The structures of DLPack 1, as far as fastnorm reads them."""

import ctypes
from typing import Any

MAJOR_VERSION = 1  # another may lay out all that follows the version differently
CPU = 1
SIGNED, UNSIGNED, FLOAT, BRAIN_FLOAT, BOOL = 0, 1, 2, 4, 6  # the codes of types

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


class ExchangeTable(ctypes.Structure):
    """DLPackExchangeAPI."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("older", ctypes.c_void_p),
        ("managed_tensor_functions", ctypes.c_void_p * 3),
        ("describe", ctypes.c_void_p),  # dltensor_from_py_object_no_sync, which a library may leave out
    )


def tensor_in(capsule: Any) -> Tensor | None:
    """What `__dlpack__` exported, in place. None if it is of another version."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_capsule_pointer(capsule, name))
    if name != b"dltensor_versioned":
        return None
    managed = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
    return managed.tensor if managed.major == MAJOR_VERSION else None


def describer(tensor_class: Any) -> int:
    """The address of the C function that fills a `Tensor` from an instance, or 0 if the class offers none."""
    capsule = getattr(tensor_class, "__dlpack_c_exchange_api__", None)
    address = capsule and _capsule_pointer(capsule, b"dlpack_exchange_api")
    while address:
        table = ExchangeTable.from_address(address)
        if table.major == MAJOR_VERSION:
            return int(table.describe or 0)
        address = table.older
    return 0
