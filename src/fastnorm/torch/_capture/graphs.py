"""Running a graph of Dynamo's, which is a pure function of its inputs."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fastnorm.torch._bridge.packed import PackedTensor
from fastnorm.torch._capture.recorded import Recorded

_MOST_OWNERS = 256  # of a frozen graph: the layers of a class, each with its own weights
_MOST_REPLACEMENTS = 2  # of weights. A buffer that is replaced more often is read as an argument
_HARMLESS = {torch._C._set_grad_enabled, torch._C._log_api_usage_once, torch._check, torch._assert, operator.setitem}


def mended(graph: fx.GraphModule) -> fx.GraphModule:
    """A copy whose code is right: FX would spell a power of -2 as ``-2 ** x``."""
    nodes = copy.deepcopy(graph.graph)
    for node in nodes.nodes:
        node.meta = {}  # it has weak references to the weights
        if node.target is operator.pow:
            node.target = pow
    return fx.GraphModule(graph, nodes)


def _idle_autocast(graph: fx.GraphModule) -> list[fx.Node]:
    """The nodes that switch autocast off and back. No call is recorded while it is on."""
    starts = [node for node in graph.graph.nodes if node.target is torch.amp._enter_autocast and not node.args[2]]
    closed = [node for node in starts if [each.target for each in node.users] == [torch.amp._exit_autocast]]
    return [each for node in closed for each in (*node.users, node)]


def _switch_of(graph: fx.GraphModule) -> str | None:
    """A call without a result sets some mode, which the recorder would neither see nor set back."""
    idle = _idle_autocast(graph)
    for node in graph.graph.nodes:
        has_no_result = node.op == "call_function" and node.meta.get("example_value") is None
        if has_no_result and node not in idle and node.target not in _HARMLESS:
            return getattr(node.target, "__name__", node.name)
    return None


def _read_sizes_from_tensors(own: fx.Graph, original: fx.Graph) -> None:
    """Dynamo passes each size as an input beside its tensor, and the recorder would not know the two for one."""
    inputs = own.find_nodes(op="placeholder")
    examples: list[Any] = [node.meta.get("example_value") for node in original.find_nodes(op="placeholder")]
    axes = {
        size.node.expr: (node, axis)
        for node, example in zip(inputs, examples, strict=True)
        for axis, size in enumerate(getattr(example, "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    for node, example in zip(inputs, examples, strict=True):
        if node.users and isinstance(example, torch.SymInt) and example.node.expr in axes:
            with own.inserting_after(inputs[-1]):
                node.replace_all_uses_with(own.call_method("size", axes[example.node.expr]))


def _for_recording(graph: fx.GraphModule) -> fx.GraphModule:
    own = mended(graph)
    _read_sizes_from_tensors(own.graph, graph.graph)
    for node in _idle_autocast(own):
        own.graph.erase_node(node)
    own.recompile()
    return own


class GraphRunner:
    """If it `folds`, the inputs that are weights become constants. `otherwise` serves what is not native."""

    def __init__(
        self,
        graph: fx.GraphModule,
        otherwise: Callable[..., Any],
        folds: bool,
        frozen: bool,
        skip_padding: bool = False,
    ) -> None:
        holders = [node.meta.get("tensor_dict", ()) for node in graph.graph.nodes if node.op == "placeholder"]
        weights = [at for at, own in enumerate(holders) if folds and "_dynamo_static_input_type" in own]
        self._places = weights, [at for at in range(len(holders)) if at not in weights]
        self._switch, own = _switch_of(graph), _for_recording(graph)
        self._forward, self._otherwise, self._frozen, self._skip_padding = own.forward, otherwise, frozen, skip_padding
        self._constants = [*own.buffers(), *(each for each in vars(own).values() if isinstance(each, Tensor))]
        self._by_weights: dict[tuple[int, ...], Recorded] = {}
        self._replacements = 0
        self.latest: Recorded | None = None

    @property
    def reason(self) -> str:
        """Why the latest call was not native, if it was not."""
        return f"it calls {self._switch}" if self._switch else self.latest.reason if self.latest else ""

    def __call__(self, *inputs: Any) -> Any:
        if self._switch:
            return self._otherwise(*inputs)
        fixed, moving = self._places
        recorded = self._by_weights.get(tuple([id(inputs[at]) for at in fixed]))
        if recorded is None:
            fixed, moving = self._make_room(inputs)
            weights = [inputs[at] for at in fixed]
            recorded = Recorded((*weights, *self._constants), True, self._frozen, self._skip_padding)
            self._by_weights[tuple(map(id, weights))] = recorded

        def forward(*given: Any) -> Any:
            return self._forward(*(dict(enumerate(inputs)) | dict(zip(moving, given, strict=True))).values())

        self.latest = recorded
        return recorded(forward, tuple([inputs[at] for at in moving]), {}, lambda *_: self._otherwise(*inputs))

    def _make_room(self, inputs: Sequence[Any]) -> tuple[list[int], list[int]]:
        """For other weights than those so far. Returns the places of the weights, and of the other inputs."""
        fixed, moving = self._places
        changes = (
            [at for at, old in zip(fixed, key, strict=False) if id(inputs[at]) != old] for key in self._by_weights
        )
        changed = min(list(changes), key=len, default=[])
        is_another_owner = self._frozen and 2 * len(changed) > len(fixed) and len(self._by_weights) < _MOST_OWNERS
        if changed and not is_another_owner:
            self._by_weights, self._replacements = {}, self._replacements + 1
            if self._replacements > _MOST_REPLACEMENTS:
                plain = [at for at in changed if type(inputs[at]) is not PackedTensor]
                self._places = [at for at in fixed if at not in plain], sorted([*moving, *plain])
        return self._places
