"""LSTM, GRU and RNN."""

from fastnorm._graph import layers, moves
from fastnorm._graph.ir import Node, require
from fastnorm.onnx._operators.site import Site, Table

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_CELLS = {  # by the operator and its activations
    ("LSTM", "sigmoid", "tanh", "tanh"): "lstm",
    ("GRU", "sigmoid", "tanh"): "gru",
    ("RNN", "tanh"): "tanh",
    ("RNN", "relu"): "relu",
}


def _cell(at: Site, direction: int) -> str:
    usual = next(key for key in _CELLS if key[0] == at.step.op)
    names = [each.decode().lower() for each in at.get("activations") or ()]
    count = len(usual) - 1
    key = (at.step.op, *names[direction * count : (direction + 1) * count]) if names else usual
    require(key in _CELLS and not at.get("clip") and not at.get("input_forget"), "its cell is an unusual one")
    return "gru_reset_after" if at.get("linear_before_reset") else _CELLS[key]


def _recurrent(
    at: Site, x: Node, w: Node, r: Node, b: Node | None = None, lengths: Node | None = None, *rest: Node | None
) -> list[Node]:
    *initial, peepholes = (*rest, None, None, None)[:3]
    require(peepholes is None, "it has peepholes")
    initial = initial[: 1 + (at.step.op == "LSTM")]
    if at.get("layout"):
        x, *initial = (each and moves.move_axis(each, 0, 1) for each in (x, *initial))  # type: ignore[assignment]
    (steps, batch, _), hidden, runs = x.shape, r.shape[-1], []
    for index, reverse in enumerate(at.choice("direction", _DIRECTIONS)):
        cell, bias, hidden_bias = _cell(at, index), None, None
        if b:
            bias, second = moves.split(moves.select(b, 0, index), 0, [r.shape[1]] * 2)
            if cell == "gru_reset_after":  # the candidate's second bias is reset with the state
                hidden_bias = moves.narrow(second, 0, 2 * hidden, hidden)
                second = moves.concat(
                    [moves.narrow(second, 0, 0, 2 * hidden), moves.full(at.graph, [hidden], 0, b.dtype)], 0
                )
            bias = bias + second
        zeros = moves.full(at.graph, (batch, hidden), 0, x.dtype)
        states = moves.stack([moves.select(each, 0, index) if each else zeros for each in initial], 0)
        projected = layers.linear(x, moves.select(w, 0, index), bias)
        runs.append(
            layers.recurrence(projected, moves.select(r, 0, index), hidden_bias, states, lengths, cell, reverse)
        )
    y = moves.stack([moves.narrow(run, 0, 0, steps) for run in runs], 1)
    finals = [moves.stack([moves.select(run, 0, steps + state) for run in runs], 0) for state in range(len(initial))]
    if at.get("layout"):
        return [moves.move_axis(y, 2, 0), *(moves.move_axis(each, 0, 1) for each in finals)]
    return [y, *finals]


OPERATORS: Table = dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent)
