"""``fastnorm.onnx`` against ONNX's own evaluator and ONNX Runtime."""

import doctest

import ml_dtypes
import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
adapter = pytest.importorskip("fastnorm.onnx")
ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

IMAGE = (2, 4, 7, 6)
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
BATCH_NORM = [IMAGE, *[(4,)] * 4]
# These run in float32 alone, since each type compiles kernels of its own.
COVERED_IN_FLOAT32 = [
    ("Erf", [(3, 7)], {}),
    ("Erf", [()], {}),
    ("Gemm", [(5, 7), (7, 4)], {}),
    ("Gemm", [(5, 7), (4, 7), (4,)], {"transB": 1}),
    ("Gemm", [(7, 5), (7, 4), (5, 1)], {"transA": 1}),
    ("Gemm", [(5, 7), (7, 4), ()], {}),
    ("Gemm", [(5, 7), (7, 4), (5, 4)], {"beta": 0.0}),
    ("Gemm", [(5, 7), (7, 4), (4,)], {"beta": 2.0}),
    ("Gemm", [(7, 5), (4, 7), (1, 4)], {"transA": 1, "transB": 1, "alpha": 0.5}),
    ("ReduceMean", [(3, 4, 7)], {"keepdims": 0}),
    ("MaxPool", [IMAGE], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
    ("AveragePool", [VOLUME], {"kernel_shape": [2, 3, 2]}),
    ("GlobalMaxPool", [IMAGE], {}),
    ("GlobalAveragePool", [VOLUME], {}),
    ("BatchNormalization", BATCH_NORM, {"epsilon": 0.1}),
    ("BatchNormalization", [(3, 4), *BATCH_NORM[1:]], {}),
    ("InstanceNormalization", [IMAGE, (4,), (4,)], {"epsilon": 0.1}),
    ("GroupNormalization", [IMAGE, (4,), (4,)], {"num_groups": 2, "epsilon": 0.1}),
]
# ONNX's own evaluator gets this one wrong, so only ONNX Runtime can judge it.
GROUPED_TRANSPOSE = ("ConvTranspose", [VOLUME, (4, 3, 2, 2, 2), (6,)], {"group": 2})
UNUSUAL = [
    ("LayerNormalization", [(3, 4, 7), (7,)], {"axis": 1}),
    ("LayerNormalization", [(3, 4, 7), (7,), (3, 1, 7)], {}),
    ("RMSNormalization", [(3, 4, 7), (1,)], {}),
    ("Conv", [(*VOLUME, 2), (3, 4, 2, 3, 3, 2)], {"auto_pad": "SAME_LOWER"}),
    ("ConvTranspose", [(1, 2, 2, 3, 2, 2), (2, 3, 2, 1, 2, 2)], {}),
    ("ReduceMean", [(3, 7)], {"noop_with_empty_axes": 1}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "dilations": [2, 1]}),
    ("AveragePool", [IMAGE], {"kernel_shape": [2, 2], "dilations": [2, 1]}),
    ("AveragePool", [IMAGE], {"kernel_shape": [2, 2], "pads": [2, 0, 0, 0], "count_include_pad": 1}),
    ("AveragePool", [(*VOLUME, 2)], {"kernel_shape": [2, 2, 2, 2]}),
    ("GlobalMaxPool", [(*VOLUME, 2)], {}),
    ("BatchNormalization", BATCH_NORM, {"training_mode": 1}),
    ("InstanceNormalization", [IMAGE, (4,), (4,)], {"epsilon": -0.01}),
    ("GroupNormalization", [IMAGE, (4,), (4,)], {"num_groups": 2, "stash_type": 11}),
]


def each(cases):
    return pytest.mark.parametrize(("op", "shapes", "attributes"), cases, ids=[case[0] for case in cases])


def one_node(op, shapes, attributes, dtype=np.float32, opset=23, outputs=None):
    """Return a model of one node, and inputs for it."""
    rng, helper = np.random.default_rng(0), onnx.helper
    feeds = {f"x{i}": np.asarray(rng.standard_normal(shape)).astype(dtype) for i, shape in enumerate(shapes)}
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    if op == "BatchNormalization":
        feeds["x4"] **= 2  # the variance
    outputs = outputs or (["y", "mean", "rstd"] if op == "LayerNormalization" else ["y"])
    graph = helper.make_graph(
        [helper.make_node(op, list(feeds), outputs, **attributes)],
        op,
        [helper.make_tensor_value_info(name, kind, array.shape) for name, array in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feeds


def run_ours(model, feeds):
    return ReferenceEvaluator(model, new_ops=adapter.OPERATORS).run(None, feeds)


def is_native(model):
    return "reference code: none" in adapter.InferenceSession(model).report()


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
    results = run_ours(model, feeds)
    assert is_native(model)
    assert_close(results, ReferenceEvaluator(model).run(None, feeds), tolerance)


@each(COVERED_IN_FLOAT32)
def test_covered_float32_nodes_agree_with_onnx(op, shapes, attributes):
    test_covered_nodes_agree_with_onnx(op, shapes, attributes, np.float32, 1e-5)


@each([*COVERED, *COVERED_IN_FLOAT32, GROUPED_TRANSPOSE])
def test_covered_nodes_agree_with_onnx_runtime(op, shapes, attributes):
    runtime = pytest.importorskip("onnxruntime")
    model, feeds = one_node(op, shapes, attributes)
    expected = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, feeds)
    assert_close(run_ours(model, feeds), expected, 1e-5)


@each(UNUSUAL)
def test_unusual_nodes_agree_with_onnx(op, shapes, attributes):
    model, feeds = one_node(op, shapes, attributes)
    assert_close(run_ours(model, feeds), ReferenceEvaluator(model).run(None, feeds), 1e-6)


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "options"),
    [
        ("Gemm", [(5, 7), (7, 4), (4,)], {"broadcast": 1}, {"opset": 6}),
        ("Gemm", [(5, 7), (7, 4)], {}, {"dtype": np.int32}),
        ("Conv", [VOLUME, (3, 4, 2, 3, 3)], {}, {"dtype": np.int32}),
        ("ReduceMean", [(5, 7)], {"axes": [1]}, {"dtype": np.int64, "opset": 13}),
        ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "strides": [2, 2]}, {"dtype": np.int8}),
        ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "strides": [2, 2]}, {"outputs": ["y", "indices"]}),
        ("BatchNormalization", BATCH_NORM, {"training_mode": 1}, {"outputs": ["y", "mean", "var"]}),
        ("GroupNormalization", [IMAGE, (2,), (2,)], {"num_groups": 2}, {"opset": 18}),
    ],
)
def test_other_types_opsets_and_outputs_agree_with_onnx(op, shapes, attributes, options):
    model, feeds = one_node(op, shapes, attributes, **options)
    assert_close(run_ours(model, feeds), ReferenceEvaluator(model).run(None, feeds), 1e-6)


@pytest.mark.parametrize("opset", [7, 9, 13, 14])
def test_batch_norm_with_one_output_uses_the_given_statistics(opset):
    results = run_ours(*one_node("BatchNormalization", BATCH_NORM, {}, opset=opset))
    model, feeds = one_node("BatchNormalization", BATCH_NORM, {})
    assert_close(results, ReferenceEvaluator(model).run(None, feeds), 1e-5)


def test_a_16_bit_gemm_is_scaled_before_it_is_rounded():
    model, _ = one_node("Gemm", [(1, 2), (2, 1)], {"alpha": 2.0**-10}, np.float16)
    feeds = {"x0": np.float16([[256, 256]]), "x1": np.float16([[256], [256]])}
    assert_close(run_ours(model, feeds), [np.float16([[128]])], 0)


@pytest.mark.parametrize("dilation", [1, 2], ids=["covered", "not covered"])
def test_attributes_linked_to_those_of_a_function(rng, dilation):
    function = pytest.importorskip("onnx.parser").parse_function("""
        <domain: "local", opset_import: ["": 19]>
        pool <spacing> (x) => (y) { y = AveragePool <kernel_shape = [2], dilations: ints = @spacing> (x) }
    """)
    arguments = None, {"x": rng.standard_normal((1, 2, 5), np.float32)}, {"spacing": [dilation]}
    results = ReferenceEvaluator(function, new_ops=adapter.OPERATORS).run(*arguments)
    assert_close(results, ReferenceEvaluator(function).run(*arguments), 1e-6)


def test_integer_matmul_keeps_its_type():
    model, feeds = one_node("MatMul", [(5, 7), (7, 4)], {}, np.int32)
    assert_close(run_ours(model, feeds), [feeds["x0"] @ feeds["x1"]], 0)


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
    assert_close(run_ours(model, feeds), ReferenceEvaluator(model).run(None, feeds), 1e-5)


@pytest.mark.parametrize(
    ("opset", "unsqueeze"), [(11, "Unsqueeze <axes = [0]> (rows)"), (21, "Unsqueeze(rows, first)")], ids=["11", "21"]
)
def test_arithmetic_and_moving_data_give_onnx_s_own_values(rng, opset, unsqueeze):
    model = pytest.importorskip("onnx.parser").parse_model(f"""
        <opset_import: ["": {opset}]>
        block (float[4, 6] x) => (float[4, 2, 3] y) {{
            zero = Constant <value = int64 {{0}}> ()
            first = Constant <value = int64[1] {{0}}> ()
            heads = Constant <value = int64[2] {{3, -1}}> ()
            half = Constant <value = float {{0.5}}> ()
            shape = Shape(x)
            rows = Gather(shape, zero)
            listed = {unsqueeze}
            target = Concat <axis = 0> (listed, heads)
            truncated = Div(heads, shape)
            quarter = Mul(half, half)
            total = Add(x, quarter)
            difference = Sub(half, x)
            ratio = Div(total, difference)
            split = Reshape(ratio, target)
            y = Transpose <perm = [0, 2, 1]> (split)
        }}
    """)
    names, feeds = [node.output[0] for node in model.graph.node], {"x": rng.standard_normal((4, 6), np.float32)}
    results = ReferenceEvaluator(model, new_ops=adapter.OPERATORS).run(names, feeds)
    assert all(isinstance(y, np.ndarray) for y in results)
    assert_close(results, ReferenceEvaluator(model).run(names, feeds), 0)


@pytest.mark.parametrize("op", ["Add", "MatMul"])
def test_mixed_types_are_refused(op):
    model, feeds = one_node(op, [(2, 2), (2, 2)], {})
    with pytest.raises(TypeError, match="types"):
        ReferenceEvaluator(model, new_ops=adapter.OPERATORS).run(None, feeds | {"x1": np.ones((2, 2))})


def test_a_softmax_of_nothing_but_minus_infinity_is_nan():
    model, _ = one_node("Softmax", [(2, 2)], {})
    (y,) = run_ours(model, {"x0": np.float32([[-np.inf, -np.inf], [-np.inf, 0]])})
    np.testing.assert_array_equal(y, [[np.nan, np.nan], [0, 1]])


def test_the_docstring_example():
    (example,) = [each for each in doctest.DocTestFinder().find(adapter.InferenceSession) if each.examples]
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
