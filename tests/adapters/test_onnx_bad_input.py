"""What is wrong with a feed or a file is named, and leaves a session usable."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx_text import InferenceSession, model_of, onnx, session_of

f32 = np.float32
TABLE = np.arange(600, dtype=f32).reshape(300, 2)
PICK = "g (int64[n, 1] ids) => (y) { [pick] y = Gather(table, ids) }"


@pytest.mark.parametrize(
    ("outputs", "feed", "error", "text"),
    [
        (None, {}, ValueError, "lacks .*ids"),
        (None, {"ids": [[1]], "mask": [1]}, ValueError, "no input 'mask'"),
        (["z"], {"ids": [[1]]}, ValueError, "no output 'z'"),
        (None, {"ids": np.int32([[1]])}, TypeError, "'ids' has type int32"),
        (None, {"ids": [[1.5]]}, TypeError, "'ids' has type float64"),
        (None, {"ids": None}, TypeError, "'ids'"),
        (None, {"ids": [1]}, ValueError, "'ids' has shape"),
        (None, {"ids": [[1, 2]]}, ValueError, "'ids' has shape"),
        (None, {"ids": [[1], []]}, ValueError, "'ids'"),
        (None, [[[1]]], TypeError, "dict"),
        *((None, {"ids": [[0], [at]]}, IndexError, f"{at} .*'pick'") for at in (300, -301, 2**63 - 1, -(2**63))),
    ],
)
def test_a_wrong_call(outputs, feed, error, text):
    session = session_of(PICK, table=TABLE)
    with pytest.raises(error, match=text):
        session.run(outputs, feed)
    assert_array_equal(session.run(None, {"ids": [[299]]})[0], [TABLE[-1:]])


def test_sizes_that_do_not_fit_each_other_name_the_node():
    session = session_of("g (float[n] a, float[n] b) => (y) { [total] y = Add(a, b) }")
    for _ in range(2):
        with pytest.raises(ValueError, match=r"'total'.*broadcast"):
            session.run(None, {"a": [1, 2], "b": [1, 2, 3]})
        assert_array_equal(session.run(None, {"a": [1, 2], "b": [1, 2]})[0], [2, 4])


@pytest.mark.parametrize("op", ["GatherElements(x, at)", "ScatterElements(x, at, x)"])
def test_an_index_out_of_range(op):
    with pytest.raises(IndexError, match="index 2 "):
        session_of(f"g (float[n] x, int64[n] at) => (y) {{ y = {op} }}").run(None, {"x": [1, 2], "at": [0, 2]})


@pytest.mark.parametrize(
    ("nodes", "error", "text"),
    [
        ("y = local.Mystery(x)", NotImplementedError, "Mystery"),
        ("y = Mystery(x)", NotImplementedError, "Mystery"),
        ("y = Add(x, lost)", ValueError, "'lost'"),
        ("z = Neg(x)", ValueError, "'y'"),
        ("z = Neg(y) y = Add(x, z)", ValueError, "own result"),
        ("y = Add(x)", ValueError, "1 inputs"),
        ("y = Where(x, , x)", ValueError, "input 1"),
        ("y = Cast(x)", ValueError, "'to'"),
        ("y = Softmax <axis = 0.5> (x)", ValueError, "'axis'"),
    ],
)
def test_a_graph_that_cannot_run_is_refused_when_it_is_opened(nodes, error, text):
    with pytest.raises(error, match=text):
        session_of(f"g (float[1] x) => (y) {{ {nodes} }}")


def test_a_damaged_file():
    model = model_of(PICK, table=TABLE)
    whole = model.SerializeToString()
    for damaged in b"", b"no model at all", whole[:-1000], whole.replace(b"Gather", b"Ga\xffher"):
        with pytest.raises(ValueError, match="damaged"):
            InferenceSession(damaged)
    for sizes in [301, 2], [-300, -2], [2**40, 2**40]:
        model.graph.initializer[0].dims[:] = sizes
        with pytest.raises(ValueError, match=r"'table'.*damaged"):
            InferenceSession(model)


@pytest.mark.parametrize(("last", "calls"), [("Neg(x)", 2), ("local.f0(x)", 1)], ids=["doubling", "recursive"])
def test_functions_that_would_never_be_written_out(last, calls):
    bodies = [
        *(f"t = local.f{at + 1}(x) y = {f'local.f{at + 1}' if calls == 2 else 'Neg'}(t)" for at in range(50)),
        f"y = {last}",
    ]
    head = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    functions = " ".join(f"{head} f{at} (x) => (y) {{ {body} }}" for at, body in enumerate(bodies))
    with pytest.raises(ValueError, match="nodes"):
        session_of(f"g (float[1] x) => (y) {{ y = local.f0(x) }} {functions}")


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("node", ["ConstantOfShape(size)", "Expand(x, size)", "Tile(x, size)", "Pad(x, size, , first)"])
@pytest.mark.parametrize("size", [2**40, 2**62])
def test_a_value_of_absurd_size(node, is_fed, size):
    given = {"size": np.int64([size, size])}
    text = f"g (float[1, 1] x{', int64[2] size' * is_fed}) => (y) {{ [huge] y = {node} }}"
    session = session_of(text, first=[0], **{} if is_fed else given)
    with pytest.raises(ValueError, match="'huge'"):
        session.run(None, {"x": [[1]], **(given if is_fed else {})})
    if is_fed:
        assert session.run(None, {"x": [[1]], "size": [2, 2]})[0].size in (4, 5)
        with pytest.raises(ValueError, match="'huge'"):
            session.run(None, {"x": [[1]], **given})


def test_external_data_that_is_elsewhere_missing_or_short(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path, outside = folder / "model.onnx", tmp_path / "outside"
    onnx.save(model_of(PICK, table=TABLE), path, save_as_external_data=True, location="data")
    model = onnx.load(path, load_external_data=False)
    with pytest.raises(ValueError, match="path"):
        InferenceSession(path.read_bytes())
    (folder / "link").symlink_to((folder / "data").rename(outside))
    (folder / "short").write_bytes(bytes(100))
    faults = dict.fromkeys(["../outside", str(outside), "link"], "within the model's folder")
    for location, text in (faults | {"data": "no file", "short": "beyond the end"}).items():
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(FileNotFoundError if location == "data" else ValueError, match=text):
            InferenceSession(path)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"providers": ["CUDAExecutionProvider"]}, "providers"),
        ({"quantize": "q3"}, "q3"),
        ({"quantize": {"w*": "int8"}}, "pattern"),
    ],
)
def test_a_wrong_option(options, text):
    with pytest.raises(ValueError, match=text):
        InferenceSession(model_of(PICK, table=TABLE), **options)
