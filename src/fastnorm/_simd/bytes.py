"""Copying a run of bytes whose length is known only at run time."""

from llvmlite import ir

from fastnorm._simd.element import BYTE
from fastnorm._simd.memory import Pointer
from fastnorm._simd.value import BOOL, Int, as_value, call_llvm


def move_bytes(out: Pointer, source: Pointer, count: Int) -> None:
    """By the C library, which handles every length well and costs nothing to compile. The two must not overlap."""
    pointers = out.view(BYTE).node, source.view(BYTE).node
    call_llvm("memcpy.p0.p0.i64", ir.VoidType(), *pointers, as_value(count).node, BOOL(0))
