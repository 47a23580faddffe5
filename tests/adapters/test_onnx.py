"""``fastnorm.onnx`` against ONNX's own evaluator and ONNX Runtime."""

import doctest
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import fastnorm

onnx = pytest.importorskip("onnx")
adapter = pytest.importorskip("fastnorm.onnx")
ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

FUNCTIONS = {
    "LayerNormalization": "layer_norm",
    "RMSNormalization": "rms_norm",
    "MatMul": "matmul",
    "Softmax": "softmax",
    "Gelu": "gelu",
    "Conv": "conv3d",
    "ConvTranspose": "conv_transpose3d",
}
VOLUME = (2, 4, 4, 5, 6)
SPACING = {"strides": [1, 2, 3], "pads": [0, 1, 2, 1, 0, 1], "dilations": [2, 1, 1]}

# An operator, the shapes of its inputs, and its attributes.
COVERED = [
    ("LayerNormalization", [(3, 4, 7), (7,), (7,)], {}),
    ("LayerNormalization", [(3, 4, 7), (4, 7)], {"axis": 1, "epsilon": 0.1}),
    ("RMSNormalization", [(3, 4, 7), (7,)], {}),
    ("RMSNormalization", [(3, 4, 7), (4, 7)], {"axis": -2, "epsilon": 0.1}),
    ("MatMul", [(2, 1, 5, 7), (3, 7, 4)], {}),
    ("MatMul", [(7,), (7,)], {}),
    ("Softmax", [(3, 4, 7)], {}),
    ("Softmax", [(3, 4, 7)], {"axis": 0}),
    ("Gelu", [(3, 7)], {}),
    ("Gelu", [(3, 7)], {"approximate": "tanh"}),
    ("Conv", [VOLUME, (3, 4, 2, 3, 3)], {"auto_pad": "VALID"}),
    ("Conv", [VOLUME, (6, 2, 2, 3, 3), (6,)], {"group": 2, **SPACING}),
    ("ConvTranspose", [VOLUME, (4, 3, 2, 2, 2)], {"kernel_shape": [2, 2, 2]}),
    ("ConvTranspose", [VOLUME, (4, 3, 2, 3, 3), (3,)], {"output_padding": [0, 1, 2], **SPACING}),
]
# ONNX's own evaluator gets this one wrong, so only ONNX Runtime can judge it.
GROUPED_TRANSPOSE = ("ConvTranspose", [VOLUME, (4, 3, 2, 2, 2), (6,)], {"group": 2})
NOT_COVERED = [
    ("LayerNormalization", [(3, 4, 7), (7,)], {"axis": 1}),
    ("LayerNormalization", [(3, 4, 7), (7,), (3, 1, 7)], {}),
    ("RMSNormalization", [(3, 4, 7), (1,)], {}),
    ("Conv", [(*VOLUME, 2), (3, 4, 2, 3, 3, 2)], {"auto_pad": "SAME_LOWER"}),
    ("ConvTranspose", [(1, 2, 2, 3, 2, 2), (2, 3, 2, 1, 2, 2)], {}),
]


def each(cases):
    return pytest.mark.parametrize(("op", "shapes", "attributes"), cases, ids=[case[0] for case in cases])


def one_node(op, shapes, attributes, dtype=np.float32, opset=23):
    """Return a model of one node, and inputs for it."""
    rng, helper = np.random.default_rng(0), onnx.helper
    feeds = {f"x{i}": rng.standard_normal(shape).astype(dtype) for i, shape in enumerate(shapes)}
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    outputs = ["y", "mean", "rstd"] if op == "LayerNormalization" else ["y"]
    graph = helper.make_graph(
        [helper.make_node(op, list(feeds), outputs, **attributes)],
        op,
        [helper.make_tensor_value_info(name, kind, array.shape) for name, array in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feeds


def run_ours(model, feeds, op):
    """Return the outputs, and whether fastnorm computed them."""
    with mock.patch.object(fastnorm, FUNCTIONS[op], wraps=getattr(fastnorm, FUNCTIONS[op])) as spy:
        return ReferenceEvaluator(model, new_ops=adapter.OPERATORS).run(None, feeds), spy.called


def assert_close(results, expected, tolerance):
    for y, wanted in zip(results, expected, strict=True):
        assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
        y, wanted = y.astype(np.float64), wanted.astype(np.float64)
        assert np.abs(y - wanted).max() <= tolerance * np.abs(wanted).max()


@each(COVERED)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-5), (np.float16, 5e-3), (ml_dtypes.bfloat16, 4e-2)]
)
def test_covered_nodes_agree_with_onnx(op, shapes, attributes, dtype, tolerance):
    model, feeds = one_node(op, shapes, attributes, dtype)
    results, used_fastnorm = run_ours(model, feeds, op)
    assert used_fastnorm
    assert_close(results, ReferenceEvaluator(model).run(None, feeds), tolerance)


@each([*COVERED, GROUPED_TRANSPOSE])
def test_covered_nodes_agree_with_onnx_runtime(op, shapes, attributes):
    runtime = pytest.importorskip("onnxruntime")
    model, feeds = one_node(op, shapes, attributes)
    expected = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, feeds)
    assert_close(run_ours(model, feeds, op)[0], expected, 1e-5)


@each(NOT_COVERED)
def test_other_nodes_fall_to_onnx(op, shapes, attributes):
    model, feeds = one_node(op, shapes, attributes)
    results, used_fastnorm = run_ours(model, feeds, op)
    assert not used_fastnorm
    assert_close(results, ReferenceEvaluator(model).run(None, feeds), 0)


def test_integer_matmul_keeps_its_type():
    model, feeds = one_node("MatMul", [(5, 7), (7, 4)], {}, np.int32)
    assert_close(run_ours(model, feeds, "MatMul")[0], [feeds["x0"] @ feeds["x1"]], 0)


def test_a_graph_of_several_nodes(rng):
    model = pytest.importorskip("onnx.parser").parse_model("""
        <opset_import: ["": 23]>
        block (float[5, 8] x, float[8] scale, float[8, 8] w) => (float[5, 8] y) {
            normed = LayerNormalization(x, scale)
            hidden = MatMul(normed, w)
            active = Gelu(hidden)
            total = Add(active, x)
            y = Softmax(total)
        }
    """)
    feeds = {
        name: rng.standard_normal(shape, np.float32) for name, shape in {"x": (5, 8), "scale": 8, "w": (8, 8)}.items()
    }
    assert_close(run_ours(model, feeds, "Gelu")[0], ReferenceEvaluator(model).run(None, feeds), 1e-5)


def test_the_docstring_example():
    assert doctest.testmod(adapter, verbose=False).failed == 0
