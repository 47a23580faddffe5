"""The one road from a public call to its kernels: plan once for each layout, then run the cached plan.

A planner checks its arguments and writes a `Plan`. It sees types, layouts and options but no data, and those are the
cache's key, so a call that finds a plan needs no check of its own.
"""

import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnorm._plan import arguments
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan
from fastnorm._plan.roles import Role, role_of
from fastnorm._runtime import program
from fastnorm._runtime.program import FIRST_ARRAY_BASE, built_ins
from fastnorm._runtime.threads import caller, grow_workspace, thread_limit
from fastnorm._simd.element import ELEMENTS

_CACHE_BYTES = 16 << 20  # room for the tables of a wide 3-D network
_BYTES_PER_ENTRY = 8192  # more than a key and its objects take, so that a few thousand small plans fill it


@dataclass(frozen=True, slots=True)
class _Compiled:
    code: np.ndarray
    workspace_bytes: int
    fresh: list[tuple[tuple[int, ...], np.dtype]]
    pick: Callable[[Sequence[Any]], Any]  # the results, from the call's arrays and the fresh ones
    is_simple: bool  # it returns one fresh array and nothing else


class _Cache(dict[Any, _Compiled]):
    """Emptied when full: unlike an eviction order, that costs a hit nothing and needs no lock."""

    nbytes = 0

    def add(self, key: Any, compiled: _Compiled) -> None:
        self.nbytes += compiled.code.nbytes + _BYTES_PER_ENTRY
        if self.nbytes > _CACHE_BYTES:
            self.clear()
            self.nbytes = compiled.code.nbytes
        self[key] = compiled


plans = _Cache()


def operation(planner: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `planner(plan, *operands, **options)` into `run(options, *arrays)`.

    Each operand is annotated with one of the `roles`. The planner returns what the call should: an operand, or a tuple
    of operands and Nones.
    """
    signature = _Signature(planner)
    find, empty = plans.get, np.empty

    def run(options: tuple[Any, ...], *arrays: Any) -> Any:
        try:
            compiled = find((planner, options, built_ins.describe(arrays), thread_limit()))
        except TypeError:  # an unhashable option
            compiled = None
        if compiled is None:
            return signature.convert_and_run(options, arrays)
        workspace = caller.workspace
        if compiled.is_simple and len(workspace) >= compiled.workspace_bytes:
            shape, dtype = compiled.fresh[0]
            result = empty(shape, dtype)
            built_ins.execute(compiled.code, workspace, arrays + (result,))  # noqa: RUF005 (unpacking is slower)
            return result
        everything = _execute(compiled, arrays)
        return signature.run_apart(options, arrays) if everything is None else compiled.pick(everything)

    return run


def _execute(compiled: _Compiled, arrays: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The call's arrays and the fresh ones; None, with nothing written, if an `out` overlaps another array."""
    workspace = caller.workspace
    if len(workspace) < compiled.workspace_bytes:
        workspace = grow_workspace(compiled.workspace_bytes)
    everything = (*arrays, *itertools.starmap(np.empty, compiled.fresh))
    return everything if built_ins.execute(compiled.code, workspace, everything) else None


class _Signature:
    """The slow road of an operation: conversion, planning and overlap."""

    def __init__(self, planner: Callable[..., Any]) -> None:
        parameters = list(inspect.signature(planner).parameters.values())[1:]
        self._planner = planner
        self._arrays = [
            (parameter.name, role_of(parameter)) for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY
        ]
        self._options = [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
        self._outs = [index for index, (_, role) in enumerate(self._arrays) if role.is_written]
        if len(self._arrays) > program.MAX_ARRAYS:
            raise TypeError(
                f"{planner.__name__} takes {len(self._arrays)} arrays, expected at most {program.MAX_ARRAYS}"
            )

    def _convert(self, parameter: tuple[str, Role], thing: Any) -> Any:
        name, role = parameter
        return None if thing is None and role.is_optional else role.convert(name, thing)

    def convert_and_run(self, options: tuple[Any, ...], given: tuple[Any, ...]) -> Any:
        arrays = tuple(map(self._convert, self._arrays, given))
        outs = [arrays[index] for index in self._outs]
        if not all(out is None or (out.dtype.isnative and arguments.has_whole_strides(out)) for out in outs):
            return self.run_apart(options, given)
        compiled = self._find_or_plan(options, arrays)
        everything = _execute(compiled, arrays)
        if everything is None:
            return self.run_apart(options, given)
        return compiled.pick((*given, *everything[len(given) :]))

    def run_apart(self, options: tuple[Any, ...], given: tuple[Any, ...]) -> Any:
        """Compute into new arrays, then copy those into each `out`."""
        arrays = list(map(self._convert, self._arrays, given))
        for index in self._outs:
            if (out := arrays[index]) is not None:
                arrays[index] = np.empty(out.shape, out.dtype if out.dtype.isnative else out.dtype.newbyteorder("="))
        compiled = self._find_or_plan(options, tuple(arrays))
        everything = _execute(compiled, tuple(arrays))
        assert everything is not None
        results = compiled.pick(everything)
        for index in self._outs:
            if any(
                arrays[index] is result is not None for result in (results if type(results) is tuple else [results])
            ):
                np.copyto(given[index], everything[index])
        return compiled.pick((*given, *everything[len(given) :]))

    def _find_or_plan(self, options: tuple[Any, ...], arrays: tuple[Any, ...]) -> _Compiled:
        program.load()
        threads = thread_limit()
        key = self._planner, options, built_ins.describe(arrays), threads
        try:
            compiled = plans.get(key)
        except TypeError:
            return self._plan(options, arrays, threads)
        if compiled is None:
            compiled = self._plan(options, arrays, threads)
            plans.add(key, compiled)
        return compiled

    def _plan(self, options: tuple[Any, ...], arrays: tuple[Any, ...], threads: int) -> _Compiled:
        operands = [_operand(FIRST_ARRAY_BASE + index, array) for index, array in enumerate(arrays)]
        plan = Plan(len(arrays), threads)
        returned = self._planner(plan, *operands, **dict(zip(self._options, options, strict=True)))
        for finish in plan.deferred:
            finish()
        outs = [operand for index, operand in enumerate(operands) if index in self._outs and operand and operand.size]
        guards = [
            (out.base, *out.extent, other.base, *other.extent, (out.base, other.base) in plan.in_place)
            for out in outs
            for other in operands
            if other and other.size and other is not out
        ]
        code, workspace_bytes = plan.assemble(guards)
        is_simple = type(returned) is Operand and len(plan.fresh) == 1 and not guards
        return _Compiled(code, workspace_bytes, plan.fresh, _picker(returned), is_simple)


def _operand(base: int, array: np.ndarray | None) -> Operand | None:
    if array is None:
        return None
    return Operand(base, ELEMENTS[array.dtype], array.shape, tuple([s // array.itemsize for s in array.strides]))


def _picker(returned: Operand | tuple[Operand | None, ...]) -> Callable[[Sequence[Any]], Any]:
    results = returned if isinstance(returned, tuple) else (returned,)
    pick = operator.itemgetter(*(-1 if result is None else result.base - FIRST_ARRAY_BASE for result in results))
    return pick if all(results) else lambda everything: pick((*everything, None))
