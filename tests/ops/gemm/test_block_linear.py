"""The product with a weight of ONNX's MatMulNBits, against its definition and against ONNX Runtime."""

import numpy as np
import pytest
from calls import same_bits
from numpy.testing import assert_allclose, assert_array_equal
from planner_checks import VIEWS, each_team, fenced
from quantized_cases import rounded
from support import f32, normal

from fastnorm import reference as ref
from fastnorm._ops.gemm.integer.plan import block_linear
from fastnorm._ops.gemm.quantized.packed_n_bits import pack_blocks
from fastnorm._plan.operation import operation
from fastnorm._plan.roles import OptionalWords, Words

# The bits, the block, and whether there are zero points. Each compiles kernels of its own.
KINDS = [pytest.param((4, 128, True), marks=pytest.mark.every_kernel), (4, 32, False), (8, 16, True), (2, 64, False)]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)
each_way = pytest.mark.parametrize("rounds_x", [False, True])


@operation
def linear_into(
    plan, x: Words, panels: Words, out: Words, bias: OptionalWords, residual: OptionalWords, *, layout, activation
):
    block_linear(plan, x, [panels], layout, out, bias, activation, residual)
    return out


def linear(x, weight, bias=None, activation=None, residual=None):
    out = fenced(np.zeros((*x.shape[:-1], weight.layout.panels.features), f32))
    linear_into((weight.layout, activation), x, fenced(*weight.arrays), out, bias, residual)
    return out


def in_bytes(codes, bits):
    """The first of a byte lowest."""
    whole = np.pad(codes, [(0, 0), (0, -codes.shape[1] * bits % 8 // bits)])
    return sum(whole[:, index :: 8 // bits] << index * bits for index in range(8 // bits))


def draw(rng, kind, features, depth):
    """The arguments of `pack_blocks`, and the weight that they mean."""
    (bits, block, has_zeros), shape = kind, (features, -(-depth // kind[1]))
    codes, scales = rng.integers(1 << bits, size=(features, shape[1] * block), dtype=np.uint8), normal(rng, shape)
    zeros = rng.integers(1 << bits, size=shape, dtype=np.uint8) if has_zeros else None
    integers = f32(codes) - (zeros.repeat(block, 1) if has_zeros else 1 << bits - 1)
    return (in_bytes(codes, bits), scales, zeros, bits, block), integers * scales.repeat(block, 1)


def check(x, arguments, weight, rounds_x, *extras):
    (bias, activation, residual), weight = extras or [None] * 3, weight[:, : x.shape[-1]]
    seen = rounded(x, arguments[-1]) if rounds_x else x
    error = linear(x, pack_blocks(*arguments, rounds_x), *extras) - ref.linear(
        seen, weight, bias, activation=activation, residual=residual
    )
    # Rounded, x meets the codes and their zero point apart.
    sizes = abs(arguments[1]).max(initial=0) * 2 ** arguments[3] if rounds_x else abs(weight)
    assert (abs(error) <= 1e-6 * (1 + abs(x) @ np.broadcast_to(sizes, weight.shape).T)).all()


@each_kind
@each_way
def test_any_shape(rng, kind, rounds_x):
    small = [(rows, 1 + 23 * rows, 11 * rows) for rows in range(1, 15)]
    for rows, depth, features in *small, (1, 4500, 70), (53, 1100, 300), (0, 40, 3), (2, 40, 0), (2, 0, 3):
        arguments, weight = draw(rng, kind, features, depth)
        assert_array_equal(pack_blocks(*arguments, rounds_x).unpack(), weight, strict=True)
        check(fenced(normal(rng, (rows, depth))), arguments, weight, rounds_x)


@each_way
@pytest.mark.parametrize("layout", VIEWS)
def test_any_strides_with_the_epilogue(rng, rounds_x, layout):
    x, bias, residual = (layout(normal(rng, shape)) for shape in ((2, 3, 50), 19, (2, 3, 19)))
    (codes, scales, *others), _ = draw(rng, (4, 32, False), 19, 50)
    weight = pack_blocks(layout(codes).copy(), layout(scales).copy(), *others, rounds_x).unpack()
    check(x, (layout(codes), layout(scales), *others), weight, rounds_x, bias, "gelu", residual)


@each_way
def test_the_result_may_replace_the_residual(rng, rounds_x):
    weight = pack_blocks(*draw(rng, (4, 32, False), 64, 600)[0], rounds_x)
    x, out = normal(rng, (3, 600)), normal(rng, (3, 64))
    expected = linear(x, weight, residual=out)
    linear_into((weight.layout, None), x, *weight.arrays, out, None, out)
    assert same_bits([out], [expected])


@each_way
def test_the_bits_depend_on_neither_the_threads_nor_the_batch(rng, rounds_x):
    x, weight = normal(rng, (60, 1300)), pack_blocks(*draw(rng, (4, 128, True), 200, 1300)[0], rounds_x)
    alone = np.stack([linear(row, weight) for row in x])
    for _ in each_team():
        assert same_bits([linear(x, weight), linear(x[:3], weight)], [alone, alone[:3]])


@each_kind
def test_the_weight_keeps_its_size(rng, kind):
    (codes, scales, *others), _ = draw(rng, kind, 128, 512)
    assert pack_blocks(codes, scales, *others, True).arrays[0].nbytes == codes.nbytes + scales.size * (4 + kind[2])


@each_way
@pytest.mark.parametrize("kind", [(4, 128, True), (4, 32, False)], ids=str)
def test_onnx_runtime_agrees(rng, kind, rounds_x):
    onnxruntime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    x, (arguments, _) = normal(rng, (5, 300)), draw(rng, kind, 24, 300)
    codes, scales, zeros, bits, block = arguments
    arrays = {"b": codes.reshape(*scales.shape, -1), "s": scales} | ({"z": in_bytes(zeros, bits)} if kind[2] else {})
    options = {"K": 300, "N": 24, "bits": bits, "block_size": block, "accuracy_level": 4 * rounds_x}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMulNBits", ["x", *arrays], ["y"], domain="com.microsoft", **options)],
        "product",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [onnx.helper.make_empty_tensor_value_info("y")],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    assert_allclose(linear(x, pack_blocks(*arguments, rounds_x)), y, atol=1e-5 * abs(y).max())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bits": 3}, ValueError, "bits and block"),
        ({"block": 48}, ValueError, "bits and block"),
        ({"block": 16}, ValueError, "codes has shape"),
        ({"scales": np.ones((3, 2))}, TypeError, "float64"),
        ({"scales": np.full((3, 2), np.nan, f32)}, ValueError, "not finite"),
        ({"zeros": np.zeros((3, 1), np.uint8)}, ValueError, "scales and zeros"),
        ({"zeros": np.full((3, 2), 16, np.uint8)}, ValueError, "zeros holds 16"),
    ],
)
def test_a_wrong_weight_is_refused(change, error, message):
    sound = {"codes": np.zeros((3, 32), np.uint8), "scales": np.ones((3, 2), f32), "zeros": None, "bits": 4}
    with pytest.raises(error, match=message):
        pack_blocks(**sound | {"block": 32, "rounds_x": True} | change)


@pytest.mark.parametrize("depth", [32, 65])
def test_x_must_end_in_the_last_block(rng, depth):
    with pytest.raises(ValueError, match="last block of 64"):
        linear(normal(rng, (2, depth)), pack_blocks(*draw(rng, (4, 32, False), 3, 64)[0], False))
