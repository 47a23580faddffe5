"""From what callers pass to what planners take: plain arrays, and checked options."""

import contextlib
import functools
import math
import numbers
import operator
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastnorm._plan.dlpack import from_dlpack
from fastnorm._simd.element import BFLOAT16, FLOATS

ArrayLike: TypeAlias = Any  # whatever np.asarray takes, or a CPU tensor
Axes: TypeAlias = int | Sequence[int]
Outs: TypeAlias = Sequence[np.ndarray | None] | None

MAX_AXES = 64  # NumPy's own limit
_EXPORT_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)  # libraries do not agree on one


class UnsupportedTypeError(TypeError):
    """A type that the kernels do not serve. `matmul`, `sum` and `mean` catch it, and ask NumPy."""


def as_array(name: str, thing: Any) -> np.ndarray:
    """A plain array in native byte order, whose strides are whole elements. It shares memory where it can."""
    if type(thing) is not np.ndarray:
        if isinstance(thing, np.ndarray) and isinstance(thing, np.ma.MaskedArray):
            raise UnsupportedTypeError(f"{name} is a masked array, expected a plain one")
        thing = plain_array(name, thing)
    if not thing.dtype.isnative:
        thing = thing.astype(thing.dtype.newbyteorder("="))
    return thing if has_whole_strides(thing) else thing.copy()


def has_whole_strides(array: np.ndarray) -> bool:
    return not any(stride % (array.itemsize or 1) for stride in array.strides)


def is_torch_tensor(thing: Any) -> bool:
    return isinstance(thing, getattr(sys.modules.get("torch"), "Tensor", ()))


def plain_array(name: str, thing: Any, lasting: bool = False) -> np.ndarray:
    """`np.asarray` that also reads any CPU tensor, and shares its memory.

    A PyTorch tensor stays resizable, which frees that memory: an array that outlives the call must be `lasting`.
    """
    is_torch = is_torch_tensor(thing)
    if is_torch and not thing.is_cpu:
        raise TypeError(f"{name} is on {thing.device}, expected a tensor on the CPU")
    if not is_torch and not hasattr(thing, "__dlpack__"):
        return np.asarray(thing)
    if not is_torch and hasattr(thing, "__array__"):
        with contextlib.suppress(*_EXPORT_ERRORS):  # DLPack has types that this protocol lacks
            return np.asarray(thing)
    try:
        return _torch_array(thing, lasting) if is_torch else from_dlpack(thing)
    except _EXPORT_ERRORS as error:
        raise TypeError(f"{name} cannot be read as an array, expected a dense tensor on the CPU: {error}") from error


class _TorchMemory:
    """A tensor in NumPy's array interface. `Tensor.numpy` would forbid resizing it for good."""

    __slots__ = ("__array_interface__", "_storage")

    def __init__(self, tensor: Any, storage: Any, itemsize: int) -> None:
        self._storage = storage
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": f"V{itemsize}",
            "shape": tensor.shape,
            "strides": None if tensor.is_contiguous() else tuple([step * itemsize for step in tensor.stride()]),
        }


@functools.cache
def _numpy_type(torch_type: Any) -> np.dtype:
    return np.dtype(str(torch_type).removeprefix("torch."))


def _torch_array(tensor: Any, lasting: bool) -> np.ndarray:
    dtype = _numpy_type(tensor.dtype)
    if tensor.is_neg() or tensor.is_conj():
        tensor = tensor.detach().resolve_neg().resolve_conj()
    storage = tensor.untyped_storage()  # which a sparse tensor refuses
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    has_memory = tensor.data_ptr() > tensor.storage_offset() * dtype.itemsize  # unlike autograd's zeros
    if has_memory and not lasting:
        return np.asarray(_TorchMemory(tensor, storage, dtype.itemsize)).view(dtype)
    if dtype == BFLOAT16.dtype:
        tensor = tensor.detach().view(sys.modules["torch"].int16)
    return np.asarray(tensor.numpy(force=True)).view(dtype)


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
    if array.dtype not in FLOATS and array.dtype not in (np.bool_, np.uint8):
        raise TypeError(
            f"mask has type {array.dtype}, expected bool, or uint8 bits for dropout, or floats for attention"
        )
    return array


def as_indices(name: str, thing: Any) -> np.ndarray:
    """A contiguous int64 array, from one of any integer type."""
    array = as_array(name, thing)
    if array.size and array.dtype.kind not in "iu":  # an empty list makes floats
        raise TypeError(f"{name} has type {array.dtype}, expected integers")
    if array.dtype == np.uint64 and (largest := int(array.max(initial=0))) >> 63:
        raise ValueError(f"{name} holds {largest}, expected less than 2**63")
    return array.astype(np.int64, order="C", copy=False)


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


def integers(name: str, value: Any, depth: int = 2) -> Any:
    """None, an int or tuples of ints, `depth` deep: hashable, and never a float that a plan cache takes for one."""
    if value is None or type(value) is int:
        return value
    if type(value) is tuple and depth and len(value) <= MAX_AXES:  # the usual case, which needs no copy
        for item in value:
            if type(item) is not int:
                break
        else:
            return value
    if not (isinstance(value, (tuple, list, range)) or (isinstance(value, np.ndarray) and value.ndim)):
        return integer(name, value)
    if not depth:
        raise TypeError(f"{name} is nested too deeply, expected an integer or a sequence of them")
    if len(value[: MAX_AXES + 1]) > MAX_AXES:  # a range may be too long for len()
        raise ValueError(f"{name} has more than {MAX_AXES} items, expected at most one for each axis")
    return tuple([item if type(item) is int else integers(name, item, depth - 1) for item in value])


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
    """A plain float, and never -0.0. Anything else could change, or pass in a plan cache for a float that it equals."""
    if type(value) is float:
        return value + 0.0
    number = plain_array(name, value) if is_torch_tensor(value) else value
    if isinstance(number, (np.ndarray, np.generic)):
        is_real = number.ndim == 0 and (number.dtype.kind in "bfiu" or number.dtype in FLOATS)
    else:
        is_real = isinstance(number, (int, numbers.Real))  # the abstract class alone is slow to ask
    if not is_real:
        raise TypeError(f"{name} is {value!r}, expected a real number")
    try:
        return float(number) + 0.0
    except OverflowError:
        raise ValueError(f"{name} is too large for a float, expected at most {sys.float_info.max:.3g}") from None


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
