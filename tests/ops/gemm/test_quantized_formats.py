"""Each quantised format rounds and stores a weight as it is defined to, on any CPU."""

import copy
import dataclasses
import pickle
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from quantized_cases import BLOCK_BYTES, decode, each_format, each_gguf_format, exact_weight, from_state, row_bytes
from support import assert_exact, cast, each_dtype, f16, f32, f64, normal

import fastnorm as fn
from fastnorm._runtime import target

# Packing runs no kernel, so any machine can lay panels out for these.
LAYOUTS = {
    "NEON": target.NEON,
    "AVX2": target.AVX2,
    "VNNI": dataclasses.replace(target.AVX512, byte_dot="vpdpbusd"),
}
LARGEST_WEIGHT = {"int8": 1.6e32, "q8_0": 8.3e6, "q4_0": 5.2e5}
SMALLEST_ROW = {"int8": 0, "q8_0": 3.1e-5, "q4_0": 2e-6}


@pytest.fixture(params=LAYOUTS)
def any_cpu(request, monkeypatch):
    monkeypatch.setattr(target, "current", LAYOUTS[request.param])


def sample(number, kind):
    return Path(__file__).with_name(f"packed_weight_format_{number}_{kind}.pickle").read_bytes()


def random_blocks(rng, format, features, count):
    """With every code, and with scales that are negative, zero and subnormal."""
    blocks = rng.integers(256, size=(features, count, BLOCK_BYTES[format]), dtype=np.uint8)
    scales = rng.choice([-3.1, 0, 1e-7, 0.013, 65504], (features, count, 1)).astype("<f2")
    blocks[..., :2] = scales.view(np.uint8)
    return blocks.reshape(features, count * BLOCK_BYTES[format])


@each_format
@pytest.mark.parametrize("shape", [(1, 1), (3, 31), (17, 32), (67, 33), (130, 257), (0, 3), (3, 0), (0, 0)])
def test_the_pickle_follows_the_definition_and_unpacking_is_exact(rng, any_cpu, format, shape):
    packed = fn.pack_weight(normal(rng, shape), quantize=format)
    *head, data, checksum = packed.__getstate__()
    assert head == [4, format, shape]
    assert checksum == zlib.crc32(f"4{format!r}{shape}".encode() + data)
    for other in packed, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed)):
        assert (other.shape, other.dtype, other.quantize, other.unpack().dtype) == (shape, f32, format, f32)
        assert_array_equal(other.unpack(), decode(format, shape, data))
        assert other.__getstate__() == (*head, data, checksum)


@each_format
@settings(max_examples=40)
@given(st.integers(1, 70), st.integers(1, 200), st.integers(-4, 12), st.integers(0, 99))
def test_a_weight_takes_the_nearest_step_of_its_block(format, features, depth, exponent, seed):
    rng = np.random.default_rng(seed)
    weight = f32(rng.choice([-1, 1], (features, depth)) * rng.uniform(0.2, 4, (features, depth)) * 2.0**exponent)
    starts = np.arange(0, depth, depth if format == "int8" else 32)
    peaks = np.maximum.reduceat(abs(weight), starts, 1).repeat(np.diff([*starts, depth]), 1)
    steps = peaks / (8 if format == "q4_0" else 127)
    # Four bits reach 8 steps on the side of the largest weight, but only 7 on the other.
    allowed = np.maximum(0.5, abs(weight) / steps - 7) if format == "q4_0" else 0.5
    errors = abs(fn.pack_weight(weight, quantize=format).unpack() - weight) / steps
    assert (errors <= allowed + 0.005).all()


@each_format
@each_dtype
def test_a_weight_on_the_grid_is_kept(rng, format, dtype):
    weight = exact_weight(rng, format, 37, 75)
    weight[5] = 0
    assert_exact(fn.pack_weight(cast(weight, dtype), quantize=format).unpack(), weight, f32)


@each_format
def test_a_weight_of_many_slices_is_kept(rng, format):
    weight = exact_weight(rng, format, 1001, 600)
    assert_exact(pickle.loads(pickle.dumps(fn.pack_weight(weight, quantize=format))).unpack(), weight, f32)


@each_gguf_format
@pytest.mark.parametrize(("features", "count"), [(1, 1), (67, 3), (0, 2), (2, 0)])
def test_blocks_are_taken_as_they_are(rng, any_cpu, format, features, count):
    blocks, shape = random_blocks(rng, format, features, count), (features, 32 * count)
    data, packed = blocks.tobytes(), fn.pack_quantized(blocks, format)
    blocks[...] = 0
    assert packed.__getstate__()[:4] == (4, format, shape, data)
    assert_exact(packed.unpack(), decode(format, shape, data), f32)


@each_gguf_format
def test_the_gguf_package_agrees(rng, format):
    gguf = pytest.importorskip("gguf")
    weight, kind = normal(rng, (33, 160)), gguf.GGMLQuantizationType[format.upper()]
    theirs, ours = gguf.quantize(weight, kind), fn.pack_weight(weight, quantize=format)
    assert_exact(fn.pack_quantized(theirs, format).unpack(), gguf.dequantize(theirs, kind), f32)
    stored = np.frombuffer(ours.__getstate__()[3], np.uint8).reshape(theirs.shape)
    assert_exact(ours.unpack(), gguf.dequantize(stored, kind), f32)
    assert np.linalg.norm(ours.unpack() - weight) <= np.linalg.norm(gguf.dequantize(theirs, kind) - weight)


@each_format
def test_memory_is_that_of_the_format(any_cpu, format):
    packed, stored = fn.pack_weight(np.ones((128, 768), f32), quantize=format), 128 * row_bytes(format, 768)
    assert stored <= packed.nbytes <= 1.05 * stored
    assert len(pickle.dumps(packed)) < stored + 200


@each_format
def test_packing_a_packed_weight_rounds_only_for_another_format(rng, format):
    weight = normal(rng, (5, 40))
    packed = fn.pack_weight(weight, quantize=format)
    assert fn.pack_weight(packed) is fn.pack_weight(packed, quantize=format) is packed
    assert fn.pack_weight(fn.pack_weight(weight), quantize=format).__getstate__() == packed.__getstate__()
    assert repr(packed) == f"PackedWeight(shape=(5, 40), quantize={format!r})"


@each_format
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300, "past the limit"])
def test_a_weight_that_no_scale_fits_is_refused(format, bad):
    weight = np.ones((300, 1000), f64)
    weight[-1, -1] = LARGEST_WEIGHT[format]
    assert fn.pack_weight(weight, quantize=format).unpack()[-1, -1] == pytest.approx(weight[-1, -1], rel=1e-3)
    weight[-1, -1] = -1.02 * LARGEST_WEIGHT[format] if isinstance(bad, str) else bad
    with pytest.raises(ValueError, match=f"weight holds .*{format}"):
        fn.pack_weight(weight, quantize=format)


@each_format
@pytest.mark.filterwarnings("error")
def test_a_small_row_keeps_its_digits_or_is_refused(rng, format):
    weight, row = normal(rng, (300, 1000)), rng.uniform(-1, 1, 1000)
    row[0], weight[1], weight[2, :32] = 1, 0, 1e-30  # a row of zeros and a negligible block are no fault
    for peak in np.geomspace(1e-36, 1e-7, 4).tolist() + np.geomspace(1e-6, 1e-2, 12).tolist():
        weight[-1] = peak * row
        if peak < SMALLEST_ROW[format]:
            with pytest.raises(ValueError, match=f"row 299 .*{format}.*'int8'"):
                fn.pack_weight(weight, quantize=format)
        else:
            errors = abs(fn.pack_weight(weight, quantize=format).unpack() - weight).max(-1)
            assert (errors <= abs(weight).max(-1) * (1.01 / 8 if format == "q4_0" else 0.63 / 127)).all()


@each_gguf_format
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [0x7C00, 0xFC00, 0x7E00, 0x7C01], ids=["inf", "-inf", "NaN", "signalling NaN"])
def test_a_damaged_block_is_refused(rng, format, scale):
    blocks = random_blocks(rng, format, 70, 3)
    blocks[-1, 2 * BLOCK_BYTES[format] :][:2] = divmod(scale, 256)[::-1]
    with pytest.raises(ValueError, match="blocks holds a scale"):
        fn.pack_quantized(blocks, format)
    with pytest.raises(ValueError, match="PackedWeight holds a scale"):
        from_state(format, (70, 96), blocks.tobytes())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [0x7F800000, 0x7FC00000, 0x7F800001, 0xFF000000], ids=hex)
def test_a_damaged_int8_scale_is_refused(scale):
    with pytest.raises(ValueError, match="PackedWeight holds a scale"):
        from_state("int8", (1, 2), scale.to_bytes(4, "little") + bytes(2))


@each_format
@pytest.mark.parametrize("number", [2, 4])
def test_a_stored_sample_opens_and_is_written_as_format_4(any_cpu, format, number):
    """Never write the samples again: a later version would only agree with itself."""
    weight = f32((np.arange(3 * 37) ** 2 % 211 - 105) / 53).reshape(3, 37)
    packed = pickle.loads(sample(number, format))
    *head, data, _ = packed.__getstate__()
    assert head == [4, format, (3, 37)]
    assert_array_equal(packed.unpack(), decode(format, (3, 37), data))
    assert abs(packed.unpack() - weight).max() < (0.25 if format == "q4_0" else 0.008)
    assert pickle.dumps(packed, 4) == sample(4, format)


def test_a_float_weight_is_stored_as_format_3():
    weight = np.arange(-6, 6, dtype=f16).reshape(3, 4)
    packed = pickle.loads(sample(3, "float16"))
    assert packed.quantize is None
    assert_array_equal(packed.unpack(), weight, strict=True)
    assert packed.__getstate__()[:4] == (3, "float16", (3, 4), weight.astype("<f2").tobytes())
    assert pickle.dumps(fn.pack_weight(weight), 4) == sample(3, "float16")
