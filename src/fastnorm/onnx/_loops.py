"""Loop and Scan: Python counts, and each round is a call of the body's program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fastnorm.onnx._reference import Runner
from fastnorm.onnx._steps import Body, Key, Step

BodyCall = Callable[[Mapping[Key, Any], Sequence[Any]], list[Any]]  # of the values outside and the body's inputs


def _stacked(rounds: Sequence[Sequence[np.ndarray]], body: Body, first: int) -> list[np.ndarray]:
    if not rounds:
        return [np.empty((0, *shape), dtype) for dtype, shape in body.output_types[first:]]
    return [np.stack(column) for column in zip(*rounds, strict=True)]


def _loop(step: Step, call: BodyCall, values: Mapping[Key, Any]) -> Sequence[Any]:
    limit, condition, *carried = (None if key is None else values[key] for key in step.inputs)
    goes_on, rounds = np.array(True) if condition is None else condition, list[Any]()
    while (limit is None or len(rounds) < limit.item()) and goes_on.item():
        goes_on, *results = call(values, [np.array(len(rounds), np.int64), goes_on, *carried])
        carried = results[: len(carried)]
        rounds.append(results[len(carried) :])
    return [*carried, *_stacked(rounds, step.attributes["body"], 1 + len(carried))]


def _scan(step: Step, call: BodyCall, values: Mapping[Key, Any]) -> Sequence[Any]:
    def listed(name: str) -> Sequence[int]:
        return step.attributes.get(name) or [0] * (len(step.inputs) + len(step.outputs))

    given, count = [values[key] for key in step.inputs], step.attributes["num_scan_inputs"]
    carried, rounds = given[:-count], []
    scanned = zip(given[-count:], listed("scan_input_axes"), listed("scan_input_directions"), strict=False)
    for parts in zip(*(np.moveaxis(x, axis, 0)[:: -1 if back else 1] for x, axis, back in scanned), strict=True):
        results = call(values, [*carried, *map(np.asarray, parts)])
        carried = results[: len(carried)]
        rounds.append(results[len(carried) :])
    stacks = _stacked(rounds, step.attributes["body"], len(carried))
    placed = zip(stacks, listed("scan_output_axes"), listed("scan_output_directions"), strict=False)
    return [*carried, *(np.moveaxis(y[:: -1 if back else 1], 0, axis) for y, axis, back in placed)]


def repeats_a_body(step: Step) -> bool:
    return step.op == "Loop" or (step.op == "Scan" and step.opset >= 9)


def repeating(step: Step, call: BodyCall) -> Runner:
    return lambda values: (_loop if step.op == "Loop" else _scan)(step, call, values)
