"""The formulas of the recurrent cells, with their gates in ONNX's order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fastnorm._simd.elementary import sigmoid, tanh
from fastnorm._simd.math import relu
from fastnorm._simd.value import Value, fma


class Terms(NamedTuple):
    """What a stage has for a vector of hidden units."""

    gates: Sequence[Value]
    projected: Value  # of its last gate
    hidden: Value
    memory: Value  # an LSTM's cell, or a GRU's update gate between its stages
    hidden_bias: Value


class Stage(NamedTuple):
    """One product with the weight, and what follows it. A step's last stage makes the hidden state."""

    activations: Sequence[Callable[[Value], Value] | None]  # of each gate's sum; None leaves the bare product
    formula: Callable[[Terms], Sequence[Value]]  # gives what the next stage multiplies, and perhaps a new memory
    first_gate: int = 0


class Cell(NamedTuple):
    stages: Sequence[Stage]
    states: int = 1  # 2 if the memory is one

    @property
    def gates(self) -> int:
        return sum(len(stage.activations) for stage in self.stages)


def _lstm(terms: Terms) -> Sequence[Value]:
    enter, leave, keep, candidate = terms.gates
    memory = fma(keep, terms.memory, enter * candidate)
    return leave * tanh(memory), memory


def _blend(keep: Value, hidden: Value, candidate: Value) -> Sequence[Value]:
    return [fma(keep, hidden, (1 - keep) * candidate)]


def _reset(terms: Terms) -> Sequence[Value]:
    keep, reset = terms.gates
    return reset * terms.hidden, keep


def _update(terms: Terms) -> Sequence[Value]:
    return _blend(terms.memory, terms.hidden, terms.gates[0])


def _reset_and_update(terms: Terms) -> Sequence[Value]:
    keep, reset, product = terms.gates
    return _blend(keep, terms.hidden, tanh(fma(reset, product + terms.hidden_bias, terms.projected)))


CELLS = {
    "lstm": Cell([Stage([sigmoid, sigmoid, sigmoid, tanh], _lstm)], states=2),
    "gru": Cell([Stage([sigmoid, sigmoid], _reset), Stage([tanh], _update, first_gate=2)]),
    "gru_reset_after": Cell([Stage([sigmoid, sigmoid, None], _reset_and_update)]),
    "tanh": Cell([Stage([tanh], lambda terms: terms.gates)]),
    "relu": Cell([Stage([relu], lambda terms: terms.gates)]),
}
