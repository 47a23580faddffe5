"""A call's arguments, taken apart, and the way to build its result and repeat its changes to them."""

import abc
import collections
import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastnorm._graph.ir import RefusalError, require
from fastnorm.torch._capture.provenance import is_library
from fastnorm.torch._capture.sizes import Int

_ATOMS = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size, type(...), type, abc.ABCMeta}
_DEEPEST = 12
_IS_HEAP_TYPE = 1 << 9
_CACHES = "transformers.cache_utils"  # whose counters and tensors grow from call to call


def _built_in_base(kind: type) -> Any:
    return next(each for each in kind.__mro__ if not each.__flags__ & _IS_HEAP_TYPE)


def _has_plain_state(thing: Any) -> bool:
    """Whether its items and its attributes are all that it is."""
    kind = type(thing)
    is_made_in_python = _built_in_base(kind) in (object, dict, collections.OrderedDict)
    is_data = is_made_in_python and hasattr(thing, "__dict__") and not isinstance(thing, (nn.Module, Tensor, enum.Enum))
    return is_data and (is_library(kind.__module__) or kind is collections.OrderedDict)


_plain_kinds: dict[type, bool] = {}


class _Form:
    """Of the attributes of some layers, end to end. Its identity is part of a key."""

    def __init__(self, names: Sequence[Sequence[str]], kinds: Sequence[type]) -> None:
        self.is_tensor, self.is_leaf = [kind is Tensor for kind in kinds], [kind in (Tensor, int) for kind in kinds]
        self.is_atom, self.tensors = [not each for each in self.is_leaf], sum(self.is_tensor)
        leaves = [*itertools.compress(((at, name) for at, own in enumerate(names) for name in own), self.is_leaf)]
        self.layers, self.names = [at for at, _ in leaves], [name for _, name in leaves]


@functools.lru_cache(maxsize=256)
def _form_of_layers(classes: tuple[type, ...], names: tuple[Any, ...], kinds: tuple[type, ...]) -> _Form | None:
    return _Form(names, kinds) if set(kinds) <= {Tensor, *_ATOMS} else None


class Arguments:
    """Calls with equal keys differ only in their `leaves`, which are tensors and the counters of caches."""

    __slots__ = ("_places", "args", "cached", "holders", "key", "kwargs", "leaves")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], symbolic_ints: bool) -> None:
        self.args, self.kwargs = args, kwargs
        self.key: list[Any] = [len(args), *kwargs]
        self.leaves: list[Any] = []
        self.holders: list[Any] = []  # the lists, dicts and objects, which the call may change
        self.cached: list[tuple[dict[str, Any], str, int]] = []  # where a cache holds each of its leaves
        self._places: dict[int, int] = {}
        self._add((*args, *kwargs.values()), 0, symbolic_ints)

    def _add(self, things: Any, depth: int, symbolic_ints: bool = False, cache: dict[str, Any] | None = None) -> None:
        """Written out in one piece, since each step of decoding passes through here for every layer."""
        key, leaves, places = self.key, self.leaves, self._places
        for name, thing in cache.items() if cache else enumerate(things):
            kind = type(thing)
            if kind in _ATOMS and (kind is not int or not (cache or symbolic_ints)):
                key += kind, repr(thing) if kind is float else thing
            elif kind is not int and id(thing) in places:
                key.append((places[id(thing)],))
            elif kind is Tensor or kind is int or kind is nn.Parameter:
                key.append(kind)
                if cache:
                    self.cached.append((cache, name, len(leaves)))  # type: ignore[arg-type]
                places[id(thing)] = len(key)
                leaves.append(thing)
            else:
                key.append(kind)
                self._add_container(thing, kind, depth + 1)

    def _add_container(self, thing: Any, kind: type, depth: int) -> None:
        if kind not in _plain_kinds:
            _plain_kinds[kind] = kind in (list, dict) or issubclass(kind, tuple) or _has_plain_state(thing)
        if not _plain_kinds[kind] or depth > _DEEPEST:
            raise RefusalError(f"it is given a {kind.__name__}")
        if isinstance(thing, (tuple, list)):
            self.key.append(len(thing))
            if kind is list:
                self._hold(thing)
            return None if self._add_layers(thing) else self._add(thing, depth)
        self._hold(thing)
        if isinstance(thing, dict):
            self.key.append(tuple(thing))
            self._add(dict.values(thing), depth)
        if kind is not dict:
            self.key.append(tuple(own := vars(thing)))
            self._add(own.values(), depth, cache=own if kind.__module__ == _CACHES else None)
        return None

    def _add_layers(self, layers: Any) -> bool:
        """The same for all of a cache's layers at once, if they hold only atoms and tensors of their own."""
        classes = tuple(map(type, layers))
        if not layers or any(kind.__module__ != _CACHES for kind in set(classes)):
            return False
        tables: list[Any] = [*map(vars, layers)]
        values = [*itertools.chain.from_iterable(map(dict.values, tables))]
        form = _form_of_layers(classes, tuple(map(tuple, tables)), tuple(map(type, values)))
        if form is None:
            return False
        own = {*map(id, layers), *map(id, itertools.compress(values, form.is_tensor))}
        if len(own) != len(layers) + form.tensors or not own.isdisjoint(self._places):
            return False
        self._places |= zip(
            map(id, itertools.chain(layers, itertools.compress(values, form.is_tensor))),
            itertools.count(-len(self._places) - len(own)),
        )
        self.key += form, *itertools.compress(values, form.is_atom)
        self.cached += zip(map(tables.__getitem__, form.layers), form.names, itertools.count(len(self.leaves)))
        self.leaves += itertools.compress(values, form.is_leaf)
        self.holders += layers
        return True

    def _hold(self, thing: Any) -> None:
        self._places[id(thing)] = len(self.key)
        self.holders.append(thing)


def _contents(thing: Any) -> tuple[Any, Any]:
    """Copies of its items and of its attributes."""
    items = list(thing) if isinstance(thing, list) else dict(thing.items()) if isinstance(thing, dict) else None
    return items, dict(vars(thing)) if hasattr(thing, "__dict__") else None


def _fill(thing: Any, items: Any, attributes: Any) -> None:
    """Past a subclass's own methods, which have had their effect."""
    if isinstance(items, list):
        thing[:] = items
    elif items is not None:
        base: Any = collections.OrderedDict if isinstance(thing, collections.OrderedDict) else dict
        base.clear(thing)
        for key, value in items.items():
            base.__setitem__(thing, key, value)
    if attributes is not None:
        vars(thing).clear()
        vars(thing).update(attributes)


def _are_same(now: Any, before: Any) -> bool:
    if isinstance(now, dict):
        return list(now) == list(before) and _are_same(list(now.values()), list(before.values()))
    return now is before or (len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True)))


class Snapshot:
    """What some holders contain now."""

    def __init__(self, holders: Sequence[Any]) -> None:
        self._kept = [(each, _contents(each)) for each in holders]

    def changed(self) -> Iterator[tuple[Any, tuple[Any, Any]]]:
        return ((each, kept) for each, kept in self._kept if not all(map(_are_same, _contents(each), kept)))

    def restore(self) -> None:
        for each, kept in list(self.changed()):
            _fill(each, *kept)


_Step = Callable[[list[Any]], Any]


class Outcome:
    """Builds what a call returned and changed. It works on a list: the leaves, the holders, and then what it adds.

    `computed` are the tensors and `Int` objects that a program has to supply. It holds them until it is sealed.
    """

    def __init__(
        self, leaves: Sequence[Any], holders: Sequence[Any], before: Snapshot, result: Any, lasting: Mapping[int, Any]
    ) -> None:
        self.computed: list[Any] = []
        self.reused: set[int] = set()  # the leaves that it hands on
        self._slots = {id(each): slot for slot, each in enumerate([*leaves, *holders])}
        self._given, self._lasting = len(leaves) + len(holders), lasting
        self._start: list[Any] = []  # after those: constants, and room for the rest
        self.computed_slots: list[int] = []
        self._steps: list[tuple[int, _Step]] = []
        self._settings: list[tuple[int, str, int]] = []
        self._alive: list[Any] = []
        self._result = self._slot(result, 0)
        for holder, kept in before.changed():
            self._add_change(holder, *kept)

    def make_view(self, tensor: Tensor, whole: Tensor, *place: Any) -> None:
        """One of `computed` is instead taken from another tensor, by `as_strided`."""
        at = self.computed_slots.index(self._slots[id(tensor)])
        slot, later, self._steps = self.computed_slots.pop(at), self._steps, []
        del self.computed[at]
        parts = [self._slot(each, 0) for each in (whole, *place)]
        self._steps += (slot, lambda slots: torch.as_strided(*[slots[each] for each in parts])), *later

    def seal(self) -> list[Any]:
        computed = self.computed
        del self._slots, self._lasting, self._alive, self.computed
        return computed

    def _new_slot(self, thing: Any, start: Any = None) -> int:
        self._alive.append(thing)
        self._start.append(start)
        return self._slots.setdefault(id(thing), self._given + len(self._start) - 1)

    def _slot(self, thing: Any, depth: int) -> int:
        require(depth <= _DEEPEST, "its result is nested too deeply")
        kind = type(thing)
        if id(thing) in self._slots:
            self.reused.add(self._slots[id(thing)])
            return self._slots[id(thing)]
        if (kind in _ATOMS and kind is not torch.Size) or id(thing) in self._lasting:
            return self._new_slot(thing, thing)
        if kind is Int or isinstance(thing, Tensor):
            self.computed.append(thing)
            self.computed_slots.append(self._new_slot(thing))
            return self.computed_slots[-1]
        if isinstance(thing, tuple):
            parts, make = [self._slot(each, depth + 1) for each in thing], getattr(kind, "_make", kind)
            step: _Step = lambda slots: make([slots[each] for each in parts])  # noqa: E731
        else:
            require(kind in (list, dict) or _has_plain_state(thing), f"it returns a {kind.__name__}")
            fill, base = self._filler(thing, depth), _built_in_base(kind)
            step = lambda slots: fill(base.__new__(kind), slots)  # noqa: E731
        self._steps.append((slot := self._new_slot(thing), step))
        return slot

    def _filler(self, thing: Any, depth: int) -> Callable[[Any, list[Any]], Any]:
        def placed(part: Any) -> Any:
            if isinstance(part, dict):
                require(all(type(key) in _ATOMS for key in part), "it returns a dict with unusual keys")
                return {key: self._slot(value, depth + 1) for key, value in part.items()}
            return part and [self._slot(each, depth + 1) for each in part]

        def taken(part: Any, slots: list[Any]) -> Any:
            if isinstance(part, dict):
                return {key: slots[slot] for key, slot in part.items()}
            return part and [slots[slot] for slot in part]

        items, attributes = map(placed, _contents(thing))

        def fill(target: Any, slots: list[Any]) -> Any:
            _fill(target, taken(items, slots), taken(attributes, slots))
            return target

        return fill

    def _add_change(self, holder: Any, items: Any, attributes: Any) -> None:
        slot = self._slots[id(holder)]
        if items is None and attributes.keys() <= vars(holder).keys():
            changed = {name: new for name, new in vars(holder).items() if attributes.get(name, self) is not new}
            self._settings += [(slot, name, self._slot(new, 0)) for name, new in changed.items()]
        else:
            fill = self._filler(holder, 0)
            self._steps.append((slot, lambda slots: fill(slots[slot], slots)))

    def build(self, arguments: Arguments, computed: Sequence[Any]) -> Any:
        slots = [*arguments.leaves, *arguments.holders, *self._start]
        for slot, value in zip(self.computed_slots, computed, strict=True):
            slots[slot] = value
        for slot, step in self._steps:
            slots[slot] = step(slots)
        for holder, name, slot in self._settings:
            slots[holder].__dict__[name] = slots[slot]
        return slots[self._result]
