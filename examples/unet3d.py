"""Run one decoder stage of a 3-D U-Net, with seeded weights, and print how long it takes.

    python examples/unet3d.py

The stage doubles a 1 x 64 x 24^3 volume to 32 channels, joins the encoder's skip connection, and applies two
blocks of a 3^3 convolution, instance norm and SiLU.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import fastnorm


class Stage(NamedTuple):
    """The weights, in PyTorch's layouts."""

    up_weight: np.ndarray
    up_bias: np.ndarray
    blocks: Sequence[tuple[np.ndarray, ...]]  # each: the convolution's weight and bias, the norm's weight and bias


def decode(x: np.ndarray, skip: np.ndarray, stage: Stage) -> np.ndarray:
    """Map (N, 2C, D, H, W) and a skip connection of (N, C, 2D, 2H, 2W) to the shape of the latter."""
    batch, channels, *volume = skip.shape
    # The up-sampling writes straight into its half of the joined volume, which spares a concatenation.
    y = np.empty((batch, 2 * channels, *volume), x.dtype)
    fastnorm.conv_transpose3d(x, stage.up_weight, stage.up_bias, stride=2, out=y[:, :channels])
    y[:, channels:] = skip
    for weight, bias, norm_weight, norm_bias in stage.blocks:
        y = fastnorm.conv3d(y, weight, bias, padding=1)
        fastnorm.group_norm(y, channels, norm_weight, norm_bias, out=y)  # one group a channel is instance norm
        fastnorm.silu(y, out=y)
    return y


def seeded(channels: int = 32, side: int = 24, batch: int = 1) -> tuple[np.ndarray, np.ndarray, Stage]:
    """Return random arguments for `decode`, the same on every call."""
    rng = np.random.default_rng(0)

    def normal(*shape: int, scale: float = 0.1) -> np.ndarray:
        return scale * rng.standard_normal(shape, np.float32)

    blocks = [
        (normal(channels, inputs, 3, 3, 3), normal(channels), 1 + normal(channels), normal(channels))
        for inputs in (2 * channels, channels)
    ]
    stage = Stage(normal(2 * channels, channels, 2, 2, 2), normal(channels), blocks)
    return normal(batch, 2 * channels, *[side] * 3, scale=1), normal(batch, channels, *[2 * side] * 3, scale=1), stage


def main() -> None:
    """Time the stage."""
    x, skip, stage = seeded()
    decode(x, skip, stage)  # compiles the kernels, or loads them from the cache
    start = time.perf_counter()
    y = decode(x, skip, stage)
    print(f"{x.shape} -> {y.shape} in {(time.perf_counter() - start) * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
