"""A file's graphs as plain Python, with local functions written out. They keep none of the file's messages alive."""

from __future__ import annotations

import collections
import functools
import graphlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from fastnorm._graph.constant import Constant
from fastnorm.onnx._tensors import dtype_of, read_sparse, read_tensor

Key: TypeAlias = Hashable  # of a value: its name in the main graph, and unique to its scope elsewhere
Scope: TypeAlias = collections.ChainMap[str, Key]
SEED: Key = ("seed",)  # new in each run
MOST_NODES = 1 << 20  # once local functions are written out
DEEPEST = 64  # of subgraphs and local functions
_TOO_LARGE = f"the model has over {MOST_NODES} nodes, or graphs and functions over {DEEPEST} deep"
_DRAWING = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_CONTROL = {"If", "Loop"}  # never on reference code, and their graphs may hold all the weights
_serial = itertools.count()


@dataclass(eq=False, slots=True)
class Step:
    """A node. An absent input or output is None."""

    op: str  # after its domain, if that is not the standard one
    name: str
    opset: int
    inputs: Sequence[Key | None]
    outputs: Sequence[Key | None]
    attributes: dict[str, Any]  # with the defaults
    captures: dict[str, Key]  # what its subgraphs read from outside
    message: bytes  # for the reference code
    opsets: Mapping[str, int]

    @property
    def reads(self) -> list[Key]:
        return [*(key for key in self.inputs if key is not None), *self.captures.values()]

    def __str__(self) -> str:
        return f"{self.op} node {self.name!r}"


class Body(NamedTuple):
    inputs: Sequence[Key]
    outputs: Sequence[Key]
    steps: Sequence[Step]
    output_types: Sequence[tuple[np.dtype, list[int]]]  # as declared, for a loop that makes no round


def copying(source: Key, target: Key | None) -> Step:
    message = onnx.helper.make_node("Identity", ["x"], ["y"]).SerializeToString()
    return Step("Identity", "", 21, [source], [target], {}, {}, message, {"": 21})


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in imports}


@functools.cache
def schema_of(op: str, opset: int) -> Any:
    """An `OpSchema`, whose declared type lacks half of its members, or None."""
    domain, _, name = op.rpartition(".")
    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


def _plain(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class _Signature(NamedTuple):
    counts: range  # of the inputs
    optional: set[int]  # the inputs that may be absent
    defaults: dict[str, Any]
    required: set[str]  # attributes
    kinds: dict[str, int]  # of the attributes


@functools.cache
def _signature(op: str, opset: int) -> _Signature | None:
    schema = schema_of(op, opset)
    if schema is None:
        return None
    optional = {at for at, each in enumerate(schema.inputs) if each.option.name == "Optional"}
    attributes = schema.attributes.items()
    return _Signature(
        range(schema.min_input, schema.max_input + 1),
        optional | ({1, 2} if op == "Resize" else set()),  # exporters leave out what its opset 11 requires
        {name: _plain(each.default_value) for name, each in attributes if each.default_value.name},
        {name for name, each in attributes if each.required},
        {name: int(each.type) for name, each in attributes},
    )


def _check(step: Step, node: NodeProto, signature: _Signature) -> None:
    if len(step.inputs) not in (counts := signature.counts):
        raise ValueError(f"{step} has {len(step.inputs)} inputs, expected {counts.start} to {counts.stop - 1}")
    if absent := [at for at, key in enumerate(step.inputs) if key is None and at not in signature.optional]:
        raise ValueError(f"{step} lacks its input {absent[0]}")
    if missing := signature.required - step.attributes.keys():
        raise ValueError(f"{step} lacks the attribute {min(missing)!r}")
    for attribute in node.attribute:
        kind = signature.kinds.get(attribute.name, attribute.type)
        if kind != attribute.type and (kind, attribute.type) != (AttributeProto.FLOAT, AttributeProto.INT):
            expected = AttributeProto.AttributeType.Name(kind)
            raise ValueError(f"{step} has the attribute {attribute.name!r} of a wrong type, expected {expected}")


def _with_arguments(node: NodeProto, arguments: Mapping[str, AttributeProto]) -> NodeProto:
    """A function's node, with the attributes of one call."""
    bound = NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        if given := arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            own = bound.attribute.add()
            own.CopyFrom(given)
            own.name = attribute.name
            if given is attribute and own.type == AttributeProto.GRAPH:
                del own.g.node[:]
                own.g.node.extend(_with_arguments(each, arguments) for each in attribute.g.node)
    return bound


def _free_names(graph: GraphProto) -> list[str]:
    used = [*(name for node in graph.node for name in node.input), *(each.name for each in graph.output)]
    used += [
        name for node in graph.node for each in node.attribute if each.HasField("g") for name in _free_names(each.g)
    ]
    declared = *graph.input, *graph.initializer, *(each.values for each in graph.sparse_initializer)
    own = {"", *(each.name for each in declared), *(name for node in graph.node for name in node.output)}
    return [name for name in dict.fromkeys(used) if name not in own]


def _sorted(steps: list[Step]) -> list[Step]:
    """Tools that edit a file often leave its nodes out of order."""
    places = {key: place for place, step in enumerate(steps) for key in step.outputs}
    if all(places.get(key, -1) < place for place, step in enumerate(steps) for key in step.reads):
        return steps
    needs = {place: [places[key] for key in step.reads if key in places] for place, step in enumerate(steps)}
    try:
        return [steps[place] for place in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as cycle:
        raise ValueError(f"{steps[cycle.args[1][0]]} depends on its own result") from None


def needed(steps: Sequence[Step], outputs: Iterable[Key]) -> list[Step]:
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.outputs):
            wanted.update(step.reads)
            kept.append(step)
    return kept[::-1]


def every_step(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.attributes.values():
            if isinstance(body, Body):
                yield from every_step(body.steps)


class Reader:
    """Makes steps, and keeps the constants of all their scopes."""

    def __init__(self, functions: Iterable[FunctionProto] = (), path: Path | None = None) -> None:
        self.constants: dict[Key, Constant] = {}
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._path, self._depth = path, 0
        self._lengths: dict[tuple[str, str, str], int] = {}

    def _length(self, nodes: Sequence[NodeProto], depth: int = 0) -> int:
        """How many they are once written out, which a few functions that call each other can make astronomical."""
        count = len(nodes)
        for node in nodes if depth <= DEEPEST else ():
            count += sum(self._length(each.g.node, depth + 1) for each in node.attribute if each.HasField("g"))
            if self._functions and (key := (node.domain, node.op_type, node.overload)) in self._functions:
                if key not in self._lengths:
                    self._lengths[key] = self._length(self._functions[key].node, depth + 1)
                count += self._lengths[key]
        if depth > DEEPEST or count > MOST_NODES:
            raise ValueError(_TOO_LARGE)
        return count

    def body(self, graph: GraphProto, opsets: Mapping[str, int], outer: Scope | None = None) -> Body:
        if outer is None:
            self._length(graph.node)
        tensors = {each.name: read_tensor(each, self._path) for each in graph.initializer}
        tensors |= {each.values.name: read_sparse(each, self._path) for each in graph.sparse_initializer}
        inputs, serial = [each.name for each in graph.input], next(_serial)
        names = *inputs, *tensors, *(name for node in graph.node for name in node.output)
        own: dict[str, Key] = {name: name if outer is None else (serial, name) for name in names}
        scope = (outer or collections.ChainMap()).new_child(own)
        self.constants |= {own[name]: Constant.of(array) for name, array in tensors.items()}
        steps = self._steps(graph.node, opsets, scope)
        outputs = [self._key(scope, each.name, "the graph's outputs") for each in graph.output]
        declared = [each.type.tensor_type for each in graph.output]
        types = [(dtype_of(each.elem_type or 1), [size.dim_value for size in each.shape.dim]) for each in declared]
        return Body([own[name] for name in inputs], outputs, steps, types)

    def call(
        self,
        function: FunctionProto,
        node: NodeProto,
        inputs: Sequence[Key | None],
        outputs: Sequence[Key | None],
        defaults: Iterable[AttributeProto] = (),
    ) -> list[Step]:
        arguments = {each.name: each for each in (*defaults, *function.attribute_proto, *node.attribute)}
        serial = next(_serial)
        own: dict[str, Key] = {name: (serial, name) for each in function.node for name in each.output}
        own |= dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        nodes = [_with_arguments(each, arguments) for each in function.node]
        for each in nodes:
            each.name = f"{node.name or node.op_type}/{each.name or each.op_type}"
        scope = collections.ChainMap(own)
        steps = self._steps(nodes, opsets_of(function.opset_import), scope)
        results = zip(function.output, outputs, strict=False)
        return steps + [copying(self._key(scope, name, function.name), key) for name, key in results if key is not None]

    @staticmethod
    def _key(scope: Scope, name: str, reader: object) -> Key:
        for names in scope.maps:
            if name in names:
                return names[name]
        raise ValueError(f"the value {name!r} of {reader} is made nowhere")

    def _steps(self, nodes: Sequence[NodeProto], opsets: Mapping[str, int], scope: Scope) -> list[Step]:
        self._depth += 1
        if self._depth > DEEPEST:
            raise ValueError(_TOO_LARGE)
        steps = []
        for node in nodes:
            inputs = [self._key(scope, name, node.name or node.op_type) if name else None for name in node.input]
            outputs = [scope.maps[0][name] if name else None for name in node.output]
            if function := self._functions and self._functions.get((node.domain, node.op_type, node.overload)):
                steps += self.call(function, node, inputs, outputs)
            elif node.op_type == "Constant" and len(node.attribute) == len(outputs) == 1:
                self.constants[outputs[0]] = Constant.of(self._literal(node.attribute[0]))
            else:
                steps.append(self._step(node, inputs, outputs, opsets, scope))
        self._depth -= 1
        return _sorted(steps)

    def _literal(self, attribute: AttributeProto) -> np.ndarray:
        if attribute.type == AttributeProto.TENSOR:
            return read_tensor(attribute.t, self._path)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return read_sparse(attribute.sparse_tensor, self._path)
        if attribute.type == AttributeProto.STRINGS:
            return np.array([each.decode() for each in attribute.strings], object)
        kinds = {"value_float": np.float32, "value_int": np.int64}
        return np.array(_plain(attribute), kinds.get(attribute.name.removesuffix("s"), object))

    def _step(
        self, node: NodeProto, inputs: list[Any], outputs: list[Any], opsets: Mapping[str, int], scope: Scope
    ) -> Step:
        if not isinstance(node.op_type, str) or not isinstance(node.domain, str):
            raise ValueError(f"the model is damaged: the name of the operator {node.op_type!r} is not text")
        domain = "" if node.domain == "ai.onnx" else node.domain
        op, opset = f"{domain}.{node.op_type}" if domain else node.op_type, opsets.get(domain, 0)
        signature = _signature(op, opset)
        name = node.name or next(iter(node.output), "")
        message = b"" if op in _CONTROL else node.SerializeToString()
        step = Step(
            op, name, opset, inputs, outputs, dict(signature.defaults if signature else ()), {}, message, opsets
        )
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                value: Any = self.body(attribute.g, opsets, scope)
                step.captures |= {name: scope[name] for name in _free_names(attribute.g) if scope[name] is not None}
                step.captures |= {"": SEED} if any("" in each.captures for each in value.steps) else {}
            else:
                value = self._literal(attribute) if attribute.type == AttributeProto.TENSOR else _plain(attribute)
            step.attributes[attribute.name] = value
        if op in _DRAWING:
            step.captures[""] = SEED
        if signature:
            _check(step, node, signature)
        return step
