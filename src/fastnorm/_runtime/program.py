"""The border between Python and the kernels: built-in functions that read NumPy's array headers directly.

A Numba dispatcher would spend longer on typing and unboxing its arguments than a small kernel runs, and has no
16-bit floats. Here one call allocates the results and runs a whole program: a list of words, made by a planner.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastnorm._runtime import jit, objects, pool, replay
from fastnorm._runtime.board import BOARD_BYTES, LAUNCH_WORDS, RECORD_BYTES
from fastnorm._runtime.launch import launch
from fastnorm._runtime.machine import WORD, call, halves, stack_words, words
from fastnorm._runtime.native import native
from fastnorm._runtime.objects import field, tuple_item, tuple_size


class Header(NamedTuple):
    """A program's first words. Then come the tables that jobs point into, the guards, the results and the launches."""

    workspace_bytes: int
    shared_bytes: int  # of the workspace, between the board and the threads' scratch. The bases follow that
    bases_at: int
    status: int  # the base of a word that stops the program once a launch has set it
    pool: int
    openmp: int  # 0, or the team to borrow
    array_constructor: int
    table_words: int
    guards: int
    results: int
    is_tuple: int  # of what the call returns
    launches: int


WORKSPACE_BYTES, SHARED_BYTES, BASES_AT, STATUS, POOL, OPENMP, CONSTRUCTOR, TABLE_WORDS = range(8)
GUARDS, RESULTS, IS_TUPLE, LAUNCHES = range(8, len(Header._fields))
_HEADER_BYTES = len(Header._fields) * WORD
# A guard: two arrays, each as (base, first byte, end byte), that must lie apart unless they may coincide.
_GUARD_BYTES = 7 * WORD
# A result: its base, the address of its dtype if it is to be allocated, and its axes, whose sizes and strides follow.
_BASE, _DTYPE, _NDIM, _SIZES = range(4)
# Jobs name memory as a base and an offset. The call's arguments follow these, and then the new results.
NULL_BASE, TABLES_BASE, WORKSPACE_BASE, FIRST_ARRAY_BASE = range(4)

MAX_ARRAYS, _MAX_NDIM = 16, 64  # of the arguments that can be described
SIZES_CODE = -1  # describes a tuple of sizes, in place of an array's type

_description_space = stack_words(MAX_ARRAYS * (2 + 2 * _MAX_NDIM))
_one_word = stack_words(1)


@native
def _describe_array(array: int, out: int) -> int:
    text, ndim = words(out), halves(array + objects.NDIM)[0]
    text[0] = field(field(array, objects.DTYPE), objects.TYPE_CODES)
    text[1] = ndim | halves(array + objects.FLAGS)[0] & objects.WRITEABLE
    for axis in range(ndim):
        text[2 + 2 * axis] = words(field(array, objects.SHAPE))[axis]
        text[3 + 2 * axis] = words(field(array, objects.STRIDES))[axis]
    return int(2 + 2 * ndim)


@native
def _describe_sizes(sizes: int, int_type: int, out: int) -> int:
    """0 unless all are ints that a size can be."""
    text, ndim = words(out), tuple_size(sizes)
    if ndim > _MAX_NDIM:
        return 0
    text[0], text[1] = SIZES_CODE, ndim
    for axis in range(ndim):
        size = tuple_item(sizes, axis)
        text[2 + axis] = objects.as_bounded_integer(size, _one_word()) if field(size, objects.TYPE) == int_type else -1
        if text[2 + axis] < 0:
            return 0
    return int(2 + ndim)


def _describe(known: int, arguments: int, count: int) -> int:
    """describe(arrays): bytes that spell each type and layout; False unless all are plain arrays, shapes or None."""
    arrays, none, ndarray = words(arguments)[0], tuple_item(known, objects.NONE), tuple_item(known, objects.NDARRAY)
    start = end = _description_space()
    for index in range(tuple_size(arrays)):
        array, length = tuple_item(arrays, index), 0
        if array == none:
            words(end)[0], length = 0, 1
        elif field(array, objects.TYPE) == ndarray:
            length = _describe_array(array, end)
        elif field(array, objects.TYPE) == tuple_item(known, objects.TUPLE):
            length = _describe_sizes(array, tuple_item(known, objects.INT), end)
        if length == 0:
            return int(objects.new_bool(0))
        end += length * WORD
    return int(objects.new_bytes(start, end - start))


@native
def _collide(guard: int, bases: int) -> bool:
    rule = words(guard)
    one, other = words(bases)[rule[0]], words(bases)[rule[3]]
    return bool(one + rule[1] < other + rule[5] and other + rule[4] < one + rule[2] and not (rule[6] and one == other))


@native
def _result(known: int, constructor: int, at: int, arrays: int, bases: int) -> int:
    """A new reference, or 0 with the error set."""
    base, dtype = words(at)[_BASE], words(at)[_DTYPE]
    if not dtype:
        given = tuple_item(arrays, base - FIRST_ARRAY_BASE) if base else tuple_item(known, objects.NONE)
        objects.hold(given)
        return int(given)
    objects.hold(dtype)
    ndim, sizes = words(at)[_NDIM], at + _SIZES * WORD
    array = call(constructor, tuple_item(known, objects.NDARRAY), dtype, ndim, sizes, sizes + ndim * WORD, 0, 0, 0)
    if array:
        words(bases)[base] = field(array, objects.DATA)
    return int(array)


def _execute(known: int, arguments: int, count: int) -> int:
    """execute(program, workspace, arrays[, observer]): the results. The observer is called after each launch.

    Or, with nothing written: False if a guard fails, and True if the workspace is too small.
    """
    program, workspace, arrays = objects.bytes_data(words(arguments)[0]), words(arguments)[1], words(arguments)[2]
    header, ndarray = words(program), tuple_item(known, objects.NDARRAY)
    if field(field(workspace, objects.SHAPE), 0) < header[WORKSPACE_BYTES]:
        return int(objects.new_bool(1))
    board = (field(workspace, objects.DATA) + RECORD_BYTES - 1) & -RECORD_BYTES
    shared, tables = board + BOARD_BYTES, program + _HEADER_BYTES
    bases = shared + header[BASES_AT]
    words(bases)[NULL_BASE], words(bases)[TABLES_BASE], words(bases)[WORKSPACE_BASE] = 0, tables, shared
    for index in range(tuple_size(arrays)):
        array = tuple_item(arrays, index)
        words(bases)[FIRST_ARRAY_BASE + index] = (
            field(array, objects.DATA) if field(array, objects.TYPE) == ndarray else 0
        )

    at = tables + header[TABLE_WORDS] * WORD
    for _ in range(header[GUARDS]):
        if _collide(at, bases):
            return int(objects.new_bool(0))
        at += _GUARD_BYTES

    returned = objects.new_tuple(header[RESULTS]) if header[IS_TUPLE] else 0
    if header[IS_TUPLE] and not returned:
        return 0
    for index in range(header[RESULTS]):
        result = _result(known, header[CONSTRUCTOR], at, arrays, bases)
        if not result:
            objects.drop(returned)
            return 0
        if header[IS_TUPLE]:
            objects.set_tuple_item(returned, index, result)
        else:
            returned = result
        at += (_SIZES + 2 * words(at)[_NDIM]) * WORD

    observer = objects.as_integer(words(arguments)[3]) if count > 3 else 0
    thread_state = objects.release_gil()
    for _ in range(header[LAUNCHES]):
        launch(header[POOL], header[OPENMP], board, at, bases, shared + header[SHARED_BYTES])
        if observer:
            call(observer, at)
        at += words(at)[LAUNCH_WORDS] * WORD
        if words(words(bases)[header[STATUS]])[0]:
            break
    objects.take_gil(thread_state)
    return int(returned)


def workspace_bytes(program: bytes) -> int:
    return memoryview(program).cast("q")[WORKSPACE_BYTES]


class _BuiltIns:
    """Until `load` runs, which importing must not do, nothing is described and so no program is found."""

    describe: Callable[[tuple[Any, ...]], Any]
    replay: Callable[[bytes, int, bytes], Any]
    execute: Callable[[bytes, np.ndarray, tuple[Any, ...]], Any]

    def __init__(self) -> None:
        self.describe = lambda arrays: False


built_ins = _BuiltIns()


@functools.cache
def load() -> int:
    """Compile or load the built-ins, and return the pool's address."""
    for function in _execute, replay.replay, _describe:
        jit.request_native(function)
    address = pool.address()
    built_ins.execute, built_ins.replay = objects.built_in(_execute), objects.built_in(replay.replay)
    built_ins.describe = objects.built_in(_describe)
    return address
