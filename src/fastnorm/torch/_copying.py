"""A copy of a model in which nothing leads back to the original.

`deepcopy` shares functions, so a lambda or a hook that closes over the model would go on running, and changing, it.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterable
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn

_Model = TypeVar("_Model", bound=nn.Module)


class _Globals(dict[str, Any]):
    """A module's globals, with a few names bound to something else."""

    def __init__(self, shared: dict[str, Any], own: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in shared.items() if name.startswith("__")} | own)
        self._shared = shared

    def __missing__(self, name: str) -> Any:
        return self._shared[name]


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _global_parts(function: FunctionType) -> dict[str, Any]:
    """In a script, a lambda finds the model among the globals."""
    named = {name: function.__globals__.get(name) for name in _names(function.__code__)}
    return {name: value for name, value in named.items() if isinstance(value, (nn.Module, Tensor))}


def _referents(thing: Any) -> Iterable[Any]:
    match thing:
        case FunctionType():
            defaults = thing.__defaults__, thing.__kwdefaults__
            return thing.__closure__, *defaults, vars(thing), *_global_parts(thing).values()
        case CellType():
            with contextlib.suppress(ValueError):  # it is empty
                return [thing.cell_contents]
        case MethodType():
            return thing.__self__, thing.__func__
        case BuiltinMethodType():
            return [thing.__self__]
        case functools.partial():
            return thing.func, thing.args, thing.keywords
        case weakref.ref():
            return [thing()]
        case dict():
            return list(thing.values())
        case list() | tuple() | set() | frozenset():
            return thing
        case _ if not isinstance(thing, (type, ModuleType)):
            return list(getattr(thing, "__dict__", {}).values())
    return ()


class _Rebinder:
    """Goes through what `deepcopy` made, and replaces each function that leads to the original by one of its own."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo, self._parts = memo, set(memo)
        self._done = {id(memo)}  # under that key, `deepcopy` keeps the originals alive
        self._rebound: dict[int, tuple[Any, Any]] = {}

    def run(self) -> None:
        while pending := self._memo.keys() - self._done:
            self._done |= pending
            for key in pending:
                self._mend(self._memo[key])

    def _mend(self, copied: Any) -> None:
        if isinstance(copied, functools.partial):
            self._mend(copied.keywords)
            state = self._own(copied.func), self._own(copied.args), copied.keywords, vars(copied)
            copied.__setstate__(state)  # type: ignore[attr-defined]
        elif isinstance(copied, (list, dict)):
            for key, value in list(copied.items() if isinstance(copied, dict) else enumerate(copied)):
                if (own := self._own(value)) is not value:
                    copied[key] = own
        if type(getattr(copied, "__dict__", None)) is dict and not isinstance(copied, MethodType):
            self._mend(vars(copied))

    def _leads_to_the_original(self, start: Any) -> bool:
        seen, pending = {}, [start]
        while pending:
            if id(thing := pending.pop()) in self._parts:
                return True
            if id(thing) not in seen:
                seen[id(thing)] = thing
                pending += _referents(thing)
        return False

    def _own(self, thing: Any) -> Any:
        """What the copy should hold in place of something that `deepcopy` may have shared."""
        if id(thing) in self._rebound:
            return self._rebound[id(thing)][1]
        if type(thing) is tuple:
            items = tuple(map(self._own, thing))
            return thing if all(new is old for new, old in zip(items, thing, strict=True)) else items
        if isinstance(thing, MethodType):
            function = self._own(thing.__func__)
            return thing if function is thing.__func__ else MethodType(function, thing.__self__)
        if isinstance(thing, BuiltinMethodType) and id(thing.__self__) in self._parts:
            return getattr(self._memo[id(thing.__self__)], thing.__name__)
        if type(thing) is weakref.ref and id(thing()) in self._parts:
            return weakref.ref(self._memo[id(thing())])
        if isinstance(thing, FunctionType) and self._leads_to_the_original(thing):
            return self._own_function(thing)
        return thing

    def _captured(self, thing: Any) -> Any:
        """What has nothing of the model in it stays shared, such as a list in which a hook collects results."""
        return self._own(copy.deepcopy(thing, self._memo)) if self._leads_to_the_original(thing) else thing

    def _own_function(self, function: FunctionType) -> FunctionType:
        cells = function.__closure__ or ()
        fresh = [cell for cell in cells if id(cell) not in self._rebound and self._leads_to_the_original(cell)]
        self._rebound |= {id(cell): (cell, CellType()) for cell in fresh}
        parts = {
            name: self._memo[id(part)] for name, part in _global_parts(function).items() if id(part) in self._parts
        }
        scope = _Globals(function.__globals__, parts) if parts else function.__globals__
        own = FunctionType(function.__code__, scope, closure=tuple(map(self._own, cells)))
        self._rebound[id(function)] = function, own  # before its cells are filled, since one may hold the function
        for cell in fresh:
            self._own(cell).cell_contents = self._captured(cell.cell_contents)
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(own, name, getattr(function, name))
        own.__defaults__ = tuple(map(self._captured, function.__defaults__ or ()))
        own.__kwdefaults__ = {name: self._captured(each) for name, each in (function.__kwdefaults__ or {}).items()}
        vars(own).update({name: self._captured(each) for name, each in vars(function).items()})
        return own


def independent_copy(model: _Model) -> _Model:
    # `deepcopy` refuses the results of autograd that ``weight_norm`` and pruning leave, and lazy buffers.
    held = (each for module in model.modules() for each in vars(module).values() if isinstance(each, Tensor))
    memo: dict[int, Any] = {id(each): each.detach().clone() for each in held if not each.is_leaf}
    for buffer in filter(nn.parameter.is_lazy, model.buffers()):
        memo[id(buffer)] = nn.UninitializedBuffer(device=buffer.device, dtype=buffer.dtype)  # type: ignore[call-arg]
    twin = copy.deepcopy(model, memo)
    _Rebinder(memo).run()
    return twin
