"""A convolution's weight, with the layouts in panels that its calls have needed."""

from typing import Any, NamedTuple

import numpy as np

from fastnorm._ops.common.stored import CHECKSUM, StoredState, aligned_zeros, array_state, sealed
from fastnorm._ops.conv.channels.filter_plan import MissingLayoutError, plan_layout
from fastnorm._ops.conv.plan import Packed
from fastnorm._plan.arguments import ArrayLike, as_floats, integer
from fastnorm._plan.operation import operation

_FORMAT = 2  # of a pickle
_ITEMS = {1: ["a type", "a shape", "data", "groups", "transposed"]}
_ITEMS[_FORMAT] = [*_ITEMS[1], CHECKSUM]
MOST_LAYOUTS = 4

_lay_out = operation(plan_layout)


class Kept(NamedTuple):
    """Replaced as a whole, so that calls from other threads need no lock."""

    packed: Packed
    arrays: tuple[np.ndarray | None, ...] = (None,) * MOST_LAYOUTS


class PackedFilter:
    """An immutable copy of a convolution's weight, for any input size and any options. Make one with `pack_filter`.

    A call that needs the weight in another layout makes it, and the filter keeps the last four. In the working type,
    a layout takes the weight's size with its output channels rounded up to a tile's, and up to 4 times that for
    Winograd's method. A pickle holds the plain weight alone, and opens on any CPU and in any later release.

    Attributes
    ----------
    shape : tuple of int
        That of the weight.
    dtype : numpy.dtype
        The weight's own type.

    Examples
    --------
    >>> packed = fn.pack_filter(np.ones((8, 4, 3, 3), np.float16))
    >>> packed.shape, packed.dtype
    ((8, 4, 3, 3), dtype('float16'))
    """

    __slots__ = ("_kept", "_plain")
    __module__ = "fastnorm"  # the name that pickles hold
    _kept: Kept
    _plain: np.ndarray

    def __init__(self, weight: ArrayLike, *, groups: int = 1, transposed: bool = False) -> None:
        plain, groups = as_floats("weight", weight).copy(), integer("groups", groups)
        if not 3 <= plain.ndim <= 5 or 0 in plain.shape[2:]:
            raise ValueError(f"weight has shape {plain.shape}, expected 3 to 5 axes and a kernel that is not empty")
        if groups < 1 or plain.shape[0] % groups:
            raise ValueError(f"groups is {groups}, expected a divisor of weight's first axis, {plain.shape[0]}")
        plain.flags.writeable = False
        object.__setattr__(self, "_plain", plain)
        object.__setattr__(self, "_kept", Kept(Packed(groups, bool(transposed), ())))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._plain.shape

    @property
    def dtype(self) -> np.dtype:
        return self._plain.dtype

    def unpack(self) -> np.ndarray:
        """Return the weight as a new array."""
        return self._plain.copy()

    def _add(self, kept: Kept, missing: MissingLayoutError) -> Kept:
        (groups, transposed, layouts), layout = kept.packed, missing.layout
        array = _lay_out(
            (groups, transposed, layout), self._plain, aligned_zeros((missing.size,), layout.element.dtype)
        )
        kept = Kept(Packed(groups, transposed, (layout, *layouts)[:MOST_LAYOUTS]), (array, *kept.arrays[:-1]))
        object.__setattr__(self, "_kept", kept)
        return kept

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"cannot set {name}: a PackedFilter is immutable")

    def __repr__(self) -> str:
        groups, transposed, _ = self._kept.packed
        return f"PackedFilter(shape={self.shape}, dtype={self.dtype}, groups={groups}, transposed={transposed})"

    def __getstate__(self) -> tuple[Any, ...]:
        return sealed(_FORMAT, *array_state(self._plain), *self._kept.packed[:2])

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        stored = StoredState("PackedFilter", state, _ITEMS)
        groups, transposed = stored.items[3:5]
        stored.check(
            type(groups) is int and type(transposed) is bool, f"options {stored.items[3:5]!r}", "an int and a bool"
        )
        PackedFilter.__init__(self, stored.array([3, 4, 5]), groups=groups, transposed=transposed)


def pack_filter(weight: ArrayLike, *, groups: int = 1, transposed: bool = False) -> PackedFilter:
    """Copy a convolution's weight, so that its calls need not rearrange or transform it each time.

    Parameters
    ----------
    weight : array_like
        As the convolution takes it, with 1 to 3 spatial axes.
    groups : int
    transposed : bool
        Whether it is for a transposed convolution. Like `groups`, it must agree with the calls.

    Returns
    -------
    PackedFilter

    Examples
    --------
    >>> fn.conv1d([[1.0, 2.0, 3.0]], fn.pack_filter([[[1.0, 10.0]]]))
    array([[21., 32.]])
    """
    plain = weight.unpack() if isinstance(weight, PackedFilter) else weight
    return PackedFilter(plain, groups=groups, transposed=transposed)
