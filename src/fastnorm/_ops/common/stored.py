"""Arrays in the pickles of packed weights, which must open on any CPU and may be damaged."""

import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fastnorm._runtime.target import CACHE_LINE
from fastnorm._simd.element import FLOATS

_TYPES = {dtype.name: dtype for dtype in FLOATS}
CHECKSUM = "a checksum"  # the name of the last item, in the formats that have one


def array_state(array: np.ndarray) -> tuple[str, tuple[int, ...], bytes]:
    """The name of the type, the shape, and the elements in C order, little-endian."""
    bits = array.view(f"u{array.itemsize}").astype(f"<u{array.itemsize}", copy=False)
    return array.dtype.name, array.shape, bits.tobytes()


def sealed(*state: Any) -> tuple[Any, ...]:
    """The state, and then a CRC-32 of its items: bytes as they are, and the others as `repr` writes them."""
    checksum = 0
    for item in state:
        checksum = zlib.crc32(item if isinstance(item, bytes) else repr(item).encode(), checksum)
    return *state, checksum


class StoredState:
    """The items after the format of a pickle's state, checked as they are read."""

    def __init__(self, owner: str, state: Any, formats: Mapping[int, Sequence[str]]) -> None:
        """`formats` names the items of each."""
        self._owner = owner
        self.check(
            isinstance(state, tuple) and len(state) > 0 and type(state[0]) is int, "no format", "a tuple led by one"
        )
        self.format, self.items = state[0], state[1:]
        if self.format not in formats:
            known = " or ".join(map(str, formats))
            raise ValueError(f"this {owner} has format {self.format}, expected {known}: it needs a newer fastnorm")
        names = formats[self.format]
        self.check(len(self.items) == len(names), f"{len(state)} items", ", ".join(["a format", *names]))
        if names[-1] == CHECKSUM:
            checksum = sealed(*state[:-1])[-1]
            self.check(state[-1] == checksum, f"checksum {state[-1]!r}", checksum)

    def check(self, is_sound: bool, found: str, expected: object) -> None:
        if not is_sound:
            raise ValueError(f"this {self._owner} has {found}, expected {expected}: its pickle is damaged")

    def name(self, what: str, known: Collection[str]) -> str:
        """The first item."""
        name = self.items[0]
        self.check(isinstance(name, str) and name in known, f"{what} {name!r}", f"one of {tuple(known)}")
        return str(name)

    def shape(self, ranks: Collection[int]) -> tuple[int, ...]:
        """The second."""
        shape = self.items[1]
        is_shape = (
            isinstance(shape, tuple) and len(shape) in ranks and all(type(size) is int and size >= 0 for size in shape)
        )
        self.check(is_shape, f"shape {shape!r}", f"{' or '.join(map(str, ranks))} sizes")
        return tuple(shape)

    def data(self, nbytes: int) -> bytes:
        """The third."""
        shape, data = self.items[1:3]
        self.check(isinstance(data, bytes), f"data of type {type(data).__name__}", "bytes")
        self.check(len(data) == nbytes, f"{len(data)} bytes of data", f"{nbytes} for shape {shape}")
        return bytes(data)

    def array(self, ranks: Collection[int]) -> np.ndarray:
        """What `array_state` put in these three."""
        dtype, shape = _TYPES[self.name("type", _TYPES)], self.shape(ranks)
        data = self.data(math.prod(shape) * dtype.itemsize)
        bits = np.frombuffer(data, f"<u{dtype.itemsize}").astype(f"u{dtype.itemsize}", copy=False)
        return bits.view(dtype).reshape(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Starting on a cache line, which NumPy's own arrays do not."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)
