"""A linear layer's weight, copied once into the layout that the register tile reads."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastnorm._ops.common.matrices import panel_width
from fastnorm._ops.common.stored import CHECKSUM, StoredState, aligned_zeros, array_state, sealed
from fastnorm._ops.gemm.quantized.formats import FORMATS
from fastnorm._ops.gemm.quantized.packed_blocks import Layout, format_named
from fastnorm._plan.arguments import ArrayLike, as_array, as_floats
from fastnorm._simd.element import FLOATS
from fastnorm._simd.value import ceil_div

_FLOATS, _QUANTIZED = 3, 4  # the formats of a pickle; 1 and 2 are the same without the checksum
_ITEMS = {1: ["a type", "a shape", "data"], 2: ["a quantisation", "a shape", "data"]}
_ITEMS |= {_FLOATS: [*_ITEMS[1], CHECKSUM], _QUANTIZED: [*_ITEMS[2], CHECKSUM]}


def float_panels(weight: np.ndarray) -> np.ndarray:
    """Of shape (..., panel, in_features, out_features of the panel)."""
    (*items, features, depth), width = weight.shape, panel_width(FLOATS[weight.dtype])
    panels = aligned_zeros((*items, ceil_div(features, width), depth, width), weight.dtype)
    whole, rest = divmod(features, width)
    panels[..., :whole, :, :] = weight[..., : whole * width, :].reshape(*items, whole, width, depth).swapaxes(-1, -2)
    panels[..., whole:, :, :rest] = weight[..., None, whole * width :, :].swapaxes(-1, -2)
    return panels


class PackedWeight:
    """An immutable copy of a weight, laid out for `linear`. Make one with `pack_weight` or `pack_quantized`.

    It pickles in the plain layout, so a pickle opens on any CPU and in any later release.

    Attributes
    ----------
    shape : tuple of int
        ``(out_features, in_features)``.
    dtype : numpy.dtype
        The weight's own type, or float32 if it is quantised.
    quantize : str or None
        The quantised format.
    nbytes : int
        The memory that it holds.

    Examples
    --------
    >>> packed = fn.pack_weight(np.ones((3, 2), np.float16))
    >>> packed.shape, packed.dtype
    ((3, 2), dtype('float16'))
    """

    __slots__ = ("_features", "_layout", "_panels")
    __module__ = "fastnorm"  # the name that pickles hold
    _features: int
    _layout: Layout | None  # if quantised
    _panels: np.ndarray

    def __init__(self, weight: ArrayLike, *, quantize: str | None = None) -> None:
        format = None if quantize is None else format_named("quantize", quantize)
        plain = as_floats("weight", weight)
        if plain.ndim != 2:
            raise ValueError(f"weight has shape {plain.shape}, expected (out_features, in_features)")
        layout = Layout(format, *plain.shape) if format else None
        self._hold(len(plain), layout, layout.from_floats(plain) if layout else float_panels(plain))

    def _hold(self, features: int, layout: Layout | None, panels: np.ndarray) -> None:
        panels.flags.writeable = False
        for name, value in zip(PackedWeight.__slots__, (features, layout, panels), strict=True):
            object.__setattr__(self, name, value)

    @property
    def shape(self) -> tuple[int, int]:
        return self._features, self._layout.depth if self._layout else self._panels.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self._layout else self._panels.dtype

    @property
    def quantize(self) -> str | None:
        return self._layout.format.name if self._layout else None

    @property
    def nbytes(self) -> int:
        return self._panels.nbytes

    def unpack(self) -> np.ndarray:
        """Return the weight as a new array of shape ``(out_features, in_features)``, dequantised exactly."""
        if self._layout:
            return self._layout.to_floats(self._panels)
        panels, depth, width = self._panels.shape
        return self._panels.swapaxes(1, 2).reshape(panels * width, depth)[: self._features].copy()

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"cannot set {name}: a PackedWeight is immutable")

    def __repr__(self) -> str:
        kind = f"quantize={self.quantize!r}" if self._layout else f"dtype={self.dtype}"
        return f"PackedWeight(shape={self.shape}, {kind})"

    def __getstate__(self) -> tuple[Any, ...]:
        if self._layout:
            return sealed(_QUANTIZED, self.quantize, self.shape, self._layout.to_stored(self._panels).tobytes())
        return sealed(_FLOATS, *array_state(self.unpack()))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        stored = StoredState("PackedWeight", state, _ITEMS)
        if stored.format in (1, _FLOATS):
            PackedWeight.__init__(self, stored.array([2]))
            return
        layout = Layout(FORMATS[stored.name("quantisation", FORMATS)], *stored.shape([2]))
        shape = layout.features, layout.stored_row_bytes
        blocks = np.frombuffer(stored.data(shape[0] * shape[1]), np.uint8).reshape(shape)
        self._hold(layout.features, layout, layout.from_stored("this PackedWeight", blocks))


def joined(parts: Iterable[PackedWeight], features: int) -> PackedWeight:
    """Weights of one kind and depth, all but the last of whole panels, as one with so many features.

    They go on as views of it, so none is held twice.
    """
    whole, done = object.__new__(PackedWeight), 0
    for part in parts:
        own, layout = part._panels, part._layout
        if not done:
            panels = aligned_zeros((ceil_div(features, panel_width(FLOATS[part.dtype])), *own.shape[1:]), own.dtype)
        panels[done : done + len(own)] = own
        part._hold(part._features, layout, panels[done : done + len(own)])
        done += len(own)
    whole._hold(features, layout and layout._replace(features=features), panels)
    return whole


def parts_of(weight: PackedWeight) -> tuple[tuple[np.ndarray], Layout | int]:
    """Its arrays and its layout, for a planner. A float weight's layout is the number of its features."""
    return (weight._panels,), weight._layout or weight._features


def pack_weight(weight: ArrayLike, *, quantize: str | None = None) -> PackedWeight:
    """Copy a weight into the layout that `linear` reads fastest.

    Parameters
    ----------
    weight : array_like
        Of shape ``(out_features, in_features)``. A 16-bit weight stays 16-bit, and so half the bytes are read.
    quantize : {None, "int8", "q8_0", "q4_0"}
        Round it to integers. "int8" has one scale for each output feature, and suits batches. The others are GGUF's
        blocks of 32 with a float16 scale, and suit decoding. The weight must be finite, and each row within the
        range of its scales.

    Returns
    -------
    PackedWeight

    Examples
    --------
    >>> fn.pack_weight([[1.0, 2.0]]).unpack()
    array([[1., 2.]])
    >>> fn.pack_weight([[1.1, -8.0]], quantize="q4_0").unpack()
    array([[ 1., -8.]], dtype=float32)
    """
    if not isinstance(weight, PackedWeight):
        return PackedWeight(weight, quantize=quantize)
    return weight if quantize in (None, weight.quantize) else PackedWeight(weight.unpack(), quantize=quantize)


def pack_quantized(blocks: ArrayLike, format: str) -> PackedWeight:
    """Pack a weight that is quantised already, without rounding it again.

    Parameters
    ----------
    blocks : array_like of uint8
        Of shape ``(out_features, bytes of a row)``, as the ``gguf`` package reads a tensor.
    format : {"q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"}
        GGUF's name for the type of the blocks, in lower case.

    Returns
    -------
    PackedWeight

    Examples
    --------
    >>> block = np.float16(0.5).tobytes() + bytes(range(32))
    >>> fn.pack_quantized(np.frombuffer(block, np.uint8)[None], "q8_0").unpack()[0, :3]
    array([0. , 0.5, 1. ], dtype=float32)
    """
    in_blocks = {name: each for name, each in FORMATS.items() if each.block}
    kind, stored = format_named("format", format, in_blocks), as_array("blocks", blocks)
    if stored.dtype != np.uint8:
        raise TypeError(f"blocks has type {stored.dtype}, expected uint8")
    block = Layout(kind, 1, 1).superblock
    size = Layout(kind, 1, block).stored_row_bytes
    if stored.ndim != 2 or stored.shape[1] % size:
        raise ValueError(f"blocks has shape {stored.shape}, expected (out_features, a multiple of {size}) for {kind}")
    layout, packed = Layout(kind, len(stored), stored.shape[1] // size * block), object.__new__(PackedWeight)
    packed._hold(len(stored), layout, layout.from_stored("blocks", stored))
    return packed
