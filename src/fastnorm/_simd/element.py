"""The types that arrays hold, and their conversion to and from the types that kernels compute in."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from llvmlite import ir

from fastnorm._runtime import target
from fastnorm._simd.value import F32, F64, I8, I16, I32, I64, Kind, Value, constant, lanes_of, select

_HALF = ir.HalfType()


@dataclass(frozen=True, eq=False)
class Element:
    """A type in memory (`stored`), and the one that it has in registers (`kind`)."""

    name: str
    dtype: np.dtype = field(repr=False)
    stored: Kind = field(repr=False)
    kind: Kind = field(repr=False)

    @property
    def size(self) -> int:
        return self.dtype.itemsize

    @property
    def is_unsigned(self) -> bool:
        return self.dtype.kind in "ub"

    @property
    def lanes(self) -> int:
        return lanes_of(self.kind)

    @property
    def wide(self) -> Element:
        """The element that keeps a computed value without rounding."""
        return FLOAT32 if self.kind == F32 else self

    def decode(self, stored: Value) -> Value:
        if self is BFLOAT16:
            return (stored.to(I32) << 16).view(F32)
        if self is FLOAT16:
            return stored.view(_HALF).to(F32) if target.current.converts_float16 else _from_float16(stored.to(I32))
        return stored

    def encode(self, value: Value) -> Value:
        """Round to nearest even, keeping NaN."""
        value = value.to(self.kind)
        if self is BFLOAT16:
            bits = value.view(I32)
            # A NaN is not rounded, which could carry it over to zero. Arithmetic has set its top bit, so it stays one.
            return ((bits + select(value == value, 0x7FFF + (bits >> 16 & 1), 0)) >> 16).to(I16)
        if self is FLOAT16:
            return value.to(_HALF).view(I16) if target.current.converts_float16 else _to_float16(value).to(I16)
        return value


FLOAT32 = Element("float32", np.dtype(np.float32), F32, F32)
FLOAT64 = Element("float64", np.dtype(np.float64), F64, F64)
FLOAT16 = Element("float16", np.dtype(np.float16), I16, F32)
BFLOAT16 = Element("bfloat16", np.dtype(ml_dtypes.bfloat16), I16, F32)
BOOLEAN = Element("bool", np.dtype(np.bool_), I8, I8)
BYTE = Element("uint8", np.dtype(np.uint8), I8, I8)
UINT32 = Element("uint32", np.dtype(np.uint32), I32, I32)
BFLOAT16_PAIR = Element("bfloat16x2", np.dtype(np.uint32), I32, I32)
INDEX = Element("int64", np.dtype(np.int64), I64, I64)
INT8 = Element("int8", np.dtype(np.int8), I8, I8)
INT16 = Element("int16", np.dtype(np.int16), I16, I16)
INT32 = Element("int32", np.dtype(np.int32), I32, I32)
UINT16 = Element("uint16", np.dtype(np.uint16), I16, I16)
UINT64 = Element("uint64", np.dtype(np.uint64), I64, I64)

FLOATS = {element.dtype: element for element in (FLOAT32, FLOAT64, FLOAT16, BFLOAT16)}
INTEGERS = {element.dtype: element for element in (INT8, INT16, INT32, INDEX, BYTE, UINT16, UINT32, UINT64)}
ELEMENTS = FLOATS | INTEGERS | {BOOLEAN.dtype: BOOLEAN}

LARGEST = {F32: float(np.finfo(np.float32).max), F64: sys.float_info.max}

_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's


def _from_float16(bits: Value) -> Value:
    """In integers, since without the instruction LLVM calls a helper that the JIT may not find."""
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + select(magnitude >= 0x7C00, constant(2 * _REBIAS, I32), _REBIAS)
    subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
    return (select(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16).view(F32)


def _to_float16(value: Value) -> Value:
    size = abs(value)
    bits = size.view(I32)
    normal = (bits - _REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13
    subnormal = (size + 0.5).view(I32) & 0x7FF  # the sum's last place is 2**-24, so the adder rounds for us
    beyond = select(size >= 65536.0, constant(0x7C00, I32), 0x7E00)
    return select(size < 65536.0, select(size < 2.0**-14, subnormal, normal), beyond) | value.view(I32) >> 16 & 0x8000
