"""Quantised weights written out from docs/rules.md, and data that the formats hold exactly."""

import struct

import numpy as np
import pytest
from support import cast, f32

import fastnorm as fn

FORMATS = "int8", "q8_0", "q4_0"
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}
# The formats that only `pack_quantized` takes: a superblock's weights, its bytes, and where it holds float16 numbers.
SUPERBLOCKS = {
    "q4_1": (32, 20, [0, 2]),
    "q5_0": (32, 22, [0]),
    "q5_1": (32, 24, [0, 2]),
    "q4_k": (256, 144, [0, 2]),
    "q5_k": (256, 176, [0, 2]),
    "q6_k": (256, 210, [208]),
}
each_format = pytest.mark.parametrize("format", FORMATS)
each_gguf_format = pytest.mark.parametrize("format", BLOCK_BYTES)


def row_bytes(format, depth):
    return 4 + depth if format == "int8" else -(-depth // 32) * BLOCK_BYTES[format]


def decode_row(format, row):
    if format == "int8":
        scale, *integers = struct.unpack(f"<f{len(row) - 4}b", row)
        return [scale * integer for integer in integers]
    if format == "q8_0":
        return [scale * integer for scale, *integers in struct.iter_unpack("<e32b", row) for integer in integers]
    blocks = struct.iter_unpack("<e16B", row)
    return [scale * ((byte >> shift & 15) - 8) for scale, *packed in blocks for shift in (0, 4) for byte in packed]


def decode(format, shape, data):
    """In float64, where a scale's product with an integer is always exact."""
    size = row_bytes(format, shape[1])
    assert len(data) == shape[0] * size
    rows = [decode_row(format, data[i * size : (i + 1) * size])[: shape[1]] for i in range(shape[0])]
    return np.reshape(rows, shape)


def from_state(format, shape, data):
    packed = object.__new__(fn.PackedWeight)
    packed.__setstate__((2, format, shape, data))
    return packed


def exact_x(rng, rows, depth, dtype=f32):
    """Every 32 elements reach 127 times the row's power of two, so rounding them to 8 bits changes nothing."""
    x = rng.integers(-127, 128, (rows, depth))
    x[:, ::32] = rng.choice([-127, 127], x[:, ::32].shape)
    firsts, seconds = x[:, : depth - 1 : 2], x[:, 1::2]
    seconds[:] = np.clip(firsts + seconds, -125, 125) - firsts  # on some CPUs the sum of a pair bounds the scale too
    return cast(x * rng.choice([0.5, 1], (rows, 1)), dtype)


def exact_weight(rng, format, features, depth):
    """Integers that fill the format's range, under scales that differ wherever it lets them."""
    low, high = (-8, 7) if format == "q4_0" else (-127, 127)
    integers = rng.integers(low, high + 1, (features, depth))
    integers[:, ::32] = low
    scales = rng.choice([-1, 0.5, 1], (features, 1 if format == "int8" else -(-depth // 32)))
    return f32(integers * (scales if format == "int8" else scales.repeat(32, 1)[:, :depth]))


def rounded(x, block):
    """To 8 bits, with a scale for each block of a row."""
    starts = np.arange(0, x.shape[-1], block)
    peaks = np.maximum.reduceat(abs(x), starts, -1).repeat(block, -1)[..., : x.shape[-1]]
    return np.rint(x.astype(float) * (f32(127) / peaks)) * peaks / 127


def stored_superblocks(rng, format, features, count):
    """Any bytes, but for the float16 numbers."""
    _, size, halves = SUPERBLOCKS[format]
    blocks = rng.integers(256, size=(features, count, size), dtype=np.uint8)
    for at in halves:
        blocks[..., at : at + 2] = rng.uniform(-0.1, 0.1, (features, count, 1)).astype("<f2").view(np.uint8)
    return blocks.reshape(features, count * size)
