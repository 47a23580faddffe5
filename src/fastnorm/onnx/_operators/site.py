"""What an entry of the table may ask about its node."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from fastnorm._graph.ir import Graph, Node, require
from fastnorm._graph.sizes import is_static
from fastnorm.onnx._steps import SEED, Key, Step

Table: TypeAlias = dict[str, Callable[..., Any]]
_MOST_VALUES = 4096  # of an array from which shapes are computed


class PendingError(Exception):
    """The step must wait for a later stage, which is given the values of the `demands`."""

    def __init__(self, demands: Mapping[Key, Node]) -> None:
        self.demands = demands


def known_values(node: Node) -> list[Any] | None:
    """Each a float, an int or a `Size`."""
    if node.constant:
        return node.constant.array().astype(np.float64 if node.is_float else node.dtype).ravel().tolist()
    if node.op == "cast" and node.inputs[0].op == "sizes" and (node.dtype.itemsize >= 4 or node.dtype == bool):
        node = node.inputs[0]
    return list(node.attrs["values"]) if node.op == "sizes" else None


class Site:
    def __init__(self, step: Step, graph: Graph, values: Mapping[Key, Any]) -> None:
        self.step, self.graph, self.opset = step, graph, step.opset
        self.get: Callable[..., Any] = step.attributes.get
        self._values, self._asked = values, 0

    def __getitem__(self, attribute: str) -> Any:
        if attribute not in self.step.attributes:
            raise ValueError(f"the attribute {attribute!r} is missing")
        return self.step.attributes[attribute]

    def choice(self, attribute: str, table: Mapping[Any, Any], default: Any = None) -> Any:
        value = self.get(attribute, default)
        require(value in table, f"its {attribute} is {value!r}")
        return table[value]

    def wants(self, output: int) -> bool:
        return any(key is not None for key in self.step.outputs[output : output + 1])

    def values(self, *nodes: Node | None) -> list[Any]:
        """The flat contents of each. If one depends on data, the step waits, and is then asked the same again."""
        found: list[Any] = []
        demands: dict[Key, Node] = {}
        for node in nodes:
            self._asked += 1
            key = self.step, self._asked
            found.append(node and known_values(self._values.get(key, node)))
            if node and found[-1] is None:
                require(node.size <= _MOST_VALUES, f"its shapes follow from over {_MOST_VALUES} values")
                demands[key] = node
        if demands:
            raise PendingError(demands)
        return found

    def number(self, node: Node) -> Any:
        (values,) = self.values(node)
        if len(values) != 1:
            raise ValueError(f"an input has shape {node.shape}, expected one number")
        return values[0]

    def listed(self, attribute: str, node: Node | None) -> Any:
        """What older opsets have as an attribute, and newer ones as an input. None if it is absent."""
        return self.values(node)[0] if node else self.get(attribute)

    def axes(self, node: Node | None) -> list[int] | None:
        axes = self.listed("axes", node)
        return axes and [axis if is_static(axis) else operator.index(axis) for axis in axes]

    def seed(self) -> Node:
        require("seed" not in self.step.attributes and SEED in self._values, "it has a seed of its own")
        return self._values[SEED]
