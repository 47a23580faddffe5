"""Awkward ways to lay an array out in memory. Each keeps the shape and type, and all but ``stride_zero`` the values."""

import tempfile

import numpy as np


def at_offset(array, offset):
    """Copy to an address that is ``offset`` bytes past the start of a cache line."""
    buffer = np.empty(array.nbytes + 64 + offset, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, buffer, -buffer.ctypes.data % 64 + offset)
    copy[...] = array
    return copy


def _filled(view, array):
    view[...] = array
    return view


def _junk(shape, dtype):
    """What lies between the elements: NaN where the type has it, so that using any of it shows."""
    return np.full(shape, 1 if dtype.kind in "biu" else np.nan, dtype)


def fortran(array):
    return array.copy("F")


def reversed_axes(array):
    return np.flip(np.flip(array).copy()) if array.ndim else array


def padded_rows(array):
    if not array.ndim:
        return array
    return _filled(_junk((*array.shape[:-1], array.shape[-1] + 3), array.dtype)[..., :-3], array)


def every_other_row(array):
    if not array.ndim:
        return array
    return _filled(_junk((2 * len(array), *array.shape[1:]), array.dtype)[::2], array)


def every_other_element(array):
    return _filled(_junk((*array.shape, 2), array.dtype)[..., 0], array)


def split_heads(array):
    """As from ``x.reshape(T, heads, E).swapaxes(0, 1)``."""
    return array.swapaxes(-2, -3).copy().swapaxes(-2, -3) if array.ndim > 2 else array


def record_field(array):
    """Strides that are no multiple of the element's size."""
    return _filled(np.zeros(array.shape, [("value", array.dtype), ("flag", np.uint8)])["value"], array)


def unaligned(array):
    return at_offset(array, 1)


def stride_zero(array):
    return np.broadcast_to(array[:1], array.shape)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder()) if issubclass(array.dtype.type, np.floating) else array


def memory_mapped(array):
    with tempfile.TemporaryFile() as file:
        file.write(b"odd" + array.tobytes())
        file.flush()
        return np.memmap(file, array.dtype, "r", offset=3, shape=array.shape)


OUTPUT_LAYOUTS = [
    fortran,
    reversed_axes,
    padded_rows,
    every_other_row,
    every_other_element,
    split_heads,
    record_field,
    unaligned,
]
INPUT_LAYOUTS = [*OUTPUT_LAYOUTS, stride_zero, read_only, byte_swapped, memory_mapped]
# Conversion makes these into one of the others, or they are one already but for their owner.
CONVERTED_LAYOUTS = [record_field, read_only, byte_swapped, memory_mapped]
