"""Packing a node's weight once, where it cannot change."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnorm.onnx._operator import Operator


def _is_constant(weight: np.ndarray) -> bool:
    """Return whether the array lies in a ``bytes`` object, as the ``raw_data`` of an initializer or a Constant does.

    A node cannot see where its input comes from, and a feed may replace any initializer. Nor does a read-only flag
    prove anything, since the memory may be written through another array.
    """
    owner: object = weight
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        owner = owner.base
    return isinstance(owner, bytes)


class WeightedOperator(Operator):
    """An operator that keeps the packed copy of the last constant weight that it got."""

    # Replaced as a whole, so that threads need no lock. It holds the weight, so that no other gets its address.
    _last: tuple[object, np.ndarray | None, Any] = None, None, None

    def packed(self, weight: np.ndarray, pack: Callable[..., Any], **options: Any) -> Any:
        """Return ``pack(weight, **options)`` if the weight is constant, and else the weight itself."""
        if not _is_constant(weight):
            return weight
        # Not the array's identity: a Transpose or a Reshape of a constant makes a new view at each run.
        key = weight.ctypes.data, weight.shape, weight.strides, weight.dtype, options
        last_key, _, packed = self._last
        if key != last_key:
            packed = pack(weight, **options)
            self._last = key, weight, packed
        return packed
