"""From what callers pass to what planners take: plain arrays, and checked options."""

import math
import numbers
import operator
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastnorm._simd.element import BFLOAT16, ELEMENTS, FLOATS

ArrayLike: TypeAlias = Any  # whatever np.asarray takes, or a CPU tensor
Axes: TypeAlias = int | Sequence[int]
Outs: TypeAlias = Sequence[np.ndarray | None] | None


class UnsupportedTypeError(TypeError):
    """A type that the kernels do not serve. `matmul`, `sum` and `mean` catch it, and ask NumPy."""


def as_array(name: str, thing: Any) -> np.ndarray:
    """A plain array in native byte order, whose strides are whole elements. It shares memory where it can."""
    if type(thing) is not np.ndarray:
        if isinstance(thing, np.ndarray) and isinstance(thing, np.ma.MaskedArray):
            raise UnsupportedTypeError(f"{name} is a masked array, expected a plain one")
        thing = _foreign_array(name, thing)
    if not thing.dtype.isnative:
        thing = thing.astype(thing.dtype.newbyteorder("="))
    return thing if has_whole_strides(thing) else thing.copy()


def has_whole_strides(array: np.ndarray) -> bool:
    return not any(stride % (array.itemsize or 1) for stride in array.strides)


def _foreign_array(name: str, thing: Any) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch is not None and hasattr(torch, "Tensor") and isinstance(thing, torch.Tensor):
        if thing.device.type != "cpu":
            raise TypeError(f"{name} is on {thing.device}, expected a tensor on the CPU")
        if thing.dtype == torch.bfloat16:  # which neither NumPy's protocol nor its DLPack carries
            return np.asarray(thing.detach().resolve_neg().view(torch.int16).numpy(force=True)).view(BFLOAT16.dtype)
        return np.asarray(thing.numpy(force=True))  # which resolves lazy negation, conjugation and zeros
    if hasattr(thing, "__dlpack__") and not hasattr(thing, "__array__"):
        return np.from_dlpack(thing)
    return np.asarray(thing)


def as_floats(name: str, thing: Any, widen: bool = True) -> np.ndarray:
    """An array of one of the four float types. With `widen`, integers and bools become float64."""
    array = as_array(name, thing)
    if array.dtype in FLOATS:
        return array
    if widen and array.dtype.kind in "biu":
        return array.astype(np.float64)
    raise UnsupportedTypeError(f"{name} has type {array.dtype}, expected float32, float64, float16 or bfloat16")


def as_mask(thing: Any) -> np.ndarray:
    """An array of a type that a planner can look at, and then accept or refuse."""
    array = as_array("mask", thing)
    if array.dtype not in ELEMENTS:
        raise TypeError(
            f"mask has type {array.dtype}, expected bool, or uint8 bits for dropout, or floats for attention"
        )
    return array


def as_output(name: str, thing: Any) -> np.ndarray:
    if not isinstance(thing, np.ndarray) or (type(thing) is not np.ndarray and isinstance(thing, np.ma.MaskedArray)):
        raise UnsupportedTypeError(f"{name} is a {type(thing).__name__}, expected a NumPy array")
    if not thing.flags.writeable:
        raise ValueError(f"{name} is read-only, expected a writable array")
    if thing.dtype.newbyteorder("=") not in FLOATS and thing.dtype not in FLOATS:
        raise UnsupportedTypeError(f"{name} has type {thing.dtype}, expected the result's float type")
    return np.asarray(thing)


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    try:
        if not isinstance(value, (bool, np.bool_)):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} is {value!r}, expected an integer")


def integers(name: str, value: Any) -> Any:
    """None, an int or nested tuples of ints: hashable, and never a float that a plan cache takes for its equal."""
    if value is None or type(value) is int:
        return value
    if isinstance(value, (tuple, list, range)) or (isinstance(value, np.ndarray) and value.ndim):
        return tuple([item if type(item) is int else integers(name, () if item is None else item) for item in value])
    return integer(name, value)


def flat(name: str, value: Any) -> tuple[int, ...]:
    """What `integers` gave, as one tuple of ints."""
    items = (value,) if type(value) is int else value
    if items is None or not all(type(item) is int for item in items):
        raise TypeError(f"{name} is {value!r}, expected an integer or a sequence of them")
    return items


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """Sorted and not negative. None means all."""
    if axis is None:
        return tuple(range(ndim))
    if outside := [item for item in flat("axis", axis) if not -ndim <= item < ndim]:
        raise np.exceptions.AxisError(outside[0], ndim)
    return tuple(sorted(normalize_axis_tuple(axis, ndim, "axis")))


def shape_of(shape: Any) -> tuple[int, ...]:
    sizes = flat("shape", shape)
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape is {shape}, expected no negative size")
    return sizes


def real(name: str, value: Any) -> float:
    """Never -0.0, which a plan cache takes for 0.0."""
    is_scalar = isinstance(value, (np.ndarray, np.generic)) and value.ndim == 0
    if isinstance(value, numbers.Real) or (is_scalar and (value.dtype.kind in "fiu" or value.dtype in FLOATS)):
        return float(value) + 0.0
    raise TypeError(f"{name} is {value!r}, expected a real number")


def finite(name: str, value: Any, least: float = -math.inf) -> float:
    number = real(name, value)
    if not math.isfinite(number) or number < least:
        raise ValueError(
            f"{name} is {number}, expected a finite number" + f" of at least {least}" * (least > -math.inf)
        )
    return number


def one_for_each(name: str, given: Any, count: int) -> Sequence[Any]:
    """The items of `needs=` or of a tuple `out=`."""
    if not isinstance(given, (tuple, list)):
        raise TypeError(f"{name} is a {type(given).__name__}, expected a tuple of {count}")
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} items, expected {count}")
    return given


def needs_of(needs: Any, count: int) -> tuple[bool, ...]:
    return tuple(map(bool, one_for_each("needs", needs, count)))


def outs_of(out: Outs, count: int) -> Sequence[np.ndarray | None]:
    return (None,) * count if out is None else one_for_each("out", out, count)
