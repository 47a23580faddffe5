"""Turning steps into the IR, as far as their shapes are known before anything runs."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from fastnorm._graph.constant import Constant
from fastnorm._graph.ir import Graph, Node, RefusalError, require
from fastnorm._simd.element import ELEMENTS
from fastnorm.onnx._loops import repeats_a_body
from fastnorm.onnx._operators import OPERATORS
from fastnorm.onnx._operators.site import PendingError, Site
from fastnorm.onnx._reference import is_repeatable, reference
from fastnorm.onnx._steps import Key, Reader, Step, copying, schema_of

_LOOK_AHEAD = 256  # steps that wait, beyond which a stage ends: each later stage would pass over them again


def is_known(step: Step) -> bool:
    return step.op in OPERATORS or schema_of(step.op, step.opset) is not None


def has_native_form(step: Step) -> bool:
    """For some types and attributes at least."""
    schema = schema_of(step.op, step.opset)
    is_function = schema and (schema.has_function or schema.has_context_dependent_function)
    return bool(step.op in OPERATORS or step.op in ("If", "Identity") or repeats_a_body(step) or is_function)


def _function_of(step: Step, inputs: Sequence[Node | None]) -> onnx.FunctionProto:
    """The standard's definition of an operator by others."""
    schema = schema_of(step.op, step.opset)
    assert schema
    if schema.has_context_dependent_function:
        types = [
            onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
            if x
            else onnx.TypeProto()
            for x in inputs
        ]
        versions = schema.context_dependent_function_opset_versions
        version = max((each for each in versions if each <= step.opset), default=min(versions))
        spelled = [each.SerializeToString() for each in types]
        message = schema.get_context_dependent_function_with_opset_version(version, step.message, spelled)
    else:
        versions = schema.function_opset_versions
        message = schema.get_function_with_opset_version(
            max((v for v in versions if v <= step.opset), default=min(versions))
        )
    function = onnx.FunctionProto.FromString(message)
    require(function.node, "it has no native form")
    return function


class Importer:
    """One stage's. A value is a node, or else of a type that no kernel takes: a `Constant`, or None for any other."""

    def __init__(self, graph: Graph, values: dict[Key, Any], constants: Mapping[Key, Constant]) -> None:
        self.graph, self.values = graph, values
        self.constants = collections.ChainMap[Key, Constant]({}, constants)  # type: ignore[arg-type]
        self.outside: list[tuple[Step, str]] = []  # to run after the stage's program, with the reason
        self.waiting: list[Step] = []
        self.demands: dict[Key, Node] = {}  # nodes whose values a waiting step needs in order to know its shapes

    def has(self, key: Key) -> bool:
        return key in self.values or key in self.constants

    def __getitem__(self, key: Key) -> Any:
        if key not in self.values:
            constant = self.constants[key]
            self.values[key] = self.graph.constant(constant) if constant.dtype in ELEMENTS else constant
        return self.values[key]

    def constant(self, key: Key) -> Constant | None:
        value = self[key]
        return value.constant if isinstance(value, Node) else value

    def take(self, first: Sequence[Step], steps: Sequence[Step], position: int) -> int:
        """Take the `first`, and then the `steps` from a position on. Return the position that it reached."""
        stack = list(reversed(first))
        while stack or (position < len(steps) and len(self.waiting) < _LOOK_AHEAD):
            step, position = (stack.pop(), position) if stack else (steps[position], position + 1)
            try:
                stack += reversed(self._add(step))
            except PendingError as pending:
                self.waiting.append(step)
                self.demands |= pending.demands
            except RefusalError as refusal:
                self._leave_outside(step, str(refusal))
            except (ArithmeticError, IndexError, TypeError, ValueError) as error:
                kind = next((each for each in (IndexError, TypeError) if isinstance(error, each)), ValueError)
                raise kind(f"{step}: {error}") from error
        return position

    def _add(self, step: Step) -> Sequence[Step]:
        """Return the steps that stand for it, if any."""
        if not all(key is None or self.has(key) for key in step.inputs):
            raise PendingError({})
        inputs: list[Any] = [None if key is None else self[key] for key in step.inputs]
        require(not repeats_a_body(step), "each round is a program of its own")
        require(has_native_form(step), "it has no native form")
        is_too_old = "broadcast" in step.attributes or step.attributes.get("is_test") == 0
        require(not is_too_old, "its opset is below 7")
        if step.op == "Identity" and inputs[0] is not None:
            self.values[step.outputs[0]] = inputs[0]
            return ()
        pairs = zip(step.inputs, inputs, strict=True)
        require(all(key is None or isinstance(x, Node) for key, x in pairs), "no kernel takes the type of an input")
        self.graph.label = str(step)
        site = Site(step, self.graph, self.values)
        if step.op == "If":
            branch = step.attributes["then_branch" if site.number(inputs[0]) else "else_branch"]
            return [*branch.steps, *map(copying, branch.outputs, step.outputs)]
        if step.op not in OPERATORS:
            return self._written_out(step, inputs)
        results = OPERATORS[step.op](site, *inputs)
        results = (results,) if isinstance(results, Node) else tuple(results)
        require(all(key is None for key in step.outputs[len(results) :]), "an output that it names has no native form")
        self.values.update(zip(step.outputs, results, strict=False))
        return ()

    def _written_out(self, step: Step, inputs: Sequence[Node | None]) -> Sequence[Step]:
        require(is_repeatable(step), "it draws random numbers")
        reader, function, schema = Reader(), _function_of(step, inputs), schema_of(step.op, step.opset)
        assert schema
        defaults = [each.default_value for each in schema.attributes.values() if each.default_value.name]
        steps = reader.call(function, onnx.NodeProto.FromString(step.message), step.inputs, step.outputs, defaults)
        self.constants.update(reader.constants)
        return steps

    def _leave_outside(self, step: Step, reason: str) -> None:
        if not all(map(self.has, step.reads)):
            self.waiting.append(step)
            return
        constants = {key: self.constant(key) for key in step.reads}
        if all(constants.values()) and is_repeatable(step) and not repeats_a_body(step):
            results = reference(step)({key: each.array() for key, each in constants.items() if each})
            if all(isinstance(each, np.ndarray) for each in results):
                self.constants.update(zip(step.outputs, map(Constant.of, results), strict=False))
                return
        self.outside.append((step, reason))
