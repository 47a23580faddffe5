"""Whether some of Python's objects still hold the very things that they held, at a few nanoseconds for each."""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types

from fastnorm._runtime import objects
from fastnorm._runtime.machine import WORD, c_function, stack_words, words
from fastnorm._runtime.native import native
from fastnorm._runtime.objects import field

_next_entry = c_function("PyDict_Next", 4, types.int32)
_entry = c_function("PyDict_GetItem", 2)
_attributes = c_function("PyObject_GenericGetDict", 2)
_list_item = c_function("PyList_GetItem", 2)
_compare = c_function("memcmp", 3, types.int32)
_cursor = stack_words(3)
_LENGTH = object.__basicsize__  # of a tuple, a list, a dict and bytes
_ITEMS = tuple.__basicsize__


@native
def _dicts_hold(pairs: int) -> bool:
    items, cursor = words(pairs + _ITEMS), _cursor()
    for index in range(0, field(pairs, _LENGTH), 2):
        table, kept = items[index], words(items[index + 1] + _ITEMS)
        count = field(items[index + 1], _LENGTH)
        if 2 * field(table, _LENGTH) != count:
            return False
        words(cursor)[0] = 0
        for place in range(0, count, 2):
            _next_entry(table, cursor, cursor + WORD, cursor + 2 * WORD)
            if words(cursor)[1] != kept[place] or words(cursor)[2] != kept[place + 1]:
                return False
    return True


@native
def _lists_hold(pairs: int) -> bool:
    items = words(pairs + _ITEMS)
    for index in range(0, field(pairs, _LENGTH), 2):
        count = field(items[index + 1], _LENGTH)
        if field(items[index], _LENGTH) != count:
            return False
        for place in range(count):
            if _list_item(items[index], place) != words(items[index + 1] + _ITEMS)[place]:
                return False
    return True


def _unchanged(known: int, arguments: int, count: int) -> int:
    given = words(arguments)
    holds = _dicts_hold(given[0]) and _lists_hold(given[1])
    items = words(given[2] + _ITEMS)
    for index in range(0, field(given[2], _LENGTH), 3):
        holds = holds and _entry(items[index], items[index + 1]) == items[index + 2]
    items = words(given[3] + _ITEMS)
    for index in range(0, field(given[3], _LENGTH), 3):
        holds = holds and field(items[index], objects.TYPE) == items[index + 1]
        if holds:
            attributes = _attributes(items[index], 0)
            objects.drop(attributes)
            holds = attributes == items[index + 2]
    items = words(given[4] + _ITEMS)
    for index in range(0, field(given[4], _LENGTH), 2):
        kept = items[index + 1]
        holds = holds and not _compare(
            field(items[index], objects.DATA), objects.bytes_data(kept), field(kept, _LENGTH)
        )
    return int(objects.new_bool(int(holds)))


@functools.cache
def checker() -> Callable[..., Any]:
    """Return `unchanged(dicts, lists, entries, instances, arrays)`. Each is a flat tuple of these, one after another:

    - A dict, and a tuple of its keys and values in turn.
    - A list, and a tuple of its items.
    - A dict, a key and its value.
    - An object, its class and its ``__dict__``.
    - A contiguous array, and its bytes.
    """
    return objects.built_in(_unchanged)


def _are_same(known: int, arguments: int, count: int) -> int:
    pairs, differs = words(field(words(arguments)[0], objects.DATA)), 0
    for index in range(field(field(words(arguments)[0], objects.SHAPE), 0)):
        differs |= words(pairs[2 * index])[0] ^ pairs[2 * index + 1]
    return int(objects.new_bool(int(differs == 0)))


@functools.cache
def _comparer() -> Callable[..., Any]:
    return objects.built_in(_are_same)


class Untouched:
    """A quick proof that nothing has written to some dicts, nor to the words at these offsets in some objects.

    Between two steps of a model the caches are cold, and these loads do not wait for each other. Python keeps a version
    in each dict only until 3.12: later, this proves nothing.
    """

    def __init__(
        self, dicts: Sequence[dict[Any, Any]], things: Sequence[Any] = (), offsets: Sequence[int] = ()
    ) -> None:
        places = [id(table) + _LENGTH + WORD for table in dicts] + [id(x) + at for x in things for at in offsets]
        self._alive, self._are_same = (dicts, things), _comparer()
        self._pairs = np.array([(at, ctypes.c_ssize_t.from_address(at).value) for at in places], np.intp)

    def __bool__(self) -> bool:
        return sys.version_info < (3, 13) and self._are_same(self._pairs)
