"""The operators for ONNX's `ReferenceEvaluator`: each node is a chain of one step."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx
from onnx.reference.op_run import OpRun

from fastnorm._graph.constant import Constant
from fastnorm._graph.memory import Arena
from fastnorm.onnx._stages import Chain, Engine, Slot
from fastnorm.onnx._steps import Reader

_WEIGHTED = "MatMul", "Gemm", "Conv", "ConvTranspose"
_OTHERS = """
    MaxPool AveragePool GlobalMaxPool GlobalAveragePool ReduceMean Softmax LayerNormalization RMSNormalization
    BatchNormalization InstanceNormalization GroupNormalization Erf Gelu Pow Add Sub Mul Div
"""
_arena = Arena()


def _is_immutable(weight: Any) -> bool:
    """Whether the array lies in a ``bytes`` object, as the ``raw_data`` of an initializer or a Constant does.

    A node cannot see where its input comes from, and a feed may replace any initializer. Nor does a read-only flag
    prove anything, since the memory may be written through another array.
    """
    owner = weight
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    return isinstance(owner, bytes)


class _Operator(OpRun):
    """The evaluator matches a subclass to a node by its name, whatever the opset, and makes one instance a node."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # For a weight that may change, and for the last that cannot, which is held lest another get its address.
        self._chains: dict[bool, tuple[Hashable, Chain, Any]] = {}

    def _new_chain(self, weight: np.ndarray | None, linked: dict[str, Any]) -> Chain:
        own = self.onnx_node
        inputs = [name and f"x{index}" for index, name in enumerate(own.input)]
        node = onnx.helper.make_node(own.op_type, inputs, own.output, own.name)
        node.attribute.extend(
            onnx.helper.make_attribute(each.name, linked[each.ref_attr_name]) if each.ref_attr_name else each
            for each in own.attribute
        )
        given, wanted = ([onnx.ValueInfoProto(name=name) for name in names if name] for names in (inputs, own.output))
        body = Reader().body(onnx.helper.make_graph([node], "", given, wanted), self.run_params["opsets"])
        constants: dict[Hashable, Constant] = {} if weight is None else {"x1": Constant.of(weight)}
        slots = [Slot(key) for key in body.inputs if key not in constants]
        return Chain(Engine(constants, _arena), body.steps, slots, body.outputs)

    def run(self, *inputs: Any, linked_attributes: dict[str, Any] | None = None, **_: Any) -> tuple[Any, ...]:
        weight = inputs[1] if type(self).__name__ in _WEIGHTED and _is_immutable(inputs[1]) else None
        # Not the array's identity: a Transpose or a Reshape of a constant makes a new view at each run.
        key = (
            weight is not None and (weight.ctypes.data, weight.shape, weight.strides, weight.dtype),
            repr(linked_attributes),
        )
        last_key, chain = self._chains.get(weight is None, (None, None))[:2]
        if chain is None or key != last_key:
            chain = self._new_chain(weight, linked_attributes or {})
            self._chains[weight is None] = key, chain, weight
        values: dict[Hashable, Any] = {
            f"x{at}": np.asarray(x) if isinstance(x, np.generic) else x for at, x in enumerate(inputs)
        }
        results = iter(chain.run(values))
        return tuple(next(results) if name else None for name in self.onnx_node.output)

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        return self.run(*inputs)


OPERATORS: list[type[OpRun]] = [type(name, (_Operator,), {}) for name in (*_WEIGHTED, *_OTHERS.split())]
