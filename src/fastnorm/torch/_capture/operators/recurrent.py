"""LSTM, GRU and RNN."""

import functools
from collections.abc import Sequence
from typing import Any

from fastnorm._graph import layers, moves
from fastnorm._graph.ir import Node, require
from fastnorm.torch._capture.operators.call import Call, Table

# Which of PyTorch's gates each of the kernel's is.
_GATES = {"lstm": (0, 3, 1, 2), "gru_reset_after": (1, 0, 2), "tanh": (0,), "relu": (0,)}


def _direction(cell: str, x: Node, initial: Node, parameters: Sequence[Node], reverse: bool) -> Node:
    def reordered(whole: Node) -> Node:
        gates = moves.split(whole, 0, [initial.shape[-1]] * len(_GATES[cell]))
        return moves.concat([gates[index] for index in _GATES[cell]], 0)

    input_weight, hidden_weight, *biases = map(reordered, parameters)
    bias = candidate_bias = None
    if biases and cell == "gru_reset_after":  # the candidate's second bias is reset with the state
        hidden = initial.shape[-1]
        of_gates, candidate_bias = moves.split(biases[1], 0, [2 * hidden, hidden])
        bias = biases[0] + moves.pad(of_gates, [(0, hidden)])
    elif biases:
        bias = biases[0] + biases[1]
    projected = layers.linear(x, input_weight, bias)
    return layers.recurrence(projected, hidden_weight, candidate_bias, initial, None, cell, reverse)


def _stack(
    cell: str,
    at: Call,
    x: Node,
    initial: Any,
    parameters: Sequence[Node],
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Node]:
    require(not isinstance(parameters, Node), "its sequences are packed")
    states, directions = initial if cell == "lstm" else [initial], 1 + bidirectional
    each = 4 if has_biases else 2
    require(len(parameters) == each * depth * directions, "it projects its state")
    x = moves.move_axis(x, 0, 1) if batch_first else x
    steps, runs = x.shape[0], list[Node]()
    require(steps > 0, "it has no steps")
    for index in range(depth * directions):
        start = moves.stack([moves.select(state, 0, index) for state in states], 0)
        runs.append(_direction(cell, x, start, parameters[index * each :][:each], reverse=bool(index % directions)))
        if len(runs) % directions == 0:
            x = moves.concat([moves.narrow(run, 0, 0, steps) for run in runs[-directions:]], 2)
    finals = [moves.stack([moves.select(run, 0, steps + state) for run in runs], 0) for state in range(len(states))]
    return [moves.move_axis(x, 0, 1) if batch_first else x, *finals]


def _step(cell: str, at: Call, x: Node, initial: Any, *parameters: Node | None) -> Any:
    start = moves.stack(initial if cell == "lstm" else [initial], 0)
    run = _direction(cell, moves.unsqueeze(x, 0), start, [each for each in parameters if each], reverse=False)
    return [moves.select(run, 0, 1), moves.select(run, 0, 2)] if cell == "lstm" else moves.select(run, 0, 1)


_CELLS = {"lstm": "lstm", "gru": "gru_reset_after", "rnn_tanh": "tanh", "rnn_relu": "relu"}
STACKS: Table = {name: functools.partial(_stack, cell) for name, cell in _CELLS.items()}
OPERATORS: Table = STACKS | {f"{name}_cell": functools.partial(_step, cell) for name, cell in _CELLS.items()}
