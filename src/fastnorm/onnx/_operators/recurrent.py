"""LSTM, GRU and RNN."""

from fastnorm._graph import layers, moves
from fastnorm._graph.composites import widened
from fastnorm._graph.ir import Node, RefusalError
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
    if key not in _CELLS or at.get("clip") or at.get("input_forget"):
        raise NotImplementedError(f"{at.step} has activations, a clip or coupled gates that ONNX's own code ignores")
    return "gru_reset_after" if at.get("linear_before_reset") else _CELLS[key]


def _recurrent(
    at: Site, x: Node, w: Node, r: Node, b: Node | None = None, lengths: Node | None = None, *rest: Node | None
) -> list[Node]:
    *initial, peepholes = (*rest, None, None, None)[:3]
    directions = at.choice("direction", _DIRECTIONS)
    cells = [_cell(at, index) for index in range(len(directions))]
    if peepholes and not (peepholes.constant and not peepholes.constant.array().any()):
        if lengths and any(each != x.shape[at.get("layout", 0)] for each in at.values(lengths)[0]):
            raise NotImplementedError(f"{at.step} has both peepholes and lengths, which ONNX's own code ignores")
        raise RefusalError("it has peepholes")
    dtype, x, w, r, b = x.dtype, widened(x), widened(w), widened(r), b and widened(b)
    initial = [each and widened(each) for each in initial[: 1 + (at.step.op == "LSTM")]]
    if at.get("layout"):
        x, *initial = (each and moves.move_axis(each, 0, 1) for each in (x, *initial))  # type: ignore[assignment]
    (steps, batch, _), hidden, runs = x.shape, r.shape[-1], []
    for index, reverse in enumerate(directions):
        cell, bias, hidden_bias = cells[index], None, None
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
        y, finals = moves.move_axis(y, 2, 0), [moves.move_axis(each, 0, 1) for each in finals]
    return [each.cast(dtype) for each in (y, *finals)]


OPERATORS: Table = dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent)
