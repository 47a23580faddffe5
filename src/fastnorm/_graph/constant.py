"""The values of a graph's constants, which outlive the graph so that a model packs each weight once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

_Form = TypeVar("_Form")
SMALL = 64  # elements: such a constant is known by its contents, and may take part in the arithmetic of shapes
_KEPT_BYTES = 64 << 10  # a larger result is computed again whenever it is wanted, which is once as a rule
_DEEPEST = 4  # of such recomputing

Maker = Callable[[], np.ndarray]


class Constant:
    """An array, or the way to make it. Once a packed form holds all its values, the plain array is let go."""

    def __init__(self, make: Maker, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype, self.size = shape, dtype, math.prod(shape)
        self.sources: Sequence[Constant] = ()  # of which it is only a rearrangement
        self.packed: Any = None  # a `PackedWeight` that a front end already has of it
        self.packed_bytes = 0  # of the form that a product reads
        self.quantize: str | None = None  # the format in which a product is to pack it
        self._make, self._depth = make, 0
        self._undo: Callable[[np.ndarray], Sequence[np.ndarray]] | None = None
        self._forms: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, array: np.ndarray) -> Constant:
        return cls(lambda: array, array.shape, array.dtype)

    @functools.cached_property
    def key(self) -> Hashable:
        return (self.dtype, self.shape, self.array().tobytes()) if self.size <= SMALL else self

    def array(self) -> np.ndarray:
        """Not to be written."""
        return self._forms["resident"] if "resident" in self._forms else self._make()

    def resident(self) -> np.ndarray:
        """Contiguous, and kept for programs to read."""
        return self.form("resident", lambda: np.require(self._make(), requirements=["C", "A"]))

    def form(self, name: Hashable, make: Callable[[], _Form]) -> _Form:
        """Something made from it, once."""
        if name not in self._forms:
            self._forms[name] = make()
        return self._forms[name]

    def surrender(self, restore: Maker) -> None:
        """Drop the plain values, here and in what they were rearranged from, since `restore` can make them again."""
        if "resident" in self._forms or self.size * self.dtype.itemsize <= _KEPT_BYTES:
            return
        self._make, undo = restore, self._undo
        for index, source in enumerate(self.sources if undo else ()):
            source.surrender(lambda index=index: undo(restore())[index])  # type: ignore[misc]

    def release(self) -> None:
        """Free all that it holds, now that its model is gone: graphs have cycles, and would wait for the collector."""
        stack = [self]
        while stack:
            constant = stack.pop()
            stack += [each for each in constant._forms.values() if isinstance(each, Constant)]
            constant._forms.clear()
            constant.__dict__.pop("_make", None)


def derived(
    name: Hashable,
    sources: Sequence[Constant],
    compute: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: np.dtype,
    undo: Callable[[np.ndarray], Sequence[np.ndarray]] | None = None,
) -> Constant:
    """`compute(*sources)`, which is the same object in every graph of the model. `undo` gives the sources back."""

    def make() -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(compute(*(source.array() for source in sources))).astype(dtype, copy=False)

    def create() -> Constant:
        depth = 1 + max(source._depth for source in sources)
        if depth > _DEEPEST or (math.prod(shape) * dtype.itemsize <= _KEPT_BYTES and not any(map(_is_packed, sources))):
            result = Constant.of(np.array(make()))  # a view would keep all of a large source
        else:
            result = Constant(make, shape, dtype)
            result._depth = depth
        if undo:
            result.sources, result._undo = sources, undo
            result.quantize = sources[0].quantize
        return result

    owner = max(sources, key=lambda source: source.size)
    return owner.form((name, shape, dtype, *(source.key for source in sources)), create)


def _is_packed(constant: Constant) -> bool:
    return constant.packed is not None
