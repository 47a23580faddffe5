"""A transcript as a program, with its guards and the way to repeat the call for other arguments."""

import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnorm._graph.executable import FaultError
from fastnorm._graph.ir import Node
from fastnorm._graph.memory import Arena
from fastnorm._graph.padding import compiled
from fastnorm._plan.operand import contiguous_strides
from fastnorm._plan.recipes import Recipe
from fastnorm._runtime.program import MAX_ARRAYS, built_ins
from fastnorm._runtime.threads import current_team
from fastnorm.torch._bridge.host import arrays, empty_strided, on_torch_threads
from fastnorm.torch._capture.aliases import order_of
from fastnorm.torch._capture.arguments import Arguments
from fastnorm.torch._capture.growing import cramped, growth_of, reinterpret, spare_elements, with_room
from fastnorm.torch._capture.transcript import Transcript

MISS, STALE = object(), object()  # the call breaks a guard; the model has changed


def _described(numbers: Sequence[int], views: Sequence[np.ndarray]) -> bytes:
    parts = (built_ins.describe(tuple(views[at : at + MAX_ARRAYS])) for at in range(0, len(views), MAX_ARRAYS))
    return b"".join([array.array("q", numbers), *parts])


class Recording:
    def __init__(self, transcript: Transcript, arena: Arena, skip_padding: bool = False) -> None:
        self._state, self._weights, self._outcome = transcript.state, transcript.weights, transcript.outcome
        self._tensors, self._numbers = transcript.inputs.tensors, transcript.inputs.numbers
        self._draws, self.batch_norms = transcript.recorder.draws, transcript.recorder.batch_norms
        self._compile(transcript, arena, skip_padding)
        transcript.seal()

    def _compile(self, transcript: Transcript, arena: Arena, skip_padding: bool) -> None:
        """Each result is an int, a new tensor or a grown one. A recipe computes the words of their shapes."""
        trace, nodes, growing = transcript.trace, transcript.nodes, transcript.growing
        words, spares = list[int](), list[int]()

        def noted(numbers: Sequence[int]) -> slice:
            words.extend(numbers)
            return slice(len(words) - len(numbers), len(words))

        outputs = list(transcript.recorder.checks)
        places: list[Node | None] = [None] * len(outputs)
        self._results: list[tuple[Any, Any, Any]] = []
        self._growths: list[tuple[int, int, slice]] = []
        for index, (node, real) in enumerate(zip(nodes, transcript.expected, strict=True)):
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
                name, strides = ("result", index), contiguous_strides(node.shape, order_of(real))
                self._results.append((real.dtype, noted(node.shape), noted(strides)))
            outputs.append(node)
            places.append(node.graph.input(name, node.shape, node.dtype, strides))
        self._spares = noted(spares)
        self._recipe = Recipe().with_path(trace, words or [0])
        self.executable = compiled(trace, outputs, arena, places, skip_padding)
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
