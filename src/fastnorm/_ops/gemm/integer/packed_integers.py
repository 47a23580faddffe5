"""A weight of bytes with zero points, in the panels of the exact product."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.common.stored import aligned_zeros
from fastnorm._ops.gemm.integer.legs import GROUP, PIECE, PIECE_WORDS, TOO_MUCH
from fastnorm._runtime import tuning
from fastnorm._simd import dot
from fastnorm._simd.element import INT32
from fastnorm._simd.value import ceil_div

_SLICE_BYTES = 1 << 18  # measured at once, so that NumPy's temporaries stay in cache


class IntegerLayout(NamedTuple):
    features: int
    depth: int
    dtype: np.dtype
    shift: int  # from a weight to its code
    centre: int  # of the codes, about which their energy is measured


@dataclass(frozen=True, eq=False)
class IntegerWeight:
    """`arrays` are the codes (panel, group, column, 4), each column's offset and total, and the limits of a leg."""

    arrays: tuple[np.ndarray, ...]
    layout: IntegerLayout

    def unpack(self) -> np.ndarray:
        (features, depth, dtype, shift, _), panels = self.layout, self.arrays[0]
        count, groups, width, _ = panels.shape
        codes = panels.swapaxes(1, 2).reshape(count * width, groups * GROUP)[:features, :depth]
        return (codes ^ np.uint8(shift % 256)).view(dtype)


def _panels(weight: np.ndarray, shift: int, padding: int) -> np.ndarray:
    (features, depth), width = weight.shape, panel_width(INT32)
    count, groups = ceil_div(features, width), ceil_div(depth, PIECE) * PIECE_WORDS
    # A file's weight is (depth, features), so one of two orders of copying reads it in long runs.
    codes = np.full_like(weight, padding, np.uint8, shape=(count * width, groups * GROUP))
    np.bitwise_xor(weight.view(np.uint8), np.uint8(shift % 256), out=codes[:features, :depth])
    panels = aligned_zeros((count, groups, width, GROUP), np.dtype(np.uint8))
    if codes.flags.c_contiguous:
        panels.view(np.uint32)[..., 0] = codes.view(np.uint32).reshape(count, width, groups).swapaxes(1, 2)
    else:
        for k in range(GROUP):
            panels[..., k] = codes[:, k::GROUP].reshape(count, width, groups).swapaxes(1, 2)
    return panels


def _leg_limits(panels: np.ndarray, centre: int) -> np.ndarray:
    """For each length of a leg, the most energy of x with which no half of any lane can leave 16 bits."""
    count, groups, width, _ = panels.shape
    energies = np.ones(tuning.Integer.LONGEST_LEG, np.int64)
    together = max(1, _SLICE_BYTES // max(groups * width * GROUP, 1))
    for first in range(0, count if groups and dot.can_limit_pairs() else 0, together):
        sizes = np.subtract(panels[first : first + together], centre, dtype=np.int16).view(np.uint16)
        sizes *= sizes
        squares = sizes.reshape(len(sizes), -1, PIECE_WORDS, width * GROUP).sum(2, dtype=np.int32)
        pieces = squares[..., ::2] + squares[..., 1::2]
        legs = pieces.copy()
        for extra in range(len(energies)):
            energies[extra] = max(energies[extra], legs.max())
            legs[:, : -1 - extra] += pieces[:, 1 + extra :]
    return np.array([*np.minimum(np.iinfo(np.int16).max ** 2 // energies, TOO_MUCH - 1), -1], np.int32)


def pack_integers(weight: np.ndarray, zero: np.ndarray) -> IntegerWeight:
    """`weight` is (features, depth), and `zero` a scalar or (features,)."""
    if weight.dtype not in (np.int8, np.uint8):
        raise TypeError(f"weight has type {weight.dtype}, expected int8 or uint8")
    if weight.ndim != 2:
        raise ValueError(f"weight has shape {weight.shape}, expected (features, depth)")
    features, depth = weight.shape
    if np.shape(zero) not in ((), (1,), (features,)):
        raise ValueError(f"zero has shape {np.shape(zero)}, expected () or {(features,)}")
    has_signed_codes = dot.is_one_instruction() and not dot.needs_unsigned_weights()
    shift = 128 * ((weight.dtype == np.int8) - has_signed_codes)
    zeros, sums = np.asarray(zero, np.int64), weight.sum(1, dtype=np.int32 if depth < 1 << 23 else np.int64)
    centre = round(sums.sum() / max(weight.size, 1)) + shift if dot.can_limit_pairs() else 0
    panels = _panels(weight, shift, centre)
    columns = np.zeros((2, len(panels) * panel_width(INT32)), np.int32)
    columns[0, :features], columns[1, :features] = centre - shift - zeros, sums - depth * zeros
    layout = IntegerLayout(features, depth, weight.dtype, shift, centre)
    return IntegerWeight((panels, columns, _leg_limits(panels, centre)), layout)
