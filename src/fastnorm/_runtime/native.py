"""The runtime's own functions, whose arguments are machine words, through Numba as far as LLVM IR.

`numba.njit` would optimise each one twice and make machine code of it, and then again within every caller. It would
also run some thirty passes for features that these functions do not use.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, compiler, config, typed_passes, untyped_passes
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.typing import signature
from numba.extending import intrinsic

_WORD = ir.IntType(64)


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = PassManager("native")
        for each in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.DeadBranchPrune,
            typed_passes.NopythonTypeInference,
            typed_passes.IRLegalization,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            manager.add_pass(each)
        manager.finalize()
        return [manager]


class _Library(codegen.JITCodeLibrary):
    """It only keeps its modules, and the libraries that they call."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.texts: list[str] = []
        self.callees: list[Any] = []

    def add_ir_module(self, module: Any) -> None:
        self.texts.append(str(module))

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)


@functools.cache
def _lowered(function: Callable[..., Any], returns: Any = None) -> Any:
    flags, words = compiler.Flags(), (types.intp,) * function.__code__.co_argcount
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt, flags.boundscheck, flags.error_model = False, False, "numpy"
    contexts, library = (cpu_target.typing_context, cpu_target.target_context), _Library(function.__name__)
    return compiler.compile_extra(*contexts, function, words, returns, flags, {}, library, _Pipeline)


def _call(builder: Any, lowered: Any, arguments: Any) -> Any:
    """None of these functions raises, so the status is dropped."""
    context = cpu_target.target_context
    return context.call_internal_no_propagate(builder, lowered.fndesc, lowered.signature, arguments)[1]


def native(function: Callable[..., Any]) -> Any:
    """Make `function` callable from compiled code, and from there alone. NUMBA_DISABLE_JIT does not reach it."""

    def typer(typing_context: Any, *arguments: Any) -> Any:
        lowered = _lowered(function)

        def generate(context: Any, builder: Any, _: Any, nodes: Any) -> Any:
            context.add_linking_libs([lowered.library])
            return _call(builder, lowered, cgutils.unpack_tuple(builder, nodes[0]))

        words = types.StarArgTuple.from_types([types.intp] * len(arguments))
        return signature(lowered.signature.return_type, words), generate

    return intrinsic(typer)


def c_entry(symbol: str, arguments: int) -> Any:
    """A builder at the start of a new module's C function, whose arguments and result are words."""
    function = ir.Function(ir.Module(), ir.FunctionType(_WORD, [_WORD] * arguments), symbol)
    return ir.IRBuilder(function.append_basic_block("entry"))


def modules_of(function: Callable[..., int], symbol: str) -> list[str]:
    """The IR of `function` as a C function, and then of all that it calls."""
    # NUMBA_DISABLE_JIT is meant for the user's code, but also disables Numba's own `min`, `int` and the like.
    config.reload_config()  # or the compiler would, and undo the next line
    was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
    try:
        lowered = _lowered(function, types.intp)
    finally:
        config.DISABLE_JIT = was_disabled
    builder = c_entry(symbol, len(lowered.signature.args))
    builder.ret(_call(builder, lowered, builder.function.args))
    texts, libraries = [str(builder.module)], [lowered.library]
    for library in libraries:
        if isinstance(library, _Library):
            texts += library.texts
            libraries += [each for each in dict.fromkeys(library.callees) if each not in libraries]
        else:
            texts.append(library.get_llvm_str())
    return texts
