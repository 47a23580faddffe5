"""The objects from which a trace may have read a value, which its graph then holds as a constant."""

import functools
import numbers
from collections.abc import Iterable
from types import EllipsisType, MethodType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastnorm.torch._purity import UntraceableError, is_code

_IMMUTABLE = (
    *(NoneType, EllipsisType, numbers.Number, np.generic, str, bytes, range, slice, functools.partial),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo),
)
_CONTAINERS = tuple, frozenset, list, set, dict


def can_change_unseen(thing: Any) -> bool:
    """As an array, an iterator or a generator of random numbers can."""
    is_readable = isinstance(thing, (*_IMMUTABLE, *_CONTAINERS)) or is_code(thing) or hasattr(thing, "__dict__")
    return isinstance(thing, Tensor) or not is_readable


class Settings:
    """Lists, dicts, sets and the attributes of objects and classes, as far as the attribute `names` lead."""

    def __init__(self, names: set[str], ignored: Iterable[Any]) -> None:
        self.tables: list[Any] = []  # the graph is true while each equals a copy made now
        self.has_containers = False
        self._names, self._seen = names, set(map(id, ignored))

    def add(self, thing: Any) -> None:
        if id(thing) in self._seen or isinstance(thing, _IMMUTABLE):
            return
        self._seen.add(id(thing))
        if isinstance(thing, type):
            self._add_class(thing)
        elif isinstance(thing, MethodType):
            self.add(thing.__self__)
        elif isinstance(thing, _CONTAINERS):
            self._add_container(thing)
        elif not is_code(thing):
            if isinstance(thing, nn.Module) or can_change_unseen(thing):
                raise UntraceableError(f"it reads a {type(thing).__name__}, which could change unseen")
            self.tables.append(vars(thing))
            self.add_attributes(thing)

    def add_attributes(self, owner: Any) -> None:
        self.add(type(owner))
        for name in self._names & vars(owner).keys():
            self.add(vars(owner)[name])

    def _add_container(self, container: Any) -> None:
        if not isinstance(container, (tuple, frozenset)):
            self.tables.append(container)
            self.has_containers = True
        for each in container.values() if isinstance(container, dict) else container:
            self.add(each)

    def _add_class(self, kind: type) -> None:
        for table in map(vars, kind.__mro__):
            values = [table[name] for name in self._names & table.keys() if not hasattr(table[name], "__get__")]
            if values := [each for each in values if not is_code(each)]:
                self.tables.append(table)
            for each in values:
                self.add(each)
