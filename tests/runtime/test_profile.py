"""`fastnorm.profile` names what ran, changes no result, and leaves nothing behind."""

import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import normal

import fastnorm as fn
from fastnorm._runtime.program import built_ins


def spans(profile, tmp_path):
    profile.save(tmp_path / "trace.json")
    return json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_array_calls(rng, tmp_path):
    x, weight = normal(rng, (40, 64)), fn.pack_weight(normal(rng, (96, 64)))
    expected, execute = fn.layer_norm(fn.linear(x, weight)), built_ins.execute
    with fn.profile() as profile:
        with fn.profile() as inner:
            y = fn.linear(x, weight)
        assert_array_equal(fn.layer_norm(y), expected)
        with pytest.raises(ValueError, match="shape"):
            fn.linear(y, weight)
    fn.silu(x)
    assert built_ins.execute is execute
    product, norm = spans(profile, tmp_path)
    assert (product["name"], product["args"]["flops"]) == ("linear", 2 * 40 * 64 * 96)
    assert (norm["name"], norm["args"]["bytes"]) == ("layer_norm", 2 * y.nbytes)
    assert 0 <= product["ts"] < product["ts"] + product["dur"] <= norm["ts"]
    assert all(word in str(profile) for word in ("linear", "layer_norm", "GFLOP/s", "GB/s"))
    assert "layer_norm" not in str(inner)


def test_an_empty_block():
    with fn.profile() as profile:
        pass
    assert "No kernel" in str(profile)


def test_a_session_by_node_and_for_each_size(tmp_path):
    onnx, adapter = pytest.importorskip("onnx"), pytest.importorskip("fastnorm.onnx")
    text = (
        '<opset_import: ["": 20]> g (float[n, 8] x, float[8, 4] w) => (float[n, 4] y) { p = MatMul(x, w) y = Tanh(p) }'
    )
    session = adapter.InferenceSession(onnx.parser.parse_model(text))
    with fn.profile() as profile:
        for rows in 3, 5:
            session.run(None, {"x": np.ones((rows, 8), np.float32), "w": np.ones((8, 4), np.float32)})
    found = [(each["name"], each["args"]["flops"]) for each in spans(profile, tmp_path)]
    assert found == [("matmul", 192), ("elementwise", 0), ("matmul", 320), ("elementwise", 0)]
    assert "p (matmul)" in str(profile)


def test_a_model_by_layer():
    torch, adapter = pytest.importorskip("torch"), pytest.importorskip("fastnorm.torch")
    model = adapter.optimize(
        torch.nn.ModuleDict({"net": torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(4, 4)))})
    )
    model["net"](torch.ones(2, 4))
    with fn.profile() as profile:
        model["net"](torch.ones(2, 4))
    assert "0.*: linear" in str(profile)


def test_no_python_runs_between_launches():
    """Ctrl-C would be raised there, and get lost."""
    x, called = np.ones(8, np.float32), []
    fn.silu(x)
    with fn.profile():
        execute = built_ins.execute.execute

        def watched(*arguments):
            sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame))
            try:
                return execute(*arguments)
            finally:
                sys.setprofile(None)

        built_ins.execute.execute = watched
        fn.silu(x)
        built_ins.execute.execute = execute
    assert not called


def test_entering_again_adds_up_and_no_product_has_a_false_rate(tmp_path):
    a, profile = np.ones((8, 64), np.float32), fn.profile()
    with profile:
        fn.matmul(a, a, transpose_a=True)
    with profile:
        fn.linear_backward(a[:, :8], a, a)
    first, second = spans(profile, tmp_path)
    assert 0 <= first["ts"] < second["ts"]
    assert first["args"]["flops"] == 2 * 64 * 8 * 64
    assert "GB/s" not in repr(profile)
    assert "linear_backward" in repr(profile)
