"""Branches, loops, functions, recurrent layers, and shapes that depend on data, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_text import InferenceSession, assert_agree, by_runtime, is_native, model_of
from support import normal

f32 = np.float32


def check(model, *feeds, tolerance=1e-5):
    session = InferenceSession(model)
    for feed in *feeds, feeds[0]:
        assert_agree(session.run(None, feed), by_runtime(model, feed), tolerance)
    assert is_native(session)


def test_a_branch_and_a_length_that_depend_on_data():
    text = """g (float[n] x) => (float[m] y) {
        is_small = Less(x, two)  small = Compress(x, is_small)  peak = ReduceMax <keepdims = 0> (x)
        goes = Less(peak, two)
        y = If (goes) <
            then_branch = a () => (float[m] kept) { kept = Identity(small) },
            else_branch = b () => (float[m] doubled) { doubled = Concat <axis = 0> (small, x) } > }"""
    check(model_of(text, two=f32(2)), *({"x": f32(x)} for x in ([1, 3, 0], [1, 0], [5], [0, 1, 1, 7])))


def test_a_branch_that_is_not_taken_may_be_one_that_would_fail():
    text = """g (float[n] x) => (float[m] y) {
        size = Size(x)  is_long = Greater(size, four)
        y = If (is_long) <
            then_branch = a () => (float[m] fifth) { fifth = Gather(x, places) },
            else_branch = b () => (float[m] all) { all = Neg(x) } > }"""
    check(model_of(text, four=4, places=[4]), *({"x": np.arange(n, dtype=f32)} for n in (2, 6, 4, 5)))


@pytest.mark.parametrize("bounds", ["count, yes", 'count, ""', '"", yes'])
def test_a_loop_that_grows_its_state_until_it_has_enough(rng, bounds):
    text = f"""g (float[n, 3] x, int64 count) => (float[m, 3] y, float[k] totals) {{
        y, totals = Loop ({bounds}, x) <body = b (int64 at, bool go, float[?, 3] rows)
            => (bool more, float[?, 3] grown, float total) {{
            row = Gather(rows, at)  product = MatMul(row, w)  new = Unsqueeze(product, first)
            grown = Concat <axis = 0> (rows, new)  total = ReduceSum <keepdims = 0> (new)
            more = Less(at, three) }}> }}"""
    model = model_of(text, w=normal(rng, (3, 3)), first=[0], three=3, yes=True)
    check(model, *({"x": normal(rng, (n, 3)), "count": np.array(count)} for n, count in [(1, 2), (2, 9), (3, 0)]))


def test_a_scan_backwards_along_a_later_axis(rng):
    text = """g (float[3] start, float[3, n] x) => (float[3] last, float[3, n] y) {
        last, y = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], body = b (float[3] old, float[3] part) => (float[3] new, float[3] out) {
                scaled = Mul(old, start)  new = Add(scaled, part)  out = Neg(new) }> }"""
    check(model_of(text), *({"start": normal(rng, 3), "x": normal(rng, (3, n))} for n in (4, 1)))


def test_local_functions_with_attributes_at_an_old_opset(rng):
    head = '<domain: "local", opset_import: ["": 12, "local": 1]>'
    text = f"""g (float[n, 2, 3] x) => (float[n, 2, 3] y) {{
        a = local.outer <from = 2> (x)  y = local.outer <from = 1> (a) }}
        {head} outer <from> (x) => (y) {{ t = local.inner <axis: int = @from> (x)  y = Add(t, x) }}
        {head} inner <axis> (x) => (y) {{ y = Softmax <axis: int = @axis> (x) }}"""
    check(model_of(text, 12), {"x": normal(rng, (2, 2, 3))})


def recurrent(rng, op, attributes, is_fed=False, dtype=f32, hidden=20, extra=""):
    """A model, and a feed for it."""
    gates, ways = {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * hidden, 1 + ("bidirectional" in attributes)
    shapes = {"w": (ways, gates, 5), "r": (ways, gates, hidden), "b": (ways, 2 * gates), "p": (ways, 3 * hidden)}
    weights = {name: normal(rng, shape, dtype) / 3 for name, shape in shapes.items()}
    feed = {"x": normal(rng, (6, 3, 5), dtype), "h": normal(rng, (ways, 3, hidden), dtype)}
    feed |= {"r": weights.pop("r")} if is_fed else {}
    kind, outputs = "float" if dtype is f32 else "float16", ["y", "last", "cell"][: 2 + (op == "LSTM")]
    inputs = ", ".join(f"{kind}[?, ?, ?] {name}" for name in feed)
    node = f"{', '.join(outputs)} = {op} <hidden_size = {hidden}, {attributes}> (x, w, r, b, lengths, h{extra})"
    text = f"g ({inputs}, int32[n] lengths) => ({', '.join(f'{kind}[] {name}' for name in outputs)}) {{ {node} }}"
    return model_of(text, **weights), feed | {"lengths": np.int32([6, 2, 4])}


@pytest.mark.parametrize(
    ("op", "attributes", "options"),
    [
        ("LSTM", 'direction = "bidirectional"', {}),
        ("LSTM", 'direction = "forward"', {"is_fed": True}),
        ("LSTM", 'direction = "forward"', {"dtype": np.float16}),
        ("GRU", 'direction = "reverse"', {}),
        ("GRU", 'direction = "bidirectional", linear_before_reset = 1', {"is_fed": True}),
        ("RNN", 'activations = ["Relu"]', {}),
    ],
)
def test_a_recurrent_layer(rng, op, attributes, options):
    check(*recurrent(rng, op, attributes, **options), tolerance=2e-3 if "dtype" in options else 1e-5)


@pytest.mark.parametrize(
    ("attributes", "extra"),
    [("clip = 0.5", ""), ('activations = ["Relu", "Tanh", "Tanh"]', ""), ("layout = 0", ", h, p")],
)
def test_a_cell_that_onnx_s_own_code_would_get_wrong_is_refused(rng, attributes, extra):
    model, feed = recurrent(rng, "LSTM", attributes, extra=extra)
    with pytest.raises(NotImplementedError, match="LSTM"):
        InferenceSession(model).run(None, feed)
