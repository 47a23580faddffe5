"""One call, made under the recorder and then undone."""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastnorm._graph.ir import Graph, Node, RefusalError, require
from fastnorm._plan.operand import Shape, contiguous_strides
from fastnorm._plan.size import Trace, value_of
from fastnorm._runtime import program
from fastnorm._runtime.program import built_ins
from fastnorm.torch._bridge.routes import recording
from fastnorm.torch._capture.aliases import Value, order_of
from fastnorm.torch._capture.arguments import Arguments, Outcome, Snapshot
from fastnorm.torch._capture.growing import growth_of
from fastnorm.torch._capture.provenance import StopRecording, Witness
from fastnorm.torch._capture.recorder import Recorder
from fastnorm.torch._capture.sizes import Int, shown
from fastnorm.torch._capture.state import State
from fastnorm.torch._capture.weights import Constants, Weights, view_of


class StateChangedError(RefusalError):
    """As on the first call of a model that sets itself up."""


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
        if leaf in self._cached:
            return self._graph.input(leaf, sizes, view.dtype, tuple(strides))
        if not view.flags.c_contiguous:
            _guard_order(sizes, strides)
            return self._graph.input(leaf, sizes, view.dtype, tuple(strides))
        for size, own, usual in zip(sizes, strides, contiguous_strides(sizes), strict=True):
            require((own == usual) | (size <= 1) | (view.size == 0), "an argument has unusual strides")
        return self._graph.input(leaf, sizes, view.dtype)


def _guard_order(sizes: Sequence[int], strides: Sequence[int]) -> None:
    """PyTorch's results take their layout from the order of the strides. Sorting looks at each."""
    sorted([0, *(stride for size, stride in zip(sizes, strides, strict=True) if size > 1)])


class Transcript:
    """`root` leads to all that the function may read besides its arguments.

    `expected` holds the new tensors and sizes that `outcome` needs, and `nodes` the tensors' values.
    """

    def __init__(self, function: Callable[..., Any], arguments: Arguments, root: Any, constants: Constants) -> None:
        program.load()
        self.trace, graph = Trace(), Graph()
        self.state, self.weights, self.inputs = State(root), Weights(constants), _Inputs(self.trace, graph, arguments)
        is_own = (isinstance(each, Tensor) and id(each) in self.state.found for each in arguments.leaves)
        require(not any(is_own), "it is given one of its own tensors")
        self.recorder = Recorder(graph, self.weights, self.inputs.node, self.state.found)
        if isinstance(root, nn.Module):
            self.recorder.names = {id(each): name for name, each in root.named_modules()}
        self._witness = Witness(self.state.modules)
        self._call_and_undo(function, arguments)
        self.growing = [leaf for leaf in self._replaced if leaf not in self.outcome.reused]  # of a cache
        self._share_memory()
        self.expected = self.outcome.seal()
        self.nodes = [None if type(each) is Int else self._result(each) for each in self.expected]

    def seal(self) -> None:
        """After the graph is complete, the guards are."""
        self.state.add_globals(self._witness.library_code)
        self.state.seal(self.weights.compared)
        self.weights.seal()

    def _call_and_undo(self, function: Callable[..., Any], arguments: Arguments) -> None:
        given, random_state, wants_gradients = (
            Snapshot(arguments.holders),
            torch.get_rng_state(),
            torch.is_grad_enabled(),
        )
        try:
            self._call(function, arguments)
            require(torch.is_grad_enabled() == wants_gradients, "it switches gradients on or off")
        except StopRecording as stop:
            raise RefusalError(str(stop)) from None
        finally:
            given.restore()
            self.state.undo()
            torch.set_grad_enabled(wants_gradients)
            if self.recorder.draws:
                torch.set_rng_state(random_state)

    def _call(self, function: Callable[..., Any], arguments: Arguments) -> None:
        leaves = self.inputs.leaves
        for cache, name, leaf in arguments.cached:
            cache[name] = leaves[leaf]
        counters = iter(leaves[at] for at in self.inputs.numbers if not arguments.cached)
        args = [next(counters, each) if type(each) is int else each for each in arguments.args]
        before = Snapshot(arguments.holders)
        with recording, self.recorder, self._witness.watching():
            result = function(*args, **arguments.kwargs)
        if not self.state.holds():
            raise StateChangedError("it changes its own state")
        self.is_one_tensor = isinstance(result, Tensor) and not self.recorder.checks and not self.recorder.draws
        self.outcome = Outcome(leaves, arguments.holders, before, result, self.state.found)
        self._replaced = [leaf for cache, name, leaf in arguments.cached if cache.get(name) is not leaves[leaf]]

    def _share_memory(self) -> None:
        """Results that are views of one tensor become views again, of a result that is added if need be."""
        groups = collections.defaultdict[Value, list[Tensor]](list)
        for each in self.outcome.computed:
            if type(each) is not Int:
                value = self.recorder.value(each)
                require(not value.root.is_outside, "it returns a view of an argument or of a weight")
                groups[value.owner].append(each)
        for owner, tensors in groups.items():
            if len(tensors) > 1 and not growth_of(owner.read(), self.growing):
                self._make_views(owner, tensors)

    def _make_views(self, owner: Value, tensors: Sequence[Tensor]) -> None:
        whole = next((each for each in tensors if self.recorder.value(each) is owner), None)
        if whole is None:
            self.recorder.note(whole := tensors[0].as_strided(*owner.layout), owner)
        strides = contiguous_strides(owner.read().shape, order_of(whole))
        for each in tensors:
            if each is not whole:
                shape, steps, offset = self.recorder.value(each).place_within(owner, strides)
                self.outcome.make_view(each, whole, tuple(map(shown, shape)), tuple(map(shown, steps)), shown(offset))

    def _result(self, tensor: Tensor) -> Node:
        node = self.recorder.value(tensor).read()
        for size in node.shape if node.ndim > 1 else ():
            if value_of(size) <= 1:  # it hides the order of the axes that a larger result would have
                operator.index(size)
        return node
