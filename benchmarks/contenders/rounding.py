"""Rounding a weight for a peer, by the rules of our own formats."""

import numpy as np

BLOCK = 32
BITS = {"int8": 8, "q8_0": 8, "q4_0": 4}


def integers_and_scales(weight: np.ndarray, quantize: str) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 of shape (row, block, place) and float32 of shape (row, block). An "int8" row is one block."""
    blocks = weight.reshape(len(weight), -1, weight.shape[1] if quantize == "int8" else BLOCK)
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    scales = extremes / -8 if quantize == "q4_0" else np.abs(extremes) / 127
    if quantize != "int8":
        scales = scales.astype(np.float16).astype(np.float32)
    half = 1 << (BITS[quantize] - 1)
    return np.rint(blocks / scales).clip(-half, half - 1).astype(np.int8), scales[..., 0]
