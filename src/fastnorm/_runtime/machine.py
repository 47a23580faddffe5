"""What the launcher needs and Numba does not spell: raw words, atomics and calls by address.

An address is a plain integer, and a word has 64 bits.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature
from numba.extending import intrinsic

from fastnorm._runtime import target

WORD = 8
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _instruction(result: Any = types.intp) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *words)` callable from compiled code."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(typing_context: Any, *words: Any) -> Any:
            def codegen(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
                value = emit(builder, *cgutils.unpack_tuple(builder, arguments[0]))
                return context.get_dummy_value() if result == types.void else value

            return signature(result, types.StarArgTuple.from_types([types.intp] * len(words))), codegen

        return intrinsic(typer)

    return define


def _pointer(builder: Any, address: Any, kind: Any = _I64) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _call_llvm(builder: Any, name: str, *arguments: Any, result: Any = None) -> Any:
    kind = ir.FunctionType(result or ir.VoidType(), [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


words = _instruction(types.CPointer(types.intp))(_pointer)
halves = _instruction(types.CPointer(types.int32))(lambda builder, address: _pointer(builder, address, _I32))


def c_function(name: str, arguments: int, result: Any = types.intp) -> Any:
    """A function of the interpreter or the C library whose arguments are words."""
    return types.ExternalFunction(name, result(*[types.intp] * arguments))


def stack_words(count: int) -> Any:
    """A function that gives the address of `count` words in its caller's frame."""
    return _instruction()(lambda builder: builder.ptrtoint(cgutils.alloca_once(builder, _I64, size=count), _I64))


@_instruction()
def call(builder: Any, address: Any, *arguments: Any) -> Any:
    """Call the C function at `address`."""
    return builder.call(_pointer(builder, address, ir.FunctionType(_I64, [_I64] * len(arguments))), arguments)


@_instruction()
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_pointer(builder, address), "acquire", WORD)


@_instruction()
def atomic_swap(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", _pointer(builder, address), value, "seq_cst")


@_instruction()
def atomic_add(builder: Any, address: Any, value: Any) -> Any:
    """Returns the old value."""
    return builder.atomic_rmw("add", _pointer(builder, address), value, "seq_cst")


@_instruction(types.boolean)
def atomic_replace(builder: Any, address: Any, old: Any, new: Any) -> Any:
    """Whether the word held `old`, and so now holds `new`."""
    return builder.extract_value(builder.cmpxchg(_pointer(builder, address), old, new, "seq_cst", "seq_cst"), 1)


def emit_pause(builder: Any) -> None:
    """Idle for some tens of nanoseconds."""
    if target.IS_X86:
        _call_llvm(builder, "llvm.x86.sse2.pause")
    elif target.IS_ARM:
        _call_llvm(builder, "llvm.aarch64.isb", _I32(15))


pause = _instruction(types.void)(emit_pause)


@_instruction()
def leading_zeros(builder: Any, word: Any) -> Any:
    return builder.ctlz(word, cgutils.false_bit)


@_instruction()
def trailing_zeros(builder: Any, word: Any) -> Any:
    return builder.cttz(word, cgutils.false_bit)


def _mxcsr(builder: Any, instruction: str, value: Any) -> Any:
    cell = cgutils.alloca_once_value(builder, builder.trunc(value, _I32))
    _call_llvm(builder, f"llvm.x86.sse.{instruction}", builder.bitcast(cell, cgutils.voidptr_t))
    return builder.zext(builder.load(cell), _I64)


@_instruction()
def float_mode(builder: Any) -> Any:
    """This thread's rounding and flush-to-zero flags."""
    if target.IS_ARM:
        return _call_llvm(builder, "llvm.aarch64.get.fpcr", result=_I64)
    return _mxcsr(builder, "stmxcsr", _I64(0)) if target.IS_X86 else _I64(0)


@_instruction(types.void)
def set_float_mode(builder: Any, mode: Any) -> None:
    if target.IS_ARM:
        _call_llvm(builder, "llvm.aarch64.set.fpcr", mode)
    elif target.IS_X86:
        _mxcsr(builder, "ldmxcsr", mode)
