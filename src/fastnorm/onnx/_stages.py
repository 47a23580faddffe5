"""A graph as a chain of native programs. It is one, unless a shape depends on data, or a step is not native.

A stage is traced when a call first reaches it, and then serves every call that keeps its guards.
"""

from __future__ import annotations

import collections
import math
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastnorm._graph.constant import Constant
from fastnorm._graph.ir import Graph, Node
from fastnorm._graph.memory import Arena
from fastnorm._graph.padding import compiled
from fastnorm._graph.sizes import key_of
from fastnorm._plan.size import Trace
from fastnorm._runtime.jit import planning_lock
from fastnorm._runtime.threads import Team, current_team
from fastnorm._simd.element import ELEMENTS
from fastnorm.onnx._importer import Importer
from fastnorm.onnx._loops import repeating, repeats_a_body
from fastnorm.onnx._reference import Runner, reference
from fastnorm.onnx._steps import SEED, Body, Key, Step, needed

_MOST_STAGES = 32  # for one place in the chain, beyond which the oldest is forgotten
_LARGEST = 1 << 61  # a recipe cannot compute with more, and an index that large only means "to the end"
_seeds = random.SystemRandom()


class Slot(NamedTuple):
    """A value that a stage is given."""

    key: Key
    sizes: Sequence[Hashable] | None = None  # each an int, None, or a name that equal sizes share
    by_value: bool = False  # shapes are computed from its contents


class Engine(NamedTuple):
    """What all the chains of a model share."""

    constants: Mapping[Key, Constant]
    arena: Arena
    skip_padding: bool = False


def _form(slot: Slot, value: Any) -> Hashable:
    if type(value) is not np.ndarray or value.dtype not in ELEMENTS:
        return None
    if not slot.by_value:
        return value.dtype, value.ndim
    return value.dtype, value.shape, value.dtype.kind not in "biu" and value.tobytes()


def _words(slot: Slot, value: np.ndarray) -> Sequence[int]:
    if not slot.by_value:
        return value.shape
    return (
        [max(-_LARGEST, min(int(each), _LARGEST)) for each in value.ravel().tolist()]
        if value.dtype.kind in "biu"
        else ()
    )


class _Place:
    """What is left to do of a chain: the steps that wait, and those from `position` on."""

    def __init__(
        self,
        slots: Sequence[Slot],
        constants: Mapping[Key, Constant],
        waiting: Sequence[Step],
        position: int,
    ) -> None:
        self.slots, self.constants, self.waiting, self.position = slots, constants, waiting, position
        self.stages: list[tuple[Hashable, Stage]] = []  # replaced as a whole, so that a call needs no lock

    def find(self, chain: Chain, values: Mapping[Key, Any], team: Team) -> tuple[Stage, bytes]:
        forms, words = [], list[int]()
        for slot in self.slots:
            forms.append(form := _form(slot, value := values[slot.key]))
            if form:
                words += _words(slot, value)
        key, description = tuple(forms), tuple(words)
        for own, stage in self.stages:
            if own == key and (code := stage.executable.program(description, team)):
                return stage, code
        with planning_lock:
            stage = Stage(chain, self, values)
            self.stages = [(key, stage), *self.stages[: _MOST_STAGES - 1]]
        if not (code := stage.executable.program(description, team)):
            raise ValueError("a size is too large to compute with")
        return stage, code


def _inputs(trace: Trace, graph: Graph, slots: Sequence[Slot], values: Mapping[Key, Any]) -> dict[Key, Node | None]:
    nodes: dict[Key, Node | None] = {}
    named: dict[Hashable, int] = {}
    count = 0
    for slot in slots:
        value = values[slot.key]
        if not _form(slot, value):
            nodes[slot.key] = None
            continue
        words = _words(slot, value)
        names = slot.sizes or [None] * len(words)
        sizes = []
        for place, (word, name) in enumerate(zip(words, names, strict=True), count):
            size = word if type(name) is int else trace.read(place, word)
            first = size if name is None else named.setdefault(name, size)
            sizes.append(first if first is size or first == size else size)
        count += len(words)
        if not slot.by_value:
            nodes[slot.key] = graph.input(slot.key, sizes, value.dtype)
        elif value.dtype.kind in "biu":
            nodes[slot.key] = graph.sizes(np.array(sizes, object).reshape(value.shape)).cast(value.dtype)
        else:
            nodes[slot.key] = graph.constant(value.copy())
    return nodes


class Stage:
    """A program, and then the steps that run outside it."""

    def __init__(self, chain: Chain, place: _Place, values: Mapping[Key, Any]) -> None:
        trace, graph = Trace(), Graph()
        given = _inputs(trace, graph, place.slots, values)
        importer = Importer(graph, dict(given), collections.ChainMap(place.constants, chain.engine.constants))  # type: ignore[arg-type]
        position = importer.take(place.waiting, chain.steps, place.position)

        waiting = set(importer.waiting)
        read_later = {key for step in waiting for key in step.reads}
        made_outside = [key for step, _ in importer.outside for key in step.outputs]
        live = [
            key
            for key in dict.fromkeys([*importer.values, *made_outside, *place.constants, *importer.constants.maps[0]])
            if key in read_later
            or chain.last_reads.get(key, -1) >= position
            or (type(key) is tuple and key[0] in waiting)
        ]
        is_last = not waiting and position == len(chain.steps)
        read_now = [*(key for step, _ in importer.outside for key in step.reads), *(chain.outputs if is_last else ())]
        constants = {
            key: found for key in (*live, *read_now) if importer.has(key) and (found := importer.constant(key))
        }
        nodes = {key: importer[key] for key in (*live, *read_now) if importer.has(key) and key not in constants}
        nodes |= importer.demands

        self._aliases = [(key, x.attrs["name"]) for key, x in nodes.items() if x and x.op == "input"]
        computed = {key: x for key, x in nodes.items() if x and x.op != "input" and x is not given.get(key)}
        outputs = list(dict.fromkeys(computed.values()))
        places = {node: at for at, node in enumerate(outputs)}
        self._results = [(key, places[node]) for key, node in computed.items()]
        self.executable = compiled(
            trace,
            outputs,
            chain.engine.arena,
            skip_padding=chain.engine.skip_padding and is_last and not importer.outside,
        )
        graph.forget()
        self._arguments = [node.attrs["name"] for node in self.executable.inputs]
        self.outside = [(step, reason, *_runner(step, constants, chain.engine)) for step, reason in importer.outside]
        plain_reads = [key for step, *_ in self.outside if not repeats_a_body(step) for key in step.reads]
        plain_reads += [key for step, *_ in self.outside for key in step.inputs] + list(
            chain.outputs if is_last else ()
        )
        self._constants = {key: constants[key].resident().view() for key in plain_reads if key in constants}

        slots = [
            _slot(key, nodes.get(key), key in importer.demands)
            for key in (*live, *importer.demands)
            if key not in constants
        ]
        kept = {key: constants[key] for key in live if key in constants}
        self.following = None if is_last else _Place(slots, kept, importer.waiting, position)

    def run(self, code: bytes, values: dict[Key, Any]) -> None:
        if self._results:
            results = self.executable.run(code, [np.require(values[key], None, ["C", "A"]) for key in self._arguments])
            for key, place in self._results:
                values[key] = results[place]
        for key, source in self._aliases:
            values[key] = values[source]
        values.update(self._constants)
        for step, _, run, _ in self.outside:
            values.update(zip(step.outputs, run(values), strict=False))


def _slot(key: Key, node: Node | None, is_demanded: bool) -> Slot:
    if node is None:
        return Slot(key)
    if is_demanded or node.op == "sizes":
        return Slot(key, by_value=True)
    return Slot(key, key_of(node.shape))


def _runner(step: Step, constants: Mapping[Key, Constant], engine: Engine) -> tuple[Runner, Chain | None]:
    if not repeats_a_body(step):
        return reference(step), None
    body: Body = step.attributes["body"]
    fixed = {key: constants[key] for key in step.captures.values() if key in constants}
    captured = [key for key in dict.fromkeys(step.captures.values()) if key not in fixed and key != SEED]
    chain = Chain(
        engine._replace(skip_padding=False), body.steps, list(map(Slot, [*body.inputs, *captured])), body.outputs, fixed
    )
    keys = [*body.inputs, *captured]

    def call(values: Mapping[Key, Any], inputs: Sequence[Any]) -> list[Any]:
        return chain.run(dict(zip(keys, [*inputs, *map(values.__getitem__, captured)], strict=True)))

    return repeating(step, call), chain


class Chain:
    def __init__(
        self,
        engine: Engine,
        steps: Sequence[Step],
        slots: Sequence[Slot],
        outputs: Sequence[Key],
        constants: Mapping[Key, Constant] | None = None,
    ) -> None:
        self.engine, self.steps, self.outputs = engine, needed(steps, outputs), outputs
        self.last_reads: dict[Key, float] = {key: at for at, step in enumerate(self.steps) for key in step.reads}
        self.last_reads |= dict.fromkeys(outputs, math.inf)
        self._draws = SEED in self.last_reads
        self._start = _Place([*slots, *[Slot(SEED, ())] * self._draws], constants or {}, (), 0)

    def run(self, values: dict[Key, Any]) -> list[Any]:
        """A result may be a view of a given array, or of a constant."""
        if self._draws:
            values[SEED] = np.array(_seeds.getrandbits(63), np.int64)
        place, team = self._start, current_team()
        while True:
            stage, code = place.find(self, values, team)
            stage.run(code, values)
            if stage.following is None:
                return [values[key] for key in self.outputs]
            place = stage.following
            values = {slot.key: values[slot.key] for slot in place.slots}

    def latest_stages(self) -> Iterator[Stage]:
        """Those that were traced last, with the stages of their loops."""
        place: _Place | None = self._start
        while place and place.stages:
            yield (stage := place.stages[0][1])
            for *_, inner in stage.outside:
                yield from inner.latest_stages() if inner else ()
            place = stage.following
