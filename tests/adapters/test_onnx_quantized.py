"""Files as ONNX Runtime's quantisers and optimisers write them, and the option `quantize`."""

import numpy as np
import pytest
from onnx_text import InferenceSession, assert_agree, by_evaluator, by_runtime, is_native, model_of, onnx
from support import normal

f32 = np.float32


def network(rng):
    text = """g (float[n, 4, 6, 6] x) => (float[n, 32] y) {
        a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, filter, shift)  b = Relu(a)
        pooled = GlobalAveragePool(b)  gate = Sigmoid(pooled)  gated = Mul(b, gate)
        high = MaxPool <kernel_shape = [2, 2]> (gated)  low = AveragePool <kernel_shape = [2, 2]> (gated)
        both = Concat <axis = 1> (high, low)  c = Flatten(both)
        [inner] d = MatMul(c, first)  e = Add(d, bias)  f = LeakyRelu(e)  [head] y = Gemm(f, second, shift) }"""
    shapes = {"filter": (32, 4, 3, 3), "shift": 32, "first": (256, 64), "bias": 64, "second": (64, 32)}
    model = model_of(text, **{name: normal(rng, shape) for name, shape in shapes.items()})
    del model.opset_import[1:]
    return model, {"x": normal(rng, (5, 4, 6, 6))}


def check(model, feed, tolerance):
    session = InferenceSession(model)
    assert_agree(session.run(None, feed), by_runtime(model, feed), tolerance)
    assert is_native(session)
    return session.report()


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_file_from_onnx_runtime_s_quantiser(rng, tmp_path, form, per_channel):
    tools, (model, feed), path = pytest.importorskip("onnxruntime.quantization"), network(rng), tmp_path / "model.onnx"

    class Samples(list):
        def get_next(self):
            return self.pop() if self else None

    options = {"per_channel": per_channel, "weight_type": tools.QuantType.QUInt8}
    options["reduce_range"] = True  # or ONNX Runtime's own sums may saturate
    if form == "dynamic":
        tools.quantize_dynamic(model, path, **options)
    else:
        tools.quantize_static(
            model, path, Samples([feed]), tools.QuantFormat[form], activation_type=tools.QuantType.QUInt8, **options
        )
    assert ("the file's bytes" in check(onnx.load(path), feed, 2e-2)) or form == "QDQ"


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_products_of_the_largest_bytes_are_exact(rng, dtype):
    weight = rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max], (70, 33)).astype(dtype)
    model = model_of("g (uint8[n, 70] x) => (y) { y = MatMulInteger(x, w, three) }", w=weight, three=np.uint8(3))
    x = rng.choice([0, 255, 255], (5, 70)).astype(np.uint8)
    assert_agree(InferenceSession(model).run(None, {"x": x}), [(x.astype(np.int32) - 3) @ weight])


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "level"),
    [(4, 32, None, 0), (4, 16, "packed", 0), (8, 64, "packed", 4), (4, 32, "float", 0)],
)
def test_weights_in_blocks(rng, bits, block, zeros, level):
    depth, count, constants = 150, -(-150 // block), {}
    for name in "ab":
        constants[f"{name}_codes"] = rng.integers(0, 256, (1024, count, block * bits // 8), np.uint8)
        constants[f"{name}_scales"] = normal(rng, 1024 * count)
        packed = rng.integers(0, 256, 1024 * -(-count * bits // 8), np.uint8)
        constants[f"{name}_zeros"] = normal(rng, 1024 * count) if zeros == "float" else packed
    attributes = f"K = {depth}, N = 1024, bits = {bits}, block_size = {block}, accuracy_level = {level}"
    op = f"com.microsoft.MatMulNBits <{attributes}>"
    nodes = " ".join(
        f"{name} = {op} (x, {name}_codes, {name}_scales{f', {name}_zeros' * bool(zeros)})" for name in "ab"
    )
    model = model_of(f"g (float[n, {depth}] x) => (float[] a, float[] b) {{ {nodes} }}", **constants)
    session, feed = InferenceSession(model), {"x": normal(rng, (3, depth))}
    expected = by_runtime(model, feed)
    assert_agree(session.run(None, feed), expected, 2e-2 if level else 1e-5)
    assert ("the file's blocks" in session.report()) == (zeros != "float")
    assert_agree(session.run(["b"], feed), expected[1:], 2e-2 if level else 1e-5)  # from the codes that both gave up


def test_the_fused_operators_of_a_bert(rng):
    text = """g (int32[n, m] ids, int32[n, m] mask) => (float[] y) {
        a, lengths = com.microsoft.EmbedLayerNormalization(ids, mask, table, table, table, gain, shift, mask)
        b = com.microsoft.Attention <num_heads = 2> (a, qkv, qkv_bias, lengths)
        c = com.microsoft.SkipLayerNormalization(b, a, gain, shift, gain)
        d = com.microsoft.BiasGelu(c, shift)
        e = com.microsoft.MultiHeadAttention <num_heads = 4> (d, c, a, qkv_bias, mask)
        f = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (e, table)
        y = com.microsoft.FastGelu(f) }"""
    shapes = {"table": (9, 16), "gain": 16, "shift": 16, "qkv": (16, 48), "qkv_bias": 48}
    model = model_of(text, **{name: normal(rng, shape) / 2 for name, shape in shapes.items()})
    check(model, {"ids": rng.integers(0, 9, (2, 5), np.int32), "mask": np.int32([[1] * 5, [1, 1, 1, 0, 0]])}, 1e-5)


@pytest.mark.parametrize(
    ("quantize", "formats", "tolerance"),
    [
        ("q4_0", {"q4_0", "q8_0"}, 0.2),
        ({"head": None, "*": "int8"}, {"int8"}, 0.03),
        ({"second": "q8_0"}, {"q8_0"}, 0.02),
    ],
)
def test_the_option_quantize(rng, quantize, formats, tolerance):
    model, feed = network(rng)
    session = InferenceSession(model, quantize=quantize)
    assert_agree(session.run(None, feed), by_evaluator(model, feed), tolerance)
    assert {name for name in ("q4_0", "q8_0", "int8") if f"product on {name}: 1" in session.report()} == formats


def test_the_quantised_embeddings_and_attention_of_a_bert(rng):
    text = """g (int32[n, m] ids, int32[n, m] mask) => (float[] y) {
        a, lengths = com.microsoft.QEmbedLayerNormalization(
            ids, mask, table, table, table, gain, gain, mask, s, t, s, t, s, z, z, w, z, w)
        codes, scale, zero = DynamicQuantizeLinear(a)
        y = com.microsoft.QAttention <num_heads = 2> (codes, qkv, bias, scale, s, lengths, zero, z) }"""
    shapes = {"table": (9, 16), "gain": 16, "qkv": (16, 48)}
    constants = {name: rng.integers(0, 128, shape, np.uint8) for name, shape in shapes.items()}
    model = model_of(text, **constants, bias=normal(rng, 48), s=f32(0.005), t=f32(0.01), z=np.uint8(60), w=np.uint8(3))
    check(model, {"ids": rng.integers(0, 9, (2, 5), np.int32), "mask": np.int32([[1] * 5, [1, 1, 1, 0, 0]])}, 1e-2)
