"""A linear layer's weight, copied once into the layout that the register tile reads."""

from typing import Any

import numpy as np

from fastnorm._ops.common.matrices import panel_width
from fastnorm._plan.arguments import ArrayLike, as_floats
from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.element import FLOATS
from fastnorm._simd.value import ceil_div

_FORMAT = 1  # of a pickle: (format, name of the type, shape, little-endian bytes in C order)
_TYPES = {dtype.name: dtype for dtype in FLOATS}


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
        shape = ceil_div(features, width), depth, width
        memory = np.zeros(shape[0] * depth * width * plain.itemsize + CACHE_LINE, np.uint8)
        panels = np.ndarray(shape, plain.dtype, memory, -memory.ctypes.data % CACHE_LINE)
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
        size = self.dtype.itemsize
        return (
            _FORMAT,
            self.dtype.name,
            self.shape,
            self.unpack().view(f"u{size}").astype(f"<u{size}", copy=False).tobytes(),
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        PackedWeight.__init__(self, _stored_weight(state))


def _stored_weight(state: Any) -> np.ndarray:
    """The matrix in a pickle's state, which may be damaged."""

    def check(is_sound: bool, found: str, expected: object) -> None:
        if not is_sound:
            raise ValueError(f"this PackedWeight has {found}, expected {expected}: its pickle is damaged")

    check(isinstance(state, tuple) and len(state) > 0 and type(state[0]) is int, "no format", "a tuple led by one")
    if state[0] != _FORMAT:
        raise ValueError(f"this PackedWeight has format {state[0]}, expected {_FORMAT}: it needs a newer fastnorm")
    check(len(state) == 4, f"{len(state)} items", "a format, a type, a shape and data")
    _, name, shape, data = state
    check(isinstance(name, str) and name in _TYPES, f"type {name!r}", f"one of {tuple(_TYPES)}")
    is_pair = isinstance(shape, tuple) and len(shape) == 2
    check(is_pair and all(type(size) is int and size >= 0 for size in shape), f"shape {shape!r}", "two sizes")
    check(isinstance(data, bytes), f"data of type {type(data).__name__}", "bytes")
    dtype = _TYPES[name]
    nbytes = shape[0] * shape[1] * dtype.itemsize
    check(len(data) == nbytes, f"{len(data)} bytes of data", f"{nbytes} for shape {shape}")
    bits = np.frombuffer(data, f"<u{dtype.itemsize}").astype(f"u{dtype.itemsize}", copy=False)
    return bits.view(dtype).reshape(shape)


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
