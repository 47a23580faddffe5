"""Arrays in the pickles of packed weights, which must open on any CPU and may be damaged."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.element import FLOATS

_TYPES = {dtype.name: dtype for dtype in FLOATS}


def array_state(array: np.ndarray) -> tuple[str, tuple[int, ...], bytes]:
    """The name of the type, the shape, and the elements in C order, little-endian."""
    bits = array.view(f"u{array.itemsize}").astype(f"<u{array.itemsize}", copy=False)
    return array.dtype.name, array.shape, bits.tobytes()


class StoredState:
    """The items after the format of a pickle's state, checked as they are read."""

    def __init__(self, owner: str, state: Any, version: int, items: Sequence[str]) -> None:
        self._owner = owner
        self.check(
            isinstance(state, tuple) and len(state) > 0 and type(state[0]) is int, "no format", "a tuple led by one"
        )
        if state[0] != version:
            raise ValueError(f"this {owner} has format {state[0]}, expected {version}: it needs a newer fastnorm")
        self.check(len(state) == 1 + len(items), f"{len(state)} items", ", ".join(["a format", *items]))
        self.items = state[1:]

    def check(self, is_sound: bool, found: str, expected: object) -> None:
        if not is_sound:
            raise ValueError(f"this {self._owner} has {found}, expected {expected}: its pickle is damaged")

    def array(self, ranks: Collection[int]) -> np.ndarray:
        """What `array_state` put in the first three items."""
        name, shape, data = self.items[:3]
        self.check(isinstance(name, str) and name in _TYPES, f"type {name!r}", f"one of {tuple(_TYPES)}")
        is_shape = (
            isinstance(shape, tuple) and len(shape) in ranks and all(type(size) is int and size >= 0 for size in shape)
        )
        self.check(is_shape, f"shape {shape!r}", f"{' or '.join(map(str, ranks))} sizes")
        self.check(isinstance(data, bytes), f"data of type {type(data).__name__}", "bytes")
        dtype = _TYPES[name]
        nbytes = math.prod(shape) * dtype.itemsize
        self.check(len(data) == nbytes, f"{len(data)} bytes of data", f"{nbytes} for shape {shape}")
        bits = np.frombuffer(data, f"<u{dtype.itemsize}").astype(f"u{dtype.itemsize}", copy=False)
        return bits.view(dtype).reshape(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Starting on a cache line, which NumPy's own arrays do not."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)
