"""Loops and branches of a traced kernel. Python runs each body once, to emit it; never `break` out of one."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from fastnorm._simd.value import I64, Bool, Int, Value, Var, as_value, builder, ceil_div, maximum, minimum


def _keep_rolled(back_edge: Any) -> None:
    """Kernels unroll and vectorise by hand: LLVM doing so again only costs compile time."""
    module = builder().module
    hints = [
        module.add_metadata(["llvm.loop.unroll.disable"]),
        module.add_metadata(["llvm.loop.isvectorized", ir.IntType(32)(1)]),
    ]
    loop_id = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop_id.operands = (loop_id, *hints)  # LLVM wants it to name itself
    module._metadatacache[id(loop_id)] = loop_id
    back_edge.set_metadata("llvm.loop", loop_id)


@contextlib.contextmanager
def repeat_while(condition: Callable[[], Bool]) -> Iterator[None]:
    test, body, done = (builder().append_basic_block(name) for name in ("test", "body", "done"))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(as_value(condition()).node, body, done)
    builder().position_at_end(body)
    yield
    _keep_rolled(builder().branch(test))
    builder().position_at_end(done)


def loop(start: Int, stop: Int | None = None, step: Int = 1) -> Iterator[Value]:
    """`range` at run time, with a positive step."""
    if stop is None:
        start, stop = 0, start
    index = Var(start)
    with repeat_while(lambda: index < stop):
        yield index.get()
        index.set(Value(builder().add(index.node, as_value(step).node, flags=["nsw"])))


def blocks(start: Int, stop: Int, size: Int) -> Iterator[tuple[Value, Value]]:
    """The first index and the length of each block; the last may be short."""
    for first in loop(start, stop, size):
        yield first, minimum(stop - first, size)


def even_blocks(count: Int, most: int) -> Iterator[tuple[Value, Value]]:
    """The fewest `blocks` of about one size, none over `most`."""
    return blocks(0, count, ceil_div(count, maximum(ceil_div(count, most), 1)))


@contextlib.contextmanager
def when(condition: Bool, likely: bool | None = None) -> Iterator[None]:
    with builder().if_then(as_value(condition).node, likely=likely):
        yield


def cases(condition: Bool) -> Iterator[bool]:
    """Emit the body once for True and once for False, and run the one that `condition` picks."""
    if isinstance(condition, bool):
        yield condition
        return
    with builder().if_else(condition.node) as branches:
        for outcome, branch in zip((True, False), branches, strict=True):
            with branch:
                yield outcome


def switch(value: Int, choices: Iterable[int]) -> Iterator[int]:
    """Emit the body once for each choice, and run the one that equals `value`, if any."""
    done = builder().append_basic_block("done")
    jump = builder().switch(as_value(value).node, done)
    for choice in choices:
        block = builder().append_basic_block("case")
        jump.add_case(I64(choice), block)
        builder().position_at_end(block)
        yield choice
        builder().branch(done)
    builder().position_at_end(done)


def first_true(conditions: Sequence[Bool]) -> Iterator[bool]:
    """Emit the body for each condition (True) and for none (False), and run the first that holds.

    Within each copy LLVM knows its condition, and drops the tests that repeat it: this lifts flags out of a loop.
    """
    if not conditions:
        yield False
        return
    for holds in cases(conditions[0]):
        yield from [True] if holds else first_true(conditions[1:])


class Merged:
    """Values that each branch of a choice sets, to be read after it."""

    def __init__(self) -> None:
        self._variables: list[Var] = []

    def set(self, *values: Value) -> None:
        self._variables = self._variables or [Var(value) for value in values]
        for variable, value in zip(self._variables, values, strict=True):
            variable.set(value)

    def get(self) -> list[Value]:
        return [variable.get() for variable in self._variables]
