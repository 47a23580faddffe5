"""Running a step on ONNX's reference code."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from fastnorm.onnx._steps import Key, Step, every_step, schema_of

Runner = Callable[[Mapping[Key, Any]], Sequence[Any]]  # from the values that a step reads to its results
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def is_repeatable(step: Step) -> bool:
    return not any(each.op.startswith(_RANDOM) for each in every_step([step]))


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if not isinstance(value, np.ndarray):
        return onnx.helper.make_empty_tensor_value_info(name)
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim
    )


def reference(step: Step) -> Runner:
    if schema_of(step.op, step.opset) is None:
        raise NotImplementedError(f"{step} has a form that neither fastnorm nor ONNX's reference code runs")
    from onnx.reference import ReferenceEvaluator  # slow to import, and most files never need it

    node = onnx.NodeProto.FromString(step.message)
    node.domain = step.op.rpartition(".")[0]
    node.input[:] = [name if key is not None else "" for name, key in zip(node.input, step.inputs, strict=True)]
    keys = {name: key for name, key in [*zip(node.input, step.inputs, strict=True), *step.captures.items()] if name}
    wanted, evaluators = [name for name in node.output if name], list[ReferenceEvaluator]()

    def run(values: Mapping[Key, Any]) -> Sequence[Any]:
        feed = {name: values[key] for name, key in keys.items()}
        try:
            if not evaluators:  # some operators are defined by the types of their inputs
                inputs, outputs = (
                    [_declared(*each) for each in feed.items()],
                    [_declared(each, None) for each in wanted],
                )
                graph = onnx.helper.make_graph([node], "", inputs, outputs)
                evaluators.append(ReferenceEvaluator(graph, opsets=dict(step.opsets)))
            results = dict(zip(wanted, evaluators[0].run(None, feed), strict=True))
        except MemoryError:
            raise
        except Exception as error:
            kind = next((each for each in (IndexError, NotImplementedError) if isinstance(error, each)), ValueError)
            raise kind(f"{step}, on ONNX's reference code: {error}") from error
        return [np.asarray(each) if isinstance(each, np.generic) else each for each in map(results.get, node.output)]

    return run
