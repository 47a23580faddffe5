"""One call, recorded: its program, its guards, and the way to repeat it for other arguments."""

import array
import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastnorm._graph.executable import FaultError
from fastnorm._graph.ir import Graph, Node, RefusalError, require
from fastnorm._graph.memory import Arena
from fastnorm._graph.padding import compiled
from fastnorm._plan.operand import Shape, contiguous_strides
from fastnorm._plan.recipes import Recipe
from fastnorm._plan.size import Trace
from fastnorm._runtime import program
from fastnorm._runtime.program import MAX_ARRAYS, built_ins
from fastnorm._runtime.threads import current_team
from fastnorm.torch._bridge.host import arrays, empty_strided, on_torch_threads
from fastnorm.torch._bridge.routes import recording
from fastnorm.torch._capture.arguments import Arguments, Outcome, Snapshot
from fastnorm.torch._capture.growing import cramped, growth_of, reinterpret, spare_elements, with_room
from fastnorm.torch._capture.provenance import StopRecording, Witness
from fastnorm.torch._capture.recorder import Recorder
from fastnorm.torch._capture.sizes import Int
from fastnorm.torch._capture.state import State
from fastnorm.torch._capture.weights import Constants, Weights, view_of

MISS, STALE = object(), object()  # the call breaks a guard; the model has changed


class StateChangedError(RefusalError):
    """As on the first call of a model that sets itself up."""


def _described(numbers: Sequence[int], views: Sequence[np.ndarray]) -> bytes:
    parts = (built_ins.describe(tuple(views[at : at + MAX_ARRAYS])) for at in range(0, len(views), MAX_ARRAYS))
    return b"".join([array.array("q", numbers), *parts])


class _Inputs:
    """Makes the nodes of the arguments that a call turns out to read, in the order of its description."""

    def __init__(self, trace: Trace, graph: Graph, arguments: Arguments) -> None:
        self._trace, self._graph, self._count = trace, graph, 0
        self._places = {id(each): at for at, each in enumerate(arguments.leaves) if type(each) is not int}
        self._cached = {leaf for _, _, leaf in arguments.cached}
        self._earlier: dict[Shape, list[int]] = {}
        self.tensors: list[int] = []
        self.numbers = [at for at, each in enumerate(arguments.leaves) if type(each) is int]
        self.leaves = list(arguments.leaves)
        for at in self.numbers:
            self.leaves[at] = Int(self._read(self.leaves[at]))

    def _read(self, value: int) -> Any:
        self._count += 1
        return self._trace.read(self._count - 1, value)

    def node(self, tensor: Tensor) -> Node | None:
        if (leaf := self._places.get(id(tensor))) is None:
            return None
        self.tensors.append(leaf)
        view = view_of(tensor)
        kind, rank, *words = map(self._read, memoryview(built_ins.describe((view,))).cast("q"))
        sizes, strides = words[::2], [stride // view.itemsize for stride in words[1::2]]
        for fixed in kind, rank, *(sizes if type(tensor) is nn.Parameter else ()):
            operator.index(fixed)
        if leaf in self._cached and view.ndim == 4:  # its heads and their width
            sizes[1], sizes[3] = operator.index(sizes[1]), operator.index(sizes[3])
        # Equal shapes stay equal as a rule, and one object for both spares the graph a guard at each use.
        for count in min(view.ndim, 2), view.ndim:
            earlier = self._earlier.setdefault(view.shape[:count], sizes[:count])
            sizes[:count] = earlier if earlier == sizes[:count] else sizes[:count]
        if leaf in self._cached or not view.flags.c_contiguous:
            return self._graph.input(leaf, sizes, view.dtype, tuple(strides))
        for size, own, usual in zip(sizes, strides, contiguous_strides(sizes), strict=True):
            require((own == usual) | (size <= 1) | (view.size == 0), "an argument has unusual strides")
        return self._graph.input(leaf, sizes, view.dtype)


def _order_of(tensor: Tensor) -> list[int]:
    """Its axes as they lie in memory, the outermost first."""
    strides = tensor.stride()
    if 0 in strides or not tensor.numel():
        return list(range(tensor.ndim))
    return sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], tensor.shape[axis] == 1))


class Recording:
    def __init__(
        self,
        function: Callable[..., Any],
        call: tuple[tuple[Any, ...], dict[str, Any], Arguments],
        root: Any,
        constants: Constants,
        arena: Arena,
        keeps_aliases: bool = False,
        skip_padding: bool = False,
    ) -> None:
        """Make the call, and undo it. `root` leads to all that it may read. `expected` then holds its new tensors."""
        program.load()
        self._skip_padding = skip_padding
        args, kwargs, arguments = call
        trace, graph = Trace(), Graph()
        self._state, self._weights, inputs = State(root), Weights(constants), _Inputs(trace, graph, arguments)
        recorder = Recorder(graph, self._weights, inputs.node, self._state.found)
        recorder.names = {id(each): name for name, each in root.named_modules()} if isinstance(root, nn.Module) else {}
        witness, given, random_state = Witness(self._state.modules), Snapshot(arguments.holders), torch.get_rng_state()
        try:
            for cache, name, leaf in arguments.cached:
                cache[name] = inputs.leaves[leaf]
            counters = iter(inputs.leaves[at] for at in inputs.numbers if not arguments.cached)
            args = tuple(next(counters, each) if type(each) is int else each for each in args)
            before = Snapshot(arguments.holders)
            with recording, recorder, witness.watching():
                result = function(*args, **kwargs)
            if not self._state.holds():
                raise StateChangedError("it changes its own state")
            self._outcome = Outcome(inputs.leaves, arguments.holders, before, result, self._state.found)
            replaced = [leaf for cache, name, leaf in arguments.cached if cache.get(name) is not inputs.leaves[leaf]]
        except StopRecording as stop:
            raise RefusalError(str(stop)) from None
        finally:
            given.restore()
            self._state.undo()
            if recorder.draws:
                torch.set_rng_state(random_state)
        self.expected, self._outcome.computed = self._outcome.computed, []
        self.returns_one_tensor = (
            isinstance(result, Tensor) and not recorder.checks and not recorder.draws and len(self.expected) == 1
        )
        self.batch_norms = recorder.batch_norms
        self._draws, self._tensors, self._numbers = recorder.draws, inputs.tensors, inputs.numbers
        values = [None if type(each) is Int else recorder.value(each) for each in self.expected]
        roots = collections.Counter(value.root for value in values if value)
        require(not any(each.is_outside for each in roots), "it returns a view of an argument or of a weight")
        require(not keeps_aliases or max(roots.values(), default=0) <= 1, "it returns two views of one tensor")
        nodes = [value and value.read() for value in values]
        self._compile(
            trace, nodes, recorder.checks, [each for each in replaced if each not in self._outcome.reused], arena
        )
        self._state.add_globals(witness.library_code)
        self._state.seal(self._weights.compared)
        self._weights.seal()

    def _compile(
        self, trace: Trace, nodes: Sequence[Any], checks: Sequence[Node], growing: list[int], arena: Arena
    ) -> None:
        """Each result is an int, a new tensor or a grown one. A recipe computes the words of their shapes."""
        words: list[int] = []

        def noted(numbers: Sequence[int]) -> slice:
            words.extend(numbers)
            return slice(len(words) - len(numbers), len(words))

        outputs, places = list(checks), list[Node | None]([None] * len(checks))
        self._results: list[tuple[Any, Any, Any]] = []
        self._growths: list[tuple[int, int, slice]] = []
        spares = []
        for index, (node, real) in enumerate(zip(nodes, self.expected, strict=True)):
            if node is None:
                self._results.append((None, noted([real.size]).start, None))
                continue
            name: Any
            if growth := growth_of(node, growing):
                growing.remove(growth.leaf)
                spares.append(spare_elements(growth.whole, growth.axis))
                self._growths.append((growth.leaf, growth.axis, noted(growth.whole.shape)))
                self._results.append((growth.leaf, noted(node.shape), (growth.axis, noted([growth.dropped]).start)))
                name, node, strides = growth.leaf, growth.whole, growth.whole.inputs[0].attrs["strides"]
            else:
                name, strides = ("result", index), contiguous_strides(node.shape, _order_of(real))
                self._results.append((real.dtype, noted(node.shape), noted(strides)))
            outputs.append(node)
            places.append(node.graph.input(name, node.shape, node.dtype, strides))
        self._spares = noted(spares)
        self._recipe = Recipe().with_path(trace, words or [0])
        self.executable = compiled(trace, outputs, arena, places, self._skip_padding)
        names = [*self._tensors, *self._weights.live, *(("result", index) for index in range(len(nodes)))]
        positions = {name: position for position, name in enumerate(names)}
        self._order = [positions[node.attrs["name"]] for node in self.executable.inputs]
        self._live = tuple(self._weights.live.values())

    def _measure(self, leaves: Sequence[Any]) -> tuple[Sequence[np.ndarray], bytes, Any]:
        """The last is False if the call breaks a guard."""
        try:
            views = arrays.of(*[leaves[at] for at in self._tensors])
            description = _described([leaves[at] for at in self._numbers], views)
        except (NotImplementedError, OverflowError):
            return (), b"", False
        words = self._recipe.code and built_ins.replay(*self._recipe, description)
        return views, description, words and tuple(memoryview(words).cast("q"))

    def fits(self, arguments: Arguments) -> bool:
        """Whether the call keeps the guards on its shapes, and the model is as it was."""
        return bool(self._measure(arguments.leaves)[2]) and self._weights.hold() and self._state.holds()

    def compute(self, arguments: Arguments) -> Any:
        """The new tensors and ints, or `MISS` or `STALE`. Nothing that the caller can see has changed."""
        leaves = arguments.leaves
        views, description, words = self._measure(leaves)
        if not words:
            return MISS
        if not (self._weights.hold() and self._state.holds()):
            return STALE
        if self._growths and (moving := cramped([leaves[each[0]] for each in self._growths], words[self._spares])):
            leaves = list(leaves)
            for leaf, axis, shape in map(self._growths.__getitem__, moving):
                leaves[leaf] = with_room(leaves[leaf], axis, words[shape])
            views, description, words = self._measure(leaves)
        computed = []
        for source, shape, layout in self._results:
            if type(source) is int:
                strides = leaves[source].stride()
                computed.append(
                    reinterpret(leaves[source], words[shape], strides, words[layout[1]] * strides[layout[0]])
                )
            else:
                computed.append(words[shape] if source is None else empty_strided(words[shape], words[layout], source))
        given = *views, *self._live, *arrays.of(*computed)
        return computed if on_torch_threads(self._run, description, [given[at] for at in self._order]) else MISS

    def _run(self, description: Any, given: Sequence[np.ndarray]) -> bool:
        code = self.executable.program(description, current_team())
        try:
            return bool(code) and self.executable.run(code, given) is not None
        except FaultError:  # Python saw another value here, or PyTorch will raise its own error
            return False

    def finish(self, arguments: Arguments, computed: Sequence[Any]) -> Any:
        for draw in self._draws:
            draw()
        return self._outcome.build(arguments, computed)
