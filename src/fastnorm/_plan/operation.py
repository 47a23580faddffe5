"""The one road from a public call to its kernels.

A planner checks its arguments and writes a `Plan`. It sees types, layouts and options but no data, so a call that finds
its program needs no check of its own. A new shape replays the planner's recipe; only a new path runs the planner.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastnorm._plan import arguments
from fastnorm._plan.operand import Operand
from fastnorm._plan.plan import Plan
from fastnorm._plan.recipes import programs, recipes, replayed
from fastnorm._plan.roles import role_of
from fastnorm._plan.size import Trace, value_of
from fastnorm._runtime import program
from fastnorm._runtime.program import FIRST_ARRAY_BASE, built_ins
from fastnorm._runtime.threads import Team, current_team
from fastnorm._runtime.workspace import caller, grow_workspace
from fastnorm._simd.element import ELEMENTS


def operation(planner: Callable[..., Any]) -> Callable[..., Any]:
    """Turn `planner(plan, *operands, **options)` into `run(options, *arrays)`.

    Each operand is annotated with one of the `roles`. The planner returns what the call should: an operand, or a tuple
    of operands and Nones.
    """
    signature, find = _Signature(planner), programs.get

    def run(options: tuple[Any, ...], *arrays: Any) -> Any:
        team, description = current_team(), built_ins.describe(arrays)
        try:
            code = find((planner, options, team, description)) or replayed((planner, options, team), description)
        except TypeError:  # an unhashable option
            code = None
        if code is None:
            return signature.convert_and_run(options, arrays)
        results = built_ins.execute(code, caller.workspace, arrays)
        return signature.convert_and_run(options, arrays) if type(results) is bool else results

    return run


def _execute(code: bytes, arrays: tuple[Any, ...]) -> Any:
    """The results; False, with nothing written, if an `out` overlaps another array."""
    results = built_ins.execute(code, caller.workspace, arrays)
    if results is True:
        return built_ins.execute(code, grow_workspace(program.workspace_bytes(code), current_team().threads), arrays)
    return results


def _restored(results: Any, converted: Sequence[Any], given: Sequence[Any]) -> Any:
    """With each `out` as the caller passed it."""
    if type(results) is tuple:
        return tuple(_restored(result, converted, given) for result in results)
    return next((theirs for ours, theirs in zip(converted, given, strict=True) if ours is results), results)


class _Signature:
    """The slow road of an operation: conversion, planning and overlap."""

    def __init__(self, planner: Callable[..., Any]) -> None:
        parameters = list(inspect.signature(planner).parameters.values())[1:]
        self._planner = planner
        self._arrays = [(each.name, role_of(each)) for each in parameters if each.kind != each.KEYWORD_ONLY]
        self._options = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]
        self._outs = [index for index, (_, role) in enumerate(self._arrays) if role.is_written]
        if len(self._arrays) > program.MAX_ARRAYS:
            raise TypeError(
                f"{planner.__name__} takes {len(self._arrays)} arrays, expected at most {program.MAX_ARRAYS}"
            )

    def convert_and_run(self, options: tuple[Any, ...], given: tuple[Any, ...]) -> Any:
        pairs = zip(self._arrays, given, strict=True)
        arrays = tuple(
            [None if thing is None and role.is_optional else role.convert(name, thing) for (name, role), thing in pairs]
        )
        outs = [arrays[index] for index in self._outs]
        if all(out is None or (out.dtype.isnative and arguments.has_whole_strides(out)) for out in outs):
            results = _execute(self._program(options, arrays), arrays)
            if results is not False:
                return _restored(results, outs, [given[index] for index in self._outs])
        return self._run_apart(options, list(arrays), given)

    def _run_apart(self, options: tuple[Any, ...], arrays: list[Any], given: tuple[Any, ...]) -> Any:
        """Compute into new arrays, then copy those into each `out`."""
        outs = {index: out for index in self._outs if (out := arrays[index]) is not None}
        for index, out in outs.items():
            arrays[index] = np.empty(out.shape, out.dtype if out.dtype.isnative else out.dtype.newbyteorder("="))
        results = _execute(self._program(options, tuple(arrays)), tuple(arrays))
        for index, out in outs.items():
            if any(arrays[index] is result for result in (results if type(results) is tuple else [results])):
                np.copyto(out, arrays[index])
        return _restored(results, [arrays[index] for index in outs], [given[index] for index in outs])

    def _program(self, options: tuple[Any, ...], arrays: tuple[Any, ...]) -> bytes:
        """A process's first call is not described: the executor loads after its planning, while its kernels compile."""
        team, description = current_team(), built_ins.describe(arrays)
        key = self._planner, options, team
        try:
            code = programs.get((*key, description)) or replayed(key, description)
        except TypeError:
            code, description = None, False
        if code:
            return code
        # Recording makes planning several times slower, and so waits until these options meet a second shape.
        trace = Trace() if description and key in recipes else None
        words = self._plan(options, list(_operands(arrays, trace, description or b"")), team)
        code = as_program(words)
        if description:
            recipes.add(key, trace, words)
            programs.add((*key, description), code)
        return code

    def _plan(self, options: tuple[Any, ...], operands: list[Any], team: Team) -> list[int]:
        plan = Plan(len(operands), team)
        returned = self._planner(plan, *operands, **dict(zip(self._options, options, strict=True)))
        arrays = [operand for operand in operands if isinstance(operand, Operand)]
        return plan.assemble(returned, arrays, [operands[index] for index in self._outs if operands[index]])


def as_program(words: Sequence[int]) -> bytes:
    try:
        return np.array([value_of(word) for word in words], np.int64).tobytes()
    except OverflowError:
        raise MemoryError("cannot allocate the workspace for arrays of these shapes") from None


def _operands(arrays: Sequence[Any], trace: Trace | None = None, description: bytes = b"") -> Iterator[Any]:
    """What a planner sees of its arguments. A trace branches on their types and ranks, and reads their sizes."""
    spelled = enumerate(memoryview(description).cast("q"))

    def read(value: int) -> int:
        return trace.read(*next(spelled)) if trace else value

    for base, array in enumerate(arrays, FIRST_ARRAY_BASE):
        for _ in range(1 if array is None else 2):
            operator.index(read(0))
        if not isinstance(array, np.ndarray):
            yield array and tuple(map(read, array))
            continue
        axes = [(read(size), read(stride)) for size, stride in zip(array.shape, array.strides, strict=True)]
        # Converting made the strides whole elements, and a call that replays this path skips that.
        operator.index(functools.reduce(operator.or_, (stride for _, stride in axes), 0) % array.itemsize)
        strides = tuple(stride // array.itemsize for _, stride in axes)
        yield Operand(base, ELEMENTS[array.dtype], tuple(size for size, _ in axes), strides)
