"""The examples, on tiny seeded weights, against the plain versions that the benchmarks race them with."""

import importlib
import subprocess
import sys
import wave
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastnorm import PackedWeight, reference

ROOT = Path(__file__).parents[2]
LAYERS, HEADS, KV_HEADS, HEAD_WIDTH, HIDDEN, VOCABULARY = 2, 4, 2, 6, 40, 50
WIDTH = HEADS * HEAD_WIDTH

# With the error that it may leave in a model's output, as a share of that output's norm.
each_format = pytest.mark.parametrize(("format", "error"), [("int8", 0.05), ("q8_0", 0.05), ("q4_0", 0.5)])


@pytest.fixture
def load(monkeypatch):
    """Import a module of the checkout that is no part of the installed package."""
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module


def seeded(shapes, dtype):
    """Draw weights by name, with each norm's gain near 1."""
    rng = np.random.default_rng(0)
    return {
        name: (0.3 * rng.standard_normal(shape) + name.lower().endswith("norm.weight")).astype(dtype)
        for name, shape in shapes.items()
    }


@pytest.fixture
def minilm_weights():
    layer = {
        **{f"attention.self.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")},
        "attention.output.dense": (WIDTH, WIDTH),
        "attention.output.LayerNorm": (WIDTH,),
        "intermediate.dense": (HIDDEN, WIDTH),
        "output.dense": (WIDTH, HIDDEN),
        "output.LayerNorm": (WIDTH,),
    }
    modules = {f"encoder.layer.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    modules["embeddings.LayerNorm"] = (WIDTH,)
    shapes = {
        f"embeddings.{name}_embeddings.weight": (VOCABULARY, WIDTH) for name in ("word", "position", "token_type")
    }
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return seeded(shapes, np.float32)


@pytest.fixture
def smollm_arguments():
    layer = {
        "input_layernorm": (WIDTH,),
        "self_attn.q_proj": (WIDTH, WIDTH),
        "self_attn.k_proj": (KV_HEADS * HEAD_WIDTH, WIDTH),
        "self_attn.v_proj": (KV_HEADS * HEAD_WIDTH, WIDTH),
        "self_attn.o_proj": (WIDTH, WIDTH),
        "post_attention_layernorm": (WIDTH,),
        "mlp.gate_proj": (HIDDEN, WIDTH),
        "mlp.up_proj": (HIDDEN, WIDTH),
        "mlp.down_proj": (WIDTH, HIDDEN),
    }
    shapes = {f"model.layers.{i}.{name}.weight": shape for i in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    return seeded(shapes, ml_dtypes.bfloat16), 20, LAYERS, HEADS, KV_HEADS


@pytest.mark.parametrize("lengths", [[13], [9, 9], [11, 1, 6]])
def test_minilm_agrees_with_numpy(load, minilm_weights, lengths):
    real = np.arange(max(lengths)) < np.array(lengths)[:, None]
    ids = np.random.default_rng(1).integers(VOCABULARY, size=real.shape)
    ours, plain = (
        load(module).MiniLM(minilm_weights, LAYERS, HEADS)(ids, real)
        for module in ("examples.minilm", "benchmarks.contenders.numpy_models")
    )
    assert_allclose(ours, plain, rtol=0, atol=1e-4)


def test_minilm_embedding_ignores_padding(load, minilm_weights):
    minilm = load("examples.minilm")
    model = minilm.MiniLM(minilm_weights, LAYERS, HEADS)
    sentences = [[3, 1, 4, 1, 5, 9, 2], [6, 5], [3, 5, 8, 9]]
    together = minilm.embed(model, sentences)
    assert_allclose(together, [minilm.embed(model, [sentence])[0] for sentence in sentences], rtol=0, atol=1e-5)
    assert_allclose(np.linalg.norm(together, axis=1), 1, rtol=1e-5)


def test_smollm_decodes_as_numpy_does_without_a_cache(load, smollm_arguments):
    smollm = load("examples.smollm")
    model = smollm.SmolLM(*smollm_arguments)
    plain = load("benchmarks.contenders.numpy_models").SmolLM(*smollm_arguments)
    text = [7, 1, 30, 12, 7]
    for token in smollm.generate(model, list(text), 12):
        expected = plain(text, 0)
        assert token == expected.argmax()
        assert_allclose(model(text[-1:], len(text) - 1), expected, rtol=0, atol=1e-4)
        text.append(token)
    assert len(text) == 17


def test_smollm_reads_a_prompt_in_pieces(load, smollm_arguments):
    whole, pieces = (load("examples.smollm").SmolLM(*smollm_arguments) for _ in range(2))
    prompt = list(range(3, 14))
    pieces(prompt[:4], 0)
    assert_allclose(pieces(prompt[4:], 4), whole(prompt, 0), rtol=0, atol=1e-4)


@each_format
def test_minilm_quantises_every_product(load, minilm_weights, format, error):
    minilm = load("examples.minilm")
    plain, model = (minilm.MiniLM(minilm_weights, LAYERS, HEADS, quantize=each) for each in (None, format))
    packed = [part[0] for layer in model.layers for part in layer if isinstance(part[0], PackedWeight)]
    assert [weight.quantize for weight in packed] == [format] * 4 * LAYERS
    sentences = [[3, 1, 4, 1, 5, 9, 2], [6, 5]]
    assert np.linalg.norm(minilm.embed(model, sentences) - minilm.embed(plain, sentences), axis=1).max() < error


@each_format
def test_smollm_quantises_every_product(load, smollm_arguments, format, error):
    plain, model = (load("examples.smollm").SmolLM(*smollm_arguments, quantize=each) for each in (None, format))
    packed = [model.to_logits, *(part for layer in model.layers for part in layer if isinstance(part, PackedWeight))]
    assert [weight.quantize for weight in packed] == [format] * (1 + 4 * LAYERS)
    for tokens, start in ([7, 1, 30, 12], 0), ([7], 4):
        expected = plain(tokens, start)
        assert np.linalg.norm(model(tokens, start) - expected) < error * np.linalg.norm(expected)


@pytest.mark.parametrize("batch", [1, 2])
def test_unet_agrees_with_the_reference(load, batch):
    unet3d = load("examples.unet3d")
    x, skip, stage = unet3d.seeded(channels=5, side=3, batch=batch)
    y = np.concatenate([reference.conv_transpose3d(x, stage.up_weight, stage.up_bias, stride=2), skip], axis=1)
    for weight, bias, *affine in stage.blocks:
        y = reference.silu(reference.group_norm(reference.conv3d(y, weight, bias, padding=1), 5, *affine))
    assert_allclose(unet3d.decode(x, skip, stage), y, rtol=0, atol=1e-4)


def test_unet_agrees_with_pytorch(load):
    pytest.importorskip("torch")
    unet3d = load("examples.unet3d")
    arguments = unet3d.seeded(channels=8, side=4)
    expected = load("benchmarks.contenders.with_torch").unet_stage(*arguments)()
    assert_allclose(unet3d.decode(*arguments), expected.numpy(), rtol=0, atol=1e-4)


def test_dask_handles_more_than_a_worker_can_hold():
    pytest.importorskip("distributed")
    # In a process of its own, because starting a cluster sets thread counts in `os.environ`.
    run = subprocess.run(
        [sys.executable, ROOT / "examples" / "dask_blocks.py"], capture_output=True, text=True, timeout=300, check=False
    )
    assert run.returncode == 0, run.stderr
    printed = dict(line.removesuffix(" MiB").split(": ") for line in run.stdout.splitlines())
    assert int(printed["input"]) > int(printed["worker limit"])
    assert float(printed["largest error"]) < 1e-4


def test_piper_writes_what_its_voice_says(load, tmp_path):
    voice = load("onnx_text").session_of(
        """g (int64[1, n] input, int64[1] input_lengths, float[3] scales) => (y) {
            ids = Cast <to = 1> (input)  y = Div(ids, four) }""",
        four=np.float32(4),
    )
    piper = load("examples.piper")
    piper.write_wav(tmp_path / "speech.wav", piper.speak(voice, [1, 8]))
    with wave.open(str(tmp_path / "speech.wav")) as file:
        assert (file.getnchannels(), file.getframerate()) == (1, 22050)
        assert np.frombuffer(file.readframes(9), "<i2").tolist() == [8192, 32767]
