"""Importing through DLPack, including bfloat16, which NumPy's importer refuses."""

import ctypes
from typing import Any

import numpy as np

from fastnorm._simd.element import BFLOAT16

_UNSIGNED, _BRAIN_FLOAT = 1, 4  # DLPack's type codes
_VERSIONED_HEADER_BYTES = 32  # a version, a context, a deleter and flags come before the tensor

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Bfloat16AsBits:
    """A producer that relabels another's bfloat16 as uint16. Each export is its consumer's own to change."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.is_relabelled = False

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self._producer.__dlpack__(**request)
        name = _capsule_name(capsule)
        if name in (b"dltensor", b"dltensor_versioned"):
            skipped = _VERSIONED_HEADER_BYTES * (name != b"dltensor")
            head = _TensorHead.from_address(_capsule_pointer(capsule, name) + skipped)
            if (head.code, head.bits) == (_BRAIN_FLOAT, 16):
                head.code, self.is_relabelled = _UNSIGNED, True
        return capsule


def from_dlpack(producer: Any) -> np.ndarray:
    """An array on the producer's memory."""
    source = _Bfloat16AsBits(producer)
    array = np.from_dlpack(source)
    return array.view(BFLOAT16.dtype) if source.is_relabelled else array
