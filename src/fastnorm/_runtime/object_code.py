"""From the text of LLVM IR to object code. Any number of threads may do this at once."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

from llvmlite import binding
from llvmlite.binding import ffi
from numba.core import config

from fastnorm._runtime import target


def new_machine() -> Any:
    """As Numba sets one up."""
    return binding.Target.from_triple(target.TRIPLE).create_target_machine(
        cpu=target.CPU,
        features=target.FEATURES,
        opt=int(config.OPT),
        reloc="static" if target.IS_X86 else "pic" if target.TRIPLE.startswith(("ppc", "powerpc")) else "default",
        codemodel="jitdefault",
        jit=True,
    )


def _unlocked(name: str) -> Any:
    """llvmlite holds one lock around every call. LLVM needs none for a context and a machine that nobody shares."""
    function = getattr(ffi.lib, name)
    return getattr(function, "_cfn", function)


def _optimise(module: Any, machine: Any) -> None:
    with binding.create_pipeline_tuning_options(speed_level=int(config.OPT)) as options:
        options.loop_vectorization, options.slp_vectorization = True, False
        with binding.create_pass_builder(machine, options) as passes, passes.getModulePassManager() as manager:
            run = _unlocked("LLVMPY_RunNewModulePassManager")
            by_type = {type(each._as_parameter_): each for each in (manager, module, passes)}
            run(*(by_type[kind] for kind in run.argtypes))  # whose order differs between releases


def _emit(module: Any, machine: Any) -> bytes:
    with ffi.OutputString() as error:
        if not (buffer := _unlocked("LLVMPY_TargetMachineEmitToMemory")(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def object_code(texts: Sequence[str], symbol: str) -> bytes:
    """Link these modules, callers first, into an object that exports `symbol` alone."""
    with contextlib.ExitStack() as stack:
        machine, context = stack.enter_context(new_machine()), stack.enter_context(binding.create_context())
        module = stack.enter_context(binding.parse_assembly("", context))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        for text in texts:
            part = binding.parse_assembly(text, context)
            part.triple, part.data_layout = module.triple, module.data_layout
            module.link_in(part)
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != symbol:
                value.linkage = "internal"
        module.verify()
        _optimise(module, machine)
        return _emit(module, machine)
