"""Twins of the convolutions.

Along each axis, tap t of the kernel joins position i of a coarse volume to position
i * stride + t * dilation - padding of a fine one. conv3d goes from fine to coarse and conv_transpose3d from coarse to
fine. In both, the weight is (coarse channels, fine channels / groups, kD, kH, kW).
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastnorm.reference._common import Array, Ints, Padding, affine, quiet, transposed, wide
from fastnorm.reference._reduce import sum

__all__ = ["conv3d", "conv3d_backward", "conv_transpose3d", "conv_transpose3d_backward"]


def _three(option: Ints) -> NDArray[np.int64]:
    return np.broadcast_to(option, 3)


class _Geometry:
    """The taps of one convolution, and the three sums over them that make all six passes."""

    def __init__(self, weight: ArrayLike, stride: Ints, padding: Padding, dilation: Ints, groups: int) -> None:
        self.weight, self.groups = wide(weight), groups
        self.stride, self.dilation = _three(stride), _three(dilation)
        self.reach = self.dilation * (np.array(self.weight.shape[2:]) - 1)
        if isinstance(padding, str):
            total = {"same": self.reach, "valid": 0 * self.reach}[padding]
            self.before, self.after = total // 2, total - total // 2
        else:
            pairs = [padding] * 3 if np.ndim(padding) == 0 else np.array(padding, object)
            self.before, self.after = np.array([np.broadcast_to(pair, 2) for pair in pairs]).T

    def coarse_size(self, fine: Array) -> list[int]:
        return list((fine.shape[-3:] + self.before + self.after - self.reach - 1) // self.stride + 1)

    def fine_size(self, coarse: Array, output_padding: Ints) -> list[int]:
        span = (np.array(coarse.shape[-3:]) - 1) * self.stride + self.reach + 1
        return list(span - self.before - self.after + _three(output_padding))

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
        """``(..., C, D, H, W)`` as ``(..., groups, C / groups, D * H * W)``."""
        *batch, channels, depth, height, width = volume.shape
        return volume.reshape(*batch, self.groups, channels // self.groups, depth * height * width)

    def blocks(self, tap: Any) -> Array:
        """One tap of the weight as ``(groups, coarse channels / groups, fine channels / groups)``."""
        rows, columns = self.weight.shape[:2]
        return np.asarray(self.weight[tap].reshape(self.groups, rows // self.groups, columns).copy())

    def to_coarse(self, fine: Array, size: Sequence[int]) -> Array:
        coarse = np.zeros((*fine.shape[:-4], self.weight.shape[0], *size))
        for tap, c, f in self.taps(size, fine.shape[-3:]):
            coarse[c] += (self.blocks(tap) @ self.matrices(fine[f])).reshape(coarse[c].shape)
        return coarse

    def to_fine(self, coarse: Array, size: Sequence[int]) -> Array:
        fine = np.zeros((*coarse.shape[:-4], self.weight.shape[1] * self.groups, *size))
        for tap, c, f in self.taps(coarse.shape[-3:], size):
            fine[f] += (transposed(self.blocks(tap)) @ self.matrices(coarse[c])).reshape(fine[f].shape)
        return fine

    def to_weight(self, coarse: Array, fine: Array) -> Array:
        dweight = np.zeros_like(self.weight)
        for tap, c, f in self.taps(coarse.shape[-3:], fine.shape[-3:]):
            products = self.matrices(coarse[c]) @ transposed(self.matrices(fine[f]))
            dweight[tap] = sum(products, range(coarse.ndim - 4)).reshape(dweight.shape[:2])
        return dweight


def _channel_sums(dy: Array) -> Array:
    return sum(dy, [i for i in range(dy.ndim) if i != dy.ndim - 4])


@quiet
def conv3d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlate ``(N, C, D, H, W)`` or ``(C, D, H, W)`` with a ``(C_out, C / groups, kD, kH, kW)`` weight."""
    x, geometry = wide(x), _Geometry(weight, stride, padding, dilation, groups)
    return affine(geometry.to_coarse(x, geometry.coarse_size(x)), None, bias, [x.ndim - 4])


@quiet
def conv3d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)``."""
    dy, x, geometry = wide(dy), wide(x), _Geometry(weight, stride, padding, dilation, groups)
    return geometry.to_fine(dy, x.shape[-3:]), geometry.to_weight(dy, x), _channel_sums(dy)


@quiet
def conv_transpose3d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Array:
    """The adjoint of `conv3d`, plus a bias. The weight is ``(C, C_out / groups, kD, kH, kW)``."""
    x, geometry = wide(x), _Geometry(weight, stride, padding, dilation, groups)
    return affine(geometry.to_fine(x, geometry.fine_size(x, output_padding)), None, bias, [x.ndim - 4])


@quiet
def conv_transpose3d_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> tuple[Array, Array, Array]:
    """``(dx, dweight, dbias)``. The shape of `dy` already tells `output_padding`."""
    dy, x, geometry = wide(dy), wide(x), _Geometry(weight, stride, padding, dilation, groups)
    return geometry.to_coarse(dy, x.shape[-3:]), geometry.to_weight(x, dy), _channel_sums(dy)
