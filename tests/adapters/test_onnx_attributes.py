"""The ONNX attributes that move values: axes, exponents, and the ways to pad a convolution or a pooling window."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import integers, normal

onnx = pytest.importorskip("onnx")
adapter = pytest.importorskip("fastnorm.onnx")
ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

SAME = ["SAME_UPPER", "SAME_LOWER"]
each_rank = pytest.mark.parametrize("rank", [1, 2, 3, 4])


def evaluate(op, inputs, attributes, opset=22, engine="ours"):
    helper, feeds = onnx.helper, {f"input{index}": array for index, array in enumerate(inputs)}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in [*feeds.items(), ("y", inputs[0])]
    ]
    graph = helper.make_graph(
        [helper.make_node(op, list(feeds), ["y"], **attributes)], op, declared[:-1], declared[-1:]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    if engine == "runtime":
        return pytest.importorskip("onnxruntime").InferenceSession(model.SerializeToString()).run(None, feeds)[0]
    return ReferenceEvaluator(model, new_ops=adapter.OPERATORS if engine == "ours" else None).run(None, feeds)[0]


@pytest.mark.parametrize("opset", [1, 11, 12])
@pytest.mark.parametrize(("attributes", "rows"), [({}, 2), ({"axis": 0}, 1), ({"axis": 2}, 6), ({"axis": -3}, 2)])
def test_old_softmax_takes_all_the_later_axes(rng, opset, attributes, rows):
    x = normal(rng, (2, 3, 4, 5))
    powers = np.exp(x.reshape(rows, -1))
    expected = (powers / powers.sum(1, keepdims=True)).reshape(x.shape)
    assert_allclose(evaluate("Softmax", [x], attributes, opset), expected, rtol=1e-5, strict=True)


def test_old_softmax_refuses_an_absent_axis(rng):
    with pytest.raises(ValueError, match="axis 2"):
        evaluate("Softmax", [normal(rng, (2, 3))], {"axis": 2}, opset=11)


def operands(rng, rank, transposed):
    """For two groups, with more output channels than input ones."""
    weight = (4, 3) if transposed else (6, 2)
    return [integers(rng, shape) for shape in [(2, 4, *(4, 3, 2, 2)[:rank]), (*weight, *(3, 2, 2, 1)[:rank]), (6,)]]


@each_rank
@pytest.mark.parametrize("auto_pad", [*SAME, "VALID", "NOTSET"])
def test_convolution(rng, rank, auto_pad):
    inputs = operands(rng, rank, transposed=False)
    for stride, dilation in itertools.product([1, 2, 4], [1] if auto_pad == "VALID" else [1, 2]):
        attributes = {"group": 2, "auto_pad": auto_pad, "strides": [stride] * rank, "dilations": [dilation] * rank}
        attributes |= {"pads": [1] * rank + [2] * rank} if auto_pad == "NOTSET" else {}
        expected = evaluate("Conv", inputs, attributes, engine="onnx")
        assert_array_equal(evaluate("Conv", inputs, attributes), expected, strict=True)


@each_rank
@pytest.mark.parametrize("auto_pad", [*SAME, "VALID", "NOTSET"])
def test_grouped_transposed_convolution_agrees_with_onnx_runtime(rng, rank, auto_pad):
    inputs = operands(rng, rank, transposed=True)
    strides = [2, 2, 1, 1][:rank]
    variants = [{}, {"dilations": [2] * rank}, {"output_padding": [1] + [0] * (rank - 1)}]
    variants += [{"output_shape": sizes[:rank]} for sizes in ([8, 3, 3, 2], [9, 6, 2, 1], [10, 7, 3, 2])]
    if auto_pad in SAME:
        variants.pop()  # here the standard adds positions at the start too, and ONNX Runtime does not
    if auto_pad == "NOTSET":
        variants += [{"pads": [1] * rank + [0] * rank}, {"pads": [1] * 2 * rank, "output_shape": [6, 5, 3, 2][:rank]}]
    for variant in variants:
        attributes = {"group": 2, "auto_pad": auto_pad, "strides": strides, **variant}
        expected = evaluate("ConvTranspose", inputs, attributes, engine="runtime")
        assert_array_equal(evaluate("ConvTranspose", inputs, attributes), expected, str(variant), strict=True)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"auto_pad": "SAME_UPPER"}, [0, 0, 3, 0, 0, 0, 6, 0]),
        ({"auto_pad": "SAME_LOWER"}, [0, 3, 0, 0, 0, 6, 0, 0]),
        ({"output_shape": [7]}, [3, 0, 0, 0, 6, 0, 0]),
        ({"output_shape": [1, 1, 7]}, [3, 0, 0, 0, 6, 0, 0]),
    ],
)
def test_positions_that_no_tap_reaches_hold_the_bias(attributes, expected):
    inputs = [np.float32([[[1, 2]]]), np.float32([[[3]]]), np.float32([0.5])]
    y = evaluate("ConvTranspose", inputs, {"strides": [4], **attributes})
    assert_array_equal(y, np.float32([[expected]]) + 0.5, strict=True)


@pytest.mark.parametrize("fault", [{"auto_pad": "SAME"}, {"pads": [1]}, {"strides": [1, 1]}, {"output_shape": [4, 4]}])
def test_a_bad_attribute_is_named(rng, fault):
    with pytest.raises(ValueError, match=next(iter(fault))):
        evaluate("ConvTranspose", operands(rng, 1, transposed=True), {"group": 2, **fault})


@pytest.mark.parametrize("axes", [[], [-1], [2, 0]])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_mean_takes_its_axes_as_an_attribute_or_an_input(rng, axes, keepdims):
    x = normal(rng, (2, 3, 4))
    expected = x.mean(tuple(axes) or None, keepdims=bool(keepdims))
    old = evaluate("ReduceMean", [x], {"keepdims": keepdims, "axes": axes or None}, opset=11)
    for y in old, evaluate("ReduceMean", [x, np.int64(axes)], {"keepdims": keepdims}):
        assert_allclose(y, expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("x", [np.float32([-2.5, -0.0, 1e30, np.nan]), np.array(1.5), np.int32([-3])], ids=str)
@pytest.mark.parametrize("exponent", [np.float32(2), np.int64([3]), np.float32(3), 2.5, [[2]], [[2], [3]]], ids=str)
def test_powers(x, exponent):
    inputs = [x, np.asarray(exponent)]
    assert_array_equal(evaluate("Pow", inputs, {}), evaluate("Pow", inputs, {}, engine="onnx"), strict=True)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("op", "options"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
    ids=["max", "average", "padded average"],
)
def test_pooling_agrees_with_onnx_runtime(rng, rank, op, options):
    x = normal(rng, (2, 3, *(7, 6, 5)[:rank])) - 2  # so that padding with zeros would show in a maximum
    kernel = [3, 4, 3][:rank]
    pads = [[0] * 2 * rank, [1] * 2 * rank, [2] * 2 * rank, [0, 1, 2][:rank] + [2, 0, 1][:rank]]
    variants = [{"pads": each, "ceil_mode": ceil_mode} for each in pads for ceil_mode in (0, 1)]
    variants += [{"auto_pad": auto_pad} for auto_pad in (*SAME, "VALID")]
    for variant, stride in itertools.product(variants, [1, 2, 3]):
        attributes = {"kernel_shape": kernel, "strides": [stride] * rank, **options, **variant}
        expected = evaluate(op, [x], attributes, engine="runtime")
        assert_allclose(evaluate(op, [x], attributes), expected, atol=1e-5, err_msg=str(attributes), strict=True)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_a_window_with_a_nan_gives_nan(op):
    y = evaluate(op, [np.float32([[[1, np.nan, 3, 3]]])], {"kernel_shape": [2], "strides": [2]})
    assert_array_equal(y, [[[np.nan, 3]]])
