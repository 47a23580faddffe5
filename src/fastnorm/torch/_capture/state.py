"""All that a recorded call may have read besides its arguments, and whether any of it has changed since."""

import functools
import gc
import itertools
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from fastnorm._graph.ir import require
from fastnorm._runtime.watching import Untouched, checker
from fastnorm.torch._capture.provenance import has_hooks, is_hidden_code, is_library

_UNREAD = {name for name in vars(nn.Module()) if name.endswith(("_hooks", "_set", "_kwargs", "_called"))}
_UNREAD -= {"_forward_hooks", "_forward_pre_hooks"}
_DEEPEST = 6  # objects and containers, from a module
_LARGEST = 4096  # items of a container: a vocabulary is no setting
_ATOMS = {type(None), bool, int, float, str}


def _flat(groups: Iterable[Iterable[Any]]) -> tuple[Any, ...]:
    return tuple(itertools.chain.from_iterable(groups))


class State:
    def __init__(self, root: Any) -> None:
        self.found: dict[int, Any] = {}  # everything that it has reached
        self.modules: set[int] = set()
        self._dicts: list[tuple[Any, tuple[Any, ...]]] = []
        self._lists: list[tuple[Any, tuple[Any, ...]]] = []
        self._sets: list[tuple[set[Any], set[Any]]] = []
        self._entries: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._instances: list[tuple[Any, type, Any]] = []
        self._of_modules: set[int] = set()
        self._root = root
        if isinstance(root, nn.Module):
            hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
            require(not root._modules or not has_hooks(*hooks), "every module has a hook")
        self._add(root, 0)
        self.seal(())

    def seal(self, arrays: Iterable[tuple[Any, bytes]]) -> None:
        self._kept = tuple(map(_flat, (self._dicts, self._lists, self._entries.values(), self._instances, arrays)))
        self._unchanged = checker()
        self._untouched: Untouched | None = None

    def holds(self) -> bool:
        dicts, lists, entries, instances, arrays = self._kept
        if not self._untouched:
            untouched = Untouched([*dicts[::2], *{id(table): table for table in entries[::3]}.values()])
            if not self._unchanged(dicts, (), entries, (), ()):
                return False
            self._untouched = untouched
        return bool(self._unchanged((), lists, (), instances, arrays)) and all(
            now == before for now, before in self._sets
        )

    def undo(self) -> None:
        """Put back what a stopped call has added to a list or a dict. A module's own tables change only by others."""
        for table, kept in self._dicts:
            if id(table) not in self._of_modules and not self._unchanged((table, kept), (), (), (), ()):
                table.clear()
                table.update(zip(kept[::2], kept[1::2], strict=True))
        for items, kept in self._lists:
            if not self._unchanged((), (items, kept), (), (), ()):
                items[:] = kept

    def _add_dict(self, table: Any) -> None:
        self._dicts.append((table, _flat(dict.items(table))))

    def _add(self, thing: Any, depth: int) -> None:
        if type(thing) in _ATOMS or id(thing) in self.found or depth > _DEEPEST:
            return None
        self.found[id(thing)], parts = thing, list[Any]()
        if isinstance(thing, nn.Module):
            return self._add_module(thing)
        if isinstance(thing, (dict, list, tuple, set)) and len(thing) <= _LARGEST:
            parts += thing.values() if isinstance(thing, dict) else thing
            if isinstance(thing, dict):
                self._add_dict(thing)
            elif isinstance(thing, list):
                self._lists.append((thing, tuple(thing)))
            elif isinstance(thing, set):
                self._sets.append((thing, set(thing)))
        if isinstance(thing, MethodType):
            parts.append(thing.__self__)
        elif isinstance(thing, functools.partial):
            parts += thing.func, thing.args, thing.keywords
        is_code = isinstance(thing, (type, ModuleType, FunctionType, MethodType, Tensor))
        if not is_code and type(getattr(thing, "__dict__", None)) is dict:
            self._add_instance(thing)
            parts += vars(thing).values()
        for part in parts:
            require(
                depth > 1 or not is_hidden_code(part), f"it holds a {type(part).__name__} that is not known to be pure"
            )
            self._add(part, depth + 1)
        return None

    def _add_instance(self, thing: Any) -> None:
        self._instances.append((thing, type(thing), vars(thing)))
        self._add_dict(vars(thing))
        for kind in type(thing).__mro__:
            if id(kind) not in self.found and kind.__module__ not in ("builtins", "abc", "collections.abc", "typing"):
                self.found[id(kind)] = kind
                (table,) = gc.get_referents(vars(kind))
                self._of_modules.add(id(table))
                self._add_dict(table)
                for value in table.values() if is_library(kind.__module__) else ():
                    if isinstance(value, (dict, list, Tensor)):
                        self._add(value, _DEEPEST)

    def _add_module(self, module: nn.Module) -> None:
        require(
            is_library(type(module).__module__), f"{type(module).__name__} is not of a library that is known to be pure"
        )
        if module is not self._root:  # whose own hooks run before and after
            require(
                not has_hooks(module._forward_hooks, module._forward_pre_hooks), f"a {type(module).__name__} has a hook"
            )
        self.modules.add(id(module))
        self._add_instance(module)
        own = vars(module)
        self._of_modules |= {
            id(own),
            *(id(own[name]) for name in own if name.startswith(("_forward_", "_param", "_buff", "_modules"))),
        }
        for name, value in own.items():
            if name not in _UNREAD:
                require(not is_hidden_code(value), f"its attribute {name!r} is not known to be pure")
                self._add(value, 0)

    def add_globals(self, functions: Mapping[CodeType, dict[str, Any]]) -> None:
        """Those that the functions name, and the members that they name of imported modules."""
        for code, own in functions.items():
            tables = [own]
            for table in tables:
                for name in table.keys() & code.co_names:
                    value = table[name]
                    self._entries[id(table), name] = table, name, value
                    if isinstance(value, ModuleType):
                        if is_library(value.__name__) and not any(vars(value) is each for each in tables):
                            tables.append(vars(value))
                    elif isinstance(value, (Mapping, Tensor)) and not name.startswith("__"):
                        self._add(value, _DEEPEST - 1)
