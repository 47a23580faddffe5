"""Where traced code meets the compiler: a kernel's entry point, functions within it, and use inside `@njit`.

Arguments are trees of tuples. Numbers and pointers in them are passed at run time. All else (None, bools, functions,
element types) is fixed at compile time, and with the pointers' elements it names the variant.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, SupportsInt, TypeAlias, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature
from numba.extending import intrinsic

from fastnorm._runtime import jit
from fastnorm._runtime.native import c_entry
from fastnorm._simd.element import BYTE, FLOAT32, FLOAT64, INDEX, Element
from fastnorm._simd.memory import Pointer
from fastnorm._simd.scratch import carve, declared
from fastnorm._simd.value import F64, Int, Value, as_value, builder, tracing

Kernel: TypeAlias = Callable[..., None]  # (job, first unit, end unit, *scratch buffers)
_Function = TypeVar("_Function", bound=Callable[..., None])


class Parameter:
    """A place in a job's form that is filled at run time."""

    def __init__(self, element: Element, is_pointer: bool) -> None:
        self.element, self.is_pointer = element, is_pointer

    def __repr__(self) -> str:
        return self.element.name + "*" * self.is_pointer


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    branches = [map_leaves(function, branch) for branch in tree]
    return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)


def traced(body: Callable[..., None]) -> Any:
    """Make `body` callable from a Numba function. A contiguous float array arrives as a Pointer to its data."""

    def convert(context: Any, numba_type: Any, node: Any) -> Any:
        if isinstance(numba_type, types.Array):
            data = context.make_array(numba_type)(context, builder(), node).data
            return Pointer(data, FLOAT64 if numba_type.dtype == types.float64 else FLOAT32)
        return None if isinstance(numba_type, types.NoneType) else Value(node)

    def typer(typing_context: Any, *arguments: Any) -> Any:
        def codegen(context: Any, outer: Any, _: Any, nodes: Any) -> Any:
            with tracing(outer):
                body(*map(functools.partial(convert, context), arguments, cgutils.unpack_tuple(outer, nodes[0])))
            return context.get_dummy_value()

        return signature(types.void, types.StarArgTuple.from_types(arguments)), codegen

    return intrinsic(typer)


def run_kernel(kernel: Kernel, job: tuple[Any, ...], start: Int, stop: Int, scratch: Pointer) -> None:
    kernel(job, as_value(start), as_value(stop), *carve(scratch, declared(job)))


def define_entry(kernel: Kernel, form: Any, symbol: str) -> list[str]:
    """The IR of the function that the launcher calls: it reads the job from its words, and runs the kernel."""
    entry = c_entry(symbol, 5)
    with tracing(entry):
        words, bases, start, stop, scratch = map(Value, entry.function.args)
        fields, starts = Pointer.at_address(words, INDEX), Pointer.at_address(bases, INDEX)
        stream: Iterator[Value] = (fields[index] for index in itertools.count())

        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, Parameter):
                return leaf
            if leaf.is_pointer:
                return Pointer.at_address(starts[next(stream)] + next(stream), leaf.element)
            return next(stream).view(F64) if leaf.element is FLOAT64 else next(stream)

        run_kernel(kernel, map_leaves(fill, form), start, stop, Pointer.at_address(scratch, BYTE))
        entry.ret(as_value(0).node)
    return [str(entry.module)]


def _lasting_name(leaf: Any) -> Any:
    """A function's repr holds its address, which the next process does not share."""
    return f"{leaf.__module__}.{leaf.__qualname__}" if callable(leaf) else leaf


def kernel_address(kernel: Kernel, form: Any) -> SupportsInt:
    """The entry point of `kernel` for jobs of this form: a job with a `Parameter` for each run-time leaf."""
    variant = f"{kernel.__module__} {map_leaves(_lasting_name, form)}"
    return jit.request(kernel.__name__, variant, functools.partial(define_entry, kernel, form))


def outlined(function: _Function) -> _Function:
    """Emit `function` once for each variant and call it, which also gives its loops all the registers."""

    def is_passed(leaf: Any) -> bool:
        return isinstance(leaf, (Value, Pointer)) or type(leaf) in (int, float)

    @functools.wraps(function)
    def call(*arguments: Any) -> None:
        nodes = []

        def describe(leaf: Any) -> Any:
            if not is_passed(leaf):
                return leaf
            nodes.append((leaf if isinstance(leaf, Pointer) else as_value(leaf)).node)
            return leaf.element if isinstance(leaf, Pointer) else str(nodes[-1].type)

        variant = function, map_leaves(describe, arguments)
        module = builder().module
        emitted = vars(module).setdefault("outlined_functions", {})
        if variant not in emitted:
            kind = ir.FunctionType(ir.VoidType(), [node.type for node in nodes])
            callee = emitted[variant] = ir.Function(module, kind, module.get_unique_name(function.__name__))
            callee.linkage = "internal"
            callee.attributes.add("noinline")
            parameters = iter(callee.args)

            def receive(leaf: Any) -> Any:
                if isinstance(leaf, Pointer):
                    return Pointer(next(parameters), leaf.element)
                return Value(next(parameters)) if is_passed(leaf) else leaf

            with tracing(ir.IRBuilder(callee.append_basic_block("entry"))):
                function(*map_leaves(receive, arguments))
                builder().ret_void()
        builder().call(emitted[variant], nodes)

    return cast("_Function", call)
