"""``python -m fastnorm bench`` and ``warmup`` on a small ONNX file."""

import json
import sys

import numpy as np
import pytest
from processes import run_alone

import fastnorm
from fastnorm.__main__ import main
from fastnorm._cli import bench

onnx = pytest.importorskip("onnx")

MODEL = """<ir_version: 8, opset_import: ["": 17]>
pooled (int64[batch, length] ids, float[batch, length] mask) => (float[batch, 24] y) <int64[1] last = {-1}, int64[1] along = {1}> {
    x = Gather(table, ids)
    normal = LayerNormalization(x, scale)
    weights = Unsqueeze(mask, last)
    kept = Mul(normal, weights)
    y = ReduceSum<keepdims = 0>(kept, along)
}"""  # noqa: E501
TABLE = np.random.default_rng(0).standard_normal((9, 24), np.float32)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "best_time", lambda call, seconds: 1.0)
    monkeypatch.setattr(bench, "_PAUSE", 0)
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (TABLE, TABLE[0]), ("table", "scale")))
    onnx.save(model, tmp_path / "model.onnx")
    return str(tmp_path / "model.onnx")


def test_bench_reports_and_profiles_without_a_peer(path, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["bench", path, "--shape", "ids=8x5", "--trace", str(tmp_path / "trace.json")]) == 0
    printed = capsys.readouterr().out
    for words in "8x5 float32", "1 native program", "GB/s", "1000.000 ms", "not installed":
        assert words in printed
    assert "norm" in {span["name"] for span in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}


def test_bench_compares_with_onnx_runtime(path, capsys):
    pytest.importorskip("onnxruntime")
    assert main(["bench", path]) == 0
    printed = capsys.readouterr().out
    assert "1.00x fastnorm's time" in printed
    assert float(printed.split()[-1]) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ("bench {} --shape ids=8by5", "8by5"),
        ("bench {} --shape tokens=8x5", "choose from ids, mask"),
        ("bench {} --shape ids=8", "(8,)"),
        ("bench {} --shape ids=999999999x999999999", "allocate"),
        ("bench absent.onnx", "absent.onnx"),
        ("warmup absent.onnx", "absent.onnx"),
    ],
)
def test_usage_errors(path, capsys, arguments, word):
    with pytest.raises(SystemExit, match="2"):
        main([each.format(path) for each in arguments.split()])
    assert word in capsys.readouterr().err


def warm_up_and_run_other_shapes(path):
    from fastnorm.onnx import InferenceSession

    assert main(["warmup", path]) == 0
    opened, rng, session = [], np.random.default_rng(0), InferenceSession(path)
    sys.addaudithook(lambda name, args: name == "open" and str(args[0]).endswith(".kernel") and opened.append(args[0]))
    rows = fastnorm.reference.layer_norm(TABLE, TABLE[0])
    for threads, *shape in (1, 1, 1), (2, 5, 1), (2, 1, 5000), (7, 300, 2), (16, 33, 129):
        ids, mask = rng.integers(9, size=shape), rng.random(shape, np.float32)
        with fastnorm.num_threads(threads):
            (y,) = session.run(None, {"ids": ids, "mask": mask})
        np.testing.assert_allclose(y, (rows[ids] * mask[..., None]).sum(1), 1e-4, 1e-3)
    assert not opened


def test_after_warmup_no_shape_needs_another_kernel(path):
    run_alone(warm_up_and_run_other_shapes, path)
