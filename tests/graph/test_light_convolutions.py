"""A depthwise convolution that makes its own input gives what two convolutions give, however it is cut into units."""

import numpy as np
import pytest
from onnx_text import InferenceSession, model_of
from support import assert_exact, f32, integers

import fastnorm as fn
from fastnorm import reference as ref


def block(rng, rank, channels, activation):
    kernel, dilation = rng.integers(2, 6, rank).tolist(), rng.integers(1, 3, rank).tolist()
    stride, pads = rng.integers(1, 3, rank).tolist(), rng.integers(4, 7, (2, rank)) * rng.integers(2)
    shapes = {"w1": (channels, 5, *[1] * rank), "b1": channels, "w2": (channels, 1, *kernel), "b2": channels}
    weights = {name: integers(rng, shape, f32) for name, shape in shapes.items()}
    attributes = f"group = {channels}, strides = {stride}, dilations = {dilation}, pads = {pads.ravel().tolist()}"
    text = f"""g (float[n, 5, {", ".join("dhw"[:rank])}] x) => (y) {{
        wide = Conv(x, w1, b1) active = {activation}(wide) sums = Conv <{attributes}> (active, w2, b2) y = Relu(sums)
    }}"""

    def twin(x):
        conv = getattr(ref, f"conv{rank}d")
        wide = conv(x, weights["w1"], weights["b1"], activation="relu" if activation == "Relu" else None)
        options = {"stride": stride, "dilation": dilation, "padding": pads.T.tolist(), "groups": channels}
        return conv(wide, weights["w2"], weights["b2"], **options, activation="relu")

    return InferenceSession(model_of(text, 23, **weights)), twin


@pytest.mark.parametrize(("rank", "size"), [(1, 3000), (2, 90), (3, 14)])
@pytest.mark.parametrize(("channels", "activation"), [(37, "Relu"), (144, "Identity")])
def test_any_window_size_and_team(rng, rank, size, channels, activation):
    for threads in 1, 7:
        session, twin = block(rng, rank, channels, activation)
        for shape in (3, 5, *[9] * rank), (1, 5, *rng.integers(size * 3 // 4, size, rank)):
            x = integers(rng, shape, f32)
            x.flat[x.size // 2] = np.nan
            with fn.num_threads(threads):
                assert_exact(session.run(None, {"x": x})[0], twin(x), f32)
        assert "expansion fused" in session.report()


@pytest.mark.parametrize(("channels", "features", "batch"), [(96, 16, 9), (1024, 16, 40), (512, 7, 160)])
@pytest.mark.parametrize("gates", ["n", 1])
def test_a_gated_sample_does_not_depend_on_its_batch(rng, channels, features, batch, gates):
    text = f"""g (float[n, 7, 7, {channels}] x, float[{gates}, {channels}, 1, 1] logits) => (y) {{
        image = Transpose <perm = [0, 3, 1, 2]> (x) gate = Sigmoid(logits) scaled = Mul(image, gate) y = Conv(scaled, w)
    }}"""
    session = InferenceSession(model_of(text, w=rng.standard_normal((features, channels, 1, 1), f32)))
    x = rng.random((batch, 7, 7, channels), f32)
    logits = rng.random((batch if gates == "n" else 1, channels, 1, 1), f32)
    (together,), (alone,) = (session.run(None, {"x": x[:n], "logits": logits[:n]}) for n in (batch, 1))
    np.testing.assert_array_equal(together[:1], alone)
