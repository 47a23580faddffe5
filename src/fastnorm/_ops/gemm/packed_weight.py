"""A linear layer's weight, copied once into the layout that the register tile reads."""

from typing import Any

import numpy as np

from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.common.stored import StoredState, aligned_zeros, array_state
from fastnorm._plan.arguments import ArrayLike, as_floats
from fastnorm._simd.element import FLOATS
from fastnorm._simd.value import ceil_div

_FORMAT = 1  # of a pickle: (format, name of the type, shape, little-endian bytes in C order)


class PackedWeight:
    """An immutable copy of a weight, laid out for `linear`. Make one with `pack_weight`.

    It pickles in the plain layout, so a pickle opens on any CPU and in any later release.

    Attributes
    ----------
    shape : tuple of int
        ``(out_features, in_features)``.
    dtype : numpy.dtype
        The weight's own type.

    Examples
    --------
    >>> packed = fn.pack_weight(np.ones((3, 2), np.float16))
    >>> packed.shape, packed.dtype
    ((3, 2), dtype('float16'))
    """

    __slots__ = ("_features", "_panels")
    __module__ = "fastnorm"  # the name that pickles hold
    _features: int
    _panels: np.ndarray  # (panel, in_features, out_features of the panel)

    def __init__(self, weight: ArrayLike) -> None:
        plain = as_floats("weight", weight)
        if plain.ndim != 2:
            raise ValueError(f"weight has shape {plain.shape}, expected (out_features, in_features)")
        (features, depth), width = plain.shape, panel_width(FLOATS[plain.dtype])
        panels = aligned_zeros((ceil_div(features, width), depth, width), plain.dtype)
        whole = features // width
        panels[:whole] = plain[: whole * width].reshape(whole, width, depth).swapaxes(1, 2)
        panels[whole:, :, : features % width] = plain[whole * width :].T
        panels.flags.writeable = False
        object.__setattr__(self, "_features", features)
        object.__setattr__(self, "_panels", panels)

    @property
    def shape(self) -> tuple[int, int]:
        return self._features, self._panels.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self._panels.dtype

    def unpack(self) -> np.ndarray:
        """Return the weight as a new array of shape ``(out_features, in_features)``."""
        panels, depth, width = self._panels.shape
        return self._panels.swapaxes(1, 2).reshape(panels * width, depth)[: self._features].copy()

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"cannot set {name}: a PackedWeight is immutable")

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self.shape}, dtype={self.dtype})"

    def __getstate__(self) -> tuple[Any, ...]:
        return _FORMAT, *array_state(self.unpack())

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        PackedWeight.__init__(
            self, StoredState("PackedWeight", state, _FORMAT, ["a type", "a shape", "data"]).array([2])
        )


def pack_weight(weight: ArrayLike) -> PackedWeight:
    """Copy a weight into the layout that `linear` reads fastest.

    Parameters
    ----------
    weight : array_like
        Of shape ``(out_features, in_features)``. A 16-bit weight stays 16-bit, and so half the bytes are read.

    Returns
    -------
    PackedWeight

    Examples
    --------
    >>> fn.pack_weight([[1.0, 2.0]]).unpack()
    array([[1., 2.]])
    """
    return weight if isinstance(weight, PackedWeight) else PackedWeight(weight)
