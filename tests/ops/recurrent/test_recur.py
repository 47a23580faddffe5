"""Recurrent layers against their formulas in float64, and against ONNX Runtime."""

import numpy as np
import pytest
from calls import same_bits
from numpy.testing import assert_allclose
from planner_checks import VIEWS, each_team, fenced

import fastnorm as fn
from fastnorm._ops.recurrent.plan import pack_recurrent, recur
from fastnorm._plan import recipes
from fastnorm._plan.operation import operation
from fastnorm._plan.roles import OptionalWords, Words
from fastnorm._runtime import tuning

GATES = {"lstm": 4, "gru": 3, "gru_reset_after": 3, "tanh": 1, "relu": 1}


@operation
def recur_into(
    plan,
    projected: Words,
    weight: Words,
    bias: OptionalWords,
    initial: Words,
    lengths: OptionalWords,
    out: Words,
    *,
    cell,
    reverse,
):
    recur(plan, projected, weight, bias, initial, lengths, out, cell, reverse)
    return out


def run(cell, projected, weight, bias, initial, lengths=None, reverse=False):
    out = fenced(np.full((len(projected) + len(initial), *initial.shape[1:]), np.nan, projected.dtype))
    recur_into((cell, reverse), projected, fenced(pack_recurrent(weight, cell)), bias, initial, lengths, out)
    return out


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def next_states(cell, x, weights, bias, hidden, memory=None):
    gates = x + weights @ hidden
    if cell == "lstm":
        memory = sigmoid(gates[2]) * memory + sigmoid(gates[0]) * np.tanh(gates[3])
        return sigmoid(gates[1]) * np.tanh(memory), memory
    if GATES[cell] == 1:
        return np.tanh(gates) if cell == "tanh" else np.maximum(gates, 0)
    keep, reset = sigmoid(gates[:2])
    product = weights[2] @ (reset * hidden) if cell == "gru" else reset * (weights[2] @ hidden + bias)
    return [keep * hidden + (1 - keep) * np.tanh(x[2] + product)]


def exact(cell, projected, weight, bias, initial, lengths=None, reverse=False):
    (steps, batch, _), hidden = projected.shape, weight.shape[1]
    out, weights = np.zeros((steps + len(initial), batch, hidden)), weight.reshape(-1, hidden, hidden).astype(float)
    for row in range(batch):
        states, times = initial[:, row], range(steps if lengths is None else min(lengths[row], steps))
        for time in reversed(times) if reverse else times:
            x = projected[time, row].reshape(-1, hidden)
            states = next_states(cell, x, weights, 0 if bias is None else bias, *states)
            out[time, row] = states[0]
        out[steps:, row] = states if times or lengths is None else 0
    return out


def draw(rng, cell, steps, batch, hidden, dtype=np.float32):
    width = GATES[cell] * hidden
    shapes = (steps, batch, width), (width, hidden), (hidden,), (1 + (cell == "lstm"), batch, hidden)
    projected, weight, bias, initial = (fenced(rng.standard_normal(shape).astype(dtype)) for shape in shapes)
    return projected, weight / hidden**0.5, bias if cell == "gru_reset_after" else None, initial


def check(*arguments):
    out = run(*arguments)
    tolerance = 100 * np.finfo(out.dtype).eps
    assert_allclose(out, exact(*arguments), tolerance, tolerance, equal_nan=False)
    return out


@pytest.mark.parametrize(
    ("cell", "dtype"),
    [
        pytest.param("lstm", np.float32, marks=pytest.mark.every_kernel),
        *((cell, np.float32) for cell in list(GATES)[1:]),
        ("gru", np.float64),
    ],
)
def test_each_cell_in_both_directions(rng, cell, dtype):
    for steps, batch, hidden in (1, 1, 1), (4, 1, 150), (3, 7, 16), (5, 50, 21), (2, 13, 67), (0, 2, 3), (2, 0, 3):
        arrays = draw(rng, cell, steps, batch, hidden, dtype)
        for reverse in False, True:
            check(cell, *arrays, None, reverse)
            check(cell, *arrays, fenced(rng.integers(-1, steps + 2, batch)), reverse)


@pytest.mark.parametrize("layout", VIEWS)
def test_any_strides(rng, layout):
    *arrays, lengths = *draw(rng, "gru_reset_after", 3, 4, 10), np.int32([3, 1, 0, 2])
    check("gru_reset_after", *map(layout, arrays), layout(lengths))


def test_nothing_past_a_row_s_length_is_used(rng):
    projected, *others = draw(rng, "lstm", 4, 2, 9)
    projected[2:, 0] = np.nan
    for reverse in False, True:
        check("lstm", projected, *others, np.array([2, 4]), reverse)


def test_a_missing_hidden_bias_is_zero(rng):
    projected, weight, _, initial = draw(rng, "gru_reset_after", 2, 2, 5)
    check("gru_reset_after", projected, weight, None, initial)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("is_patient", [True, False])
def test_the_bits_depend_on_neither_the_threads_nor_the_batch(rng, monkeypatch, cell, is_patient):
    if not is_patient:  # a thread then leaves as soon as it would wait
        monkeypatch.setattr(tuning.Recurrent, "PAUSES", -(1 << 40))
    recipes.forget()
    for batch, hidden in (3, 200), (300, 24):
        projected, weight, bias, initial = draw(rng, cell, 20, batch, hidden)
        results = [run(cell, projected, weight, bias, initial) for _ in each_team()]
        assert same_bits(results[1:], results[:-1])
        with fn.num_threads(1):
            assert same_bits([check(cell, projected[:, 1:2], weight, bias, initial[:, 1:2])], [results[0][:, 1:2]])
    recipes.forget()


@pytest.mark.parametrize("cell", ["lstm", "gru", "gru_reset_after", "tanh"])
def test_gates_and_lengths_mean_what_they_do_to_onnx_runtime(rng, cell):
    onnxruntime, helper = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.helper")
    (projected, weight, bias, initial), lengths = draw(rng, cell, 3, 3, 5), np.int32([2, 0, 3])
    biases = np.zeros((1, 2 * len(weight)), np.float32)
    biases[0, -5:] = 0 if bias is None else bias
    feed = {"x": projected, "w": np.eye(len(weight), dtype=np.float32)[None], "r": weight[None], "b": biases}
    feed |= {"n": lengths, **dict(zip("hc", initial[:, None], strict=False))}
    outputs, options = ["y", "y_h", "y_c"][: 1 + len(initial)], {"linear_before_reset": 1} if bias is not None else {}
    op = {4: "LSTM", 3: "GRU", 1: "RNN"}[GATES[cell]]
    node = helper.make_node(op, feed, outputs, hidden_size=5, direction="reverse", **options)
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feed.items()
    ]
    graph = helper.make_graph([node], cell, inputs, list(map(helper.make_empty_tensor_value_info, outputs)))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    y, *finals = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    out = run(cell, projected, weight, bias, initial, lengths, True)
    assert_allclose(out, np.concatenate([y[:, 0], *finals]), atol=1e-5)


def test_a_weight_of_another_shape_or_type_is_refused():
    with pytest.raises(ValueError, match=r"expected \(4 \* hidden, hidden\)"):
        pack_recurrent(np.ones((6, 2), np.float32), "lstm")
    with pytest.raises(TypeError, match="float16"):
        pack_recurrent(np.ones((8, 2), np.float16), "lstm")
