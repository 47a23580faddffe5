"""Twins of the convolutions.

Along each axis, tap t of the kernel joins position i of a coarse volume to position
i * stride + t * dilation - padding of a fine one. An ordinary convolution goes from fine to coarse, and a transposed
one from coarse to fine. In both, the weight is (coarse channels, fine channels / groups, *kernel).
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.reference._common import Array, Ints, Padding, affine, quiet, transposed, wide
from fastnorm.reference._gemm import activated
from fastnorm.reference._reduce import sum

__all__ = [
    "conv1d",
    "conv1d_backward",
    "conv2d",
    "conv2d_backward",
    "conv3d",
    "conv3d_backward",
    "conv_transpose1d",
    "conv_transpose1d_backward",
    "conv_transpose2d",
    "conv_transpose2d_backward",
    "conv_transpose3d",
    "conv_transpose3d_backward",
]


class _Geometry:
    """The taps of one convolution, and the three sums over them that make all six passes."""

    def __init__(
        self, x: Array, weight: Any, is_transposed: bool, stride: Ints, padding: Padding, dilation: Ints, groups: int
    ) -> None:
        self.weight, self.groups = wide(weight.unpack() if hasattr(weight, "unpack") else weight), groups
        self.rank = rank = self.weight.ndim - 2
        self.stride, self.dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
        self.reach, size = self.dilation * (np.array(self.weight.shape[2:]) - 1), np.array(x.shape[-rank:])
        if isinstance(padding, str):
            shortfall = (-(-size // self.stride) - 1) * self.stride + self.reach + 1 - size
            same = self.reach + 1 - self.stride if is_transposed else np.maximum(shortfall, 0)
            total = {"same": same, "valid": 0 * same}[padding]
            self.before = np.maximum(total // 2, 0)
            self.after = total - self.before
        else:
            pairs = [padding] * rank if np.ndim(padding) == 0 else np.array(padding, object)
            self.before, self.after = np.array([np.broadcast_to(pair, 2) for pair in pairs]).T

    def coarse_size(self, fine: Array) -> list[int]:
        return list((fine.shape[-self.rank :] + self.before + self.after - self.reach - 1) // self.stride + 1)

    def fine_size(self, coarse: Array, output_padding: Ints) -> list[int]:
        span = (np.array(coarse.shape[-self.rank :]) - 1) * self.stride + self.reach + 1
        return list(span - self.before - self.after + np.array(output_padding))

    def taps(self, coarse: Sequence[int], fine: Sequence[int]) -> Iterator[tuple[Any, Any, Any]]:
        """Each tap's index into the weight, with the parts of the coarse and the fine volume that it joins."""
        for tap in np.ndindex(self.weight.shape[2:]):
            offset = self.dilation * tap - self.before
            start = np.maximum(-(offset // self.stride), 0)
            stop = np.minimum(-((offset - fine) // self.stride), coarse)
            if (start < stop).all():
                first, last = start * self.stride + offset, (stop - 1) * self.stride + offset
                yield (..., *tap), (..., *map(slice, start, stop)), (..., *map(slice, first, last + 1, self.stride))

    def matrices(self, volume: Array) -> Array:
        """``(..., C, *size)`` as ``(..., groups, C / groups, positions)``."""
        *batch, channels = volume.shape[: -self.rank]
        return volume.reshape(*batch, self.groups, channels // self.groups, math.prod(volume.shape[-self.rank :]))

    def blocks(self, tap: Any) -> Array:
        """One tap of the weight as ``(groups, coarse channels / groups, fine channels / groups)``."""
        rows, columns = self.weight.shape[:2]
        return np.asarray(self.weight[tap].reshape(self.groups, rows // self.groups, columns).copy())

    def to_coarse(self, fine: Array, size: Sequence[int]) -> Array:
        coarse = np.zeros((*fine.shape[: -1 - self.rank], self.weight.shape[0], *size))
        for tap, c, f in self.taps(size, fine.shape[-self.rank :]):
            coarse[c] += (self.blocks(tap) @ self.matrices(fine[f])).reshape(coarse[c].shape)
        return coarse

    def to_fine(self, coarse: Array, size: Sequence[int]) -> Array:
        fine = np.zeros((*coarse.shape[: -1 - self.rank], self.weight.shape[1] * self.groups, *size))
        for tap, c, f in self.taps(coarse.shape[-self.rank :], size):
            fine[f] += (transposed(self.blocks(tap)) @ self.matrices(coarse[c])).reshape(fine[f].shape)
        return fine

    def to_weight(self, coarse: Array, fine: Array) -> Array:
        dweight = np.zeros_like(self.weight)
        for tap, c, f in self.taps(coarse.shape[-self.rank :], fine.shape[-self.rank :]):
            products = self.matrices(coarse[c]) @ transposed(self.matrices(fine[f]))
            dweight[tap] = sum(products, range(coarse.ndim - 1 - self.rank)).reshape(dweight.shape[:2])
        return dweight


def _finished(y: Array, rank: int, bias: ArrayLike | None, residual: ArrayLike | None, activation: str | None) -> Array:
    y = affine(y, None, bias, [y.ndim - 1 - rank])
    return activated(y if residual is None else y + wide(residual), activation)


def _channel_sums(dy: Array, rank: int) -> Array:
    return sum(dy, [i for i in range(dy.ndim) if i != dy.ndim - 1 - rank])


@quiet
def _conv(
    x: ArrayLike,
    weight: Any,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: ArrayLike | None = None,
    order: str = "C",
    method: str = "auto",
) -> Array:
    """Cross-correlate ``(N, C, ...)`` or ``(C, ...)`` with a ``(C_out, C / groups, ...)`` weight."""
    x = wide(x)
    geometry = _Geometry(x, weight, False, stride, padding, dilation, groups)
    return _finished(geometry.to_coarse(x, geometry.coarse_size(x)), geometry.rank, bias, residual, activation)


@quiet
def _conv_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: Any,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    order: str = "C",
    method: str = "auto",
) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)``."""
    dy, x = wide(dy), wide(x)
    geometry = _Geometry(x, weight, False, stride, padding, dilation, groups)
    return geometry.to_fine(dy, x.shape[-geometry.rank :]), geometry.to_weight(dy, x), _channel_sums(dy, geometry.rank)


@quiet
def _conv_transpose(
    x: ArrayLike,
    weight: Any,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    activation: str | None = None,
    residual: ArrayLike | None = None,
    order: str = "C",
    method: str = "auto",
) -> Array:
    """The adjoint of the ordinary convolution. The weight is ``(C, C_out / groups, ...)``."""
    x = wide(x)
    geometry = _Geometry(x, weight, True, stride, padding, dilation, groups)
    return _finished(
        geometry.to_fine(x, geometry.fine_size(x, output_padding)), geometry.rank, bias, residual, activation
    )


@quiet
def _conv_transpose_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: Any,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    order: str = "C",
    method: str = "auto",
) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)``. The shape of `dy` already tells `output_padding`."""
    dy, x = wide(dy), wide(x)
    geometry = _Geometry(x, weight, True, stride, padding, dilation, groups)
    return (
        geometry.to_coarse(dy, x.shape[-geometry.rank :]),
        geometry.to_weight(x, dy),
        _channel_sums(dy, geometry.rank),
    )


# The weight tells the rank.
conv1d = conv2d = conv3d = _conv
conv1d_backward = conv2d_backward = conv3d_backward = _conv_backward
conv_transpose1d = conv_transpose2d = conv_transpose3d = _conv_transpose
conv_transpose1d_backward = conv_transpose2d_backward = conv_transpose3d_backward = _conv_transpose_backward
