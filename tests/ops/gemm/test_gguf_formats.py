"""The formats that only `pack_quantized` takes. The gguf package is their specification."""

import pickle
import zlib
from pathlib import Path

import numpy as np
import pytest
import targets
from calls import same_bits
from numpy.testing import assert_array_equal
from planner_checks import each_team
from quantized_cases import SUPERBLOCKS, rounded, stored_superblocks
from support import bf16, f32, normal

import fastnorm as fn
from fastnorm._plan import recipes

# Of what `gguf.dequantize` makes of each stored sample, without negative zeros.
CHECKSUMS = {
    "q4_1": 1097552588,
    "q5_0": 3105120048,
    "q5_1": 3570154120,
    "q4_k": 4231171458,
    "q5_k": 3418482020,
    "q6_k": 829811099,
}
each_format = pytest.mark.parametrize("format", SUPERBLOCKS)


def draw(rng, format, features, depth):
    return fn.pack_quantized(stored_superblocks(rng, format, features, depth // SUPERBLOCKS[format][0]), format)


def check(x, packed):
    weight, y = packed.unpack().astype(float), fn.linear(x, packed)
    error = y - rounded(x, 16 if packed.quantize == "q6_k" else 32) @ weight.T
    assert (abs(error) <= 1e-6 * abs(x).sum(1)[:, None] * abs(weight).max(1, initial=0)).all()
    return y


@each_format
def test_the_weights_are_those_of_the_gguf_package(rng, format):
    gguf, blocks = pytest.importorskip("gguf"), stored_superblocks(rng, format, 67, 3)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.upper()])
    assert_array_equal(fn.pack_quantized(blocks, format).unpack(), expected, strict=True)


@each_format
@pytest.mark.parametrize("cpu", targets.STAND_INS)
def test_a_stored_sample_opens_on_any_cpu(monkeypatch, format, cpu):
    """Never write the samples again: a later version would only agree with itself."""
    monkeypatch.setattr(targets.target, "current", targets.STAND_INS[cpu])
    sample = Path(__file__).with_name(f"packed_weight_format_4_{format}.pickle").read_bytes()
    packed = pickle.loads(sample)
    assert (packed.shape, packed.quantize) == ((3, 256), format)
    assert zlib.crc32((packed.unpack() + 0).astype("<f4").tobytes()) == CHECKSUMS[format]
    assert pickle.dumps(packed, 4) == sample


@each_format
def test_the_blocks_are_kept_as_they_are_at_about_their_size(rng, format):
    for features, count in (0, 2), (2, 0), (67, 3), (640, 2):
        blocks = stored_superblocks(rng, format, features, count)
        packed = fn.pack_quantized(blocks, format)
        assert packed.__getstate__()[1:4] == (format, (features, count * SUPERBLOCKS[format][0]), blocks.tobytes())
    assert packed.nbytes <= 1.03 * blocks.nbytes


@each_format
def test_damaged_blocks_and_floats_are_refused(rng, format):
    for at in SUPERBLOCKS[format][2]:
        blocks = stored_superblocks(rng, format, 2, 1)
        blocks[1, at + 1] = 0x7E
        with pytest.raises(ValueError, match="blocks holds a scale"):
            fn.pack_quantized(blocks, format)
    with pytest.raises(ValueError, match=f"a multiple of {SUPERBLOCKS[format][1]}"):
        fn.pack_quantized(blocks[:, 1:], format)
    with pytest.raises(ValueError, match="expected one of"):
        fn.pack_weight(np.ones((1, 256)), quantize=format)


@pytest.mark.parametrize(
    "format",
    [pytest.param(each, marks=[pytest.mark.every_kernel] * (each in ("q5_k", "q6_k"))) for each in SUPERBLOCKS],
)
def test_a_row_is_right_and_keeps_its_bits_in_any_batch(rng, format):
    for features, depth in (70, 4352), (300, 768):
        x, packed = normal(rng, (53, depth)), draw(rng, format, features, depth)
        whole = check(x, packed)
        for _ in each_team():
            counts = [*range(1, 16), 53]
            assert same_bits([fn.linear(x[:rows], packed) for rows in counts], [whole[:rows] for rows in counts])


@each_format
def test_no_sum_saturates_or_wraps(rng, format):
    _, size, halves = SUPERBLOCKS[format]
    blocks = np.uint8([[0x00], [0xFF], [0x0F], [0xF0]]).repeat(size, 1)
    if format == "q6_k":
        blocks[:, 192:208] = 127  # the blocks' scales
    for at in halves:
        blocks[:, at : at + 2] = 0, 0x3C
    packed = fn.pack_quantized(blocks, format)
    for rows in 4, 16:
        check(np.resize(f32([[1], [-1]]), (rows, 1)).repeat(packed.shape[1], 1), packed)


@pytest.mark.parametrize("lowering", targets.BYTE_DOTS)
def test_every_lowering_of_the_byte_dot_gives_the_same_bits(rng, monkeypatch, lowering):
    x, packed = normal(rng, (13, 512)), draw(rng, "q5_k", 37, 512)
    expected = fn.linear(x, packed)
    targets.use_byte_dot(monkeypatch, lowering)
    try:
        packed = pickle.loads(pickle.dumps(packed))
        assert same_bits([fn.linear(x, packed), fn.linear(x[:3], packed)], [expected, expected[:3]])
    finally:
        recipes.forget()


def test_a_bad_value_spoils_only_its_row_and_16_bits_are_rounded_once(rng):
    x, packed, bias = normal(rng, (3, 256), bf16), draw(rng, "q4_k", 20, 256), normal(rng, 20)
    x[1, 100] = np.inf
    y = f32(fn.linear(x, packed, bias, activation="silu"))
    assert np.isnan(y).tolist() == [[False] * 20, [True] * 20, [False] * 20]
    assert_array_equal(y, f32(fn.linear(f32(x), packed, bias, activation="silu").astype(bf16)))
