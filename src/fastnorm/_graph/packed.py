"""Packed weights outside a graph: making one without a large temporary, and single calls on it."""

from collections.abc import Iterable, Iterator

import numpy as np

from fastnorm._ops.common.fault import CODE, CULPRIT, STATUS_WORDS
from fastnorm._ops.gemm.grouped_plan import plan_grouped_linear
from fastnorm._ops.gemm.lookup_plan import plan_rows
from fastnorm._ops.gemm.packed_weight import PackedWeight, joined, parts_of
from fastnorm._ops.gemm.quantized.formats import FORMATS
from fastnorm._plan.operation import operation
from fastnorm._simd.element import BFLOAT16, FLOAT16, FLOAT32
from fastnorm._simd.value import round_up

WHOLE_PANELS = 64  # so many rows fill whole panels on every CPU. Stored stacks depend on it
BLOCK_FORMATS = {name for name, each in FORMATS.items() if each.block}  # those of `pack_quantized`
_PIECE_ELEMENTS = 1 << 19

_rows, _grouped_linear = operation(plan_rows), operation(plan_grouped_linear)


def pieces(rows: int, depth: int) -> Iterator[slice]:
    """Of a matrix's rows, to be packed one at a time and `joined`."""
    step = round_up(_PIECE_ELEMENTS // max(depth, 1) + 1, WHOLE_PANELS)
    return (slice(first, min(first + step, rows)) for first in range(0, max(rows, 1), step))


def narrowest_type(weight: np.ndarray) -> np.dtype:
    """Many checkpoints hold 16-bit values in float32, and those stream from memory twice as fast."""
    matrices = weight if weight.ndim == 3 else [weight]
    for element in (BFLOAT16, FLOAT16) if weight.dtype == FLOAT32.dtype else ():
        parts = (matrix[rows] for matrix in matrices for rows in (slice(1), *pieces(*matrix.shape)))
        with np.errstate(all="ignore"):
            if all(np.array_equal(part.astype(element.dtype), part) for part in parts):
                return element.dtype
    return weight.dtype


def packed_narrowly(weight: np.ndarray) -> PackedWeight:
    if (dtype := narrowest_type(weight)) == weight.dtype:
        return PackedWeight(weight)
    return joined((PackedWeight(weight[rows].astype(dtype)) for rows in pieces(*weight.shape)), len(weight))


def in_whole_panels(rows: np.ndarray) -> np.ndarray:
    """With rows of zeros after them, be they floats or blocks."""
    spare = -len(rows) % WHOLE_PANELS
    return np.concatenate([rows, np.zeros((spare, rows.shape[1]), rows.dtype)]) if spare else rows


def stacked(weights: Iterable[PackedWeight], count: int, features: int) -> PackedWeight:
    """The weight of `grouped_linear`, from each group's `in_whole_panels`."""
    return joined(weights, count * round_up(features, WHOLE_PANELS))


def unstacked(stack: PackedWeight, shape: tuple[int, ...]) -> np.ndarray:
    return stack.unpack().reshape(shape[0], -1, shape[2])[:, : shape[1]]


def look_up(weight: PackedWeight, indices: np.ndarray, wraps: bool, *, out: np.ndarray) -> None:
    (arrays, layout), status = parts_of(weight), np.zeros(STATUS_WORDS, np.int64)
    _rows((layout, wraps), *arrays, indices, out, status)
    if status[CODE]:
        raise IndexError(f"index {status[CULPRIT]} is out of range for a table of {weight.shape[0]} rows")


def grouped_linear(x: np.ndarray, stack: PackedWeight, ends: np.ndarray, *, out: np.ndarray) -> None:
    arrays, layout = parts_of(stack)
    _grouped_linear((layout,), x, *arrays, ends, out)
