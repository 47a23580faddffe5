"""Steps that many planners need: copying, converting, filling and mapping."""

import itertools
import math
from collections.abc import Sequence

from fastnorm._kernels import elementwise
from fastnorm._kernels.elementwise import PIECE, Copy, Map
from fastnorm._kernels.rows import Rows
from fastnorm._kernels.sites import Planes
from fastnorm._kernels.transpose import Transpose, transpose
from fastnorm._ops.operand import Operand, Shape, merge_axes
from fastnorm._ops.plan import Plan, memory_cycles, streams
from fastnorm._simd.element import FLOATS, Element
from fastnorm._simd.memory import scratch_bytes
from fastnorm._simd.value import ceil_div, round_up

ELEMENT_ALIGN = 256  # threads split elements at whole vectors, cache lines and mask bytes
_CYCLES_PER_ROW = 30
_SHORTEST_TRANSPOSED = 8  # axis: a shorter one is as fast one element at a time


def check_like(x: Operand, **operands: Operand | None) -> None:
    for name, operand in operands.items():
        if operand and operand.shape != x.shape:
            raise ValueError(f"{name} has shape {operand.shape}, expected {x.shape}")


def even_block(count: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal blocks of at most about `most`."""
    return int(round_up(ceil_div(count, ceil_div(count, most)), multiple)) if count else 1


def as_rows(*operands: Operand) -> list[Operand]:
    """Equally shaped operands with the longest last axis that they can share."""
    axes = merge_axes(operands[0].shape, *(operand.strides for operand in operands)) or [(1,) * (len(operands) + 1)]
    shape, *strides = zip(*axes, strict=True)
    return [operand.view(shape, steps) for operand, steps in zip(operands, strides, strict=True)]


def gather_bytes(sources: Sequence[Rows | Planes], count: int) -> int:
    """The scratch that `Rows.buffer` takes."""
    return scratch_bytes(*((source.data.element, count) for source in sources if source.step != 1))


def row_cycles(*operands: Operand) -> int:
    """About how long it takes to pass once over these results of `as_rows`."""
    gathered = sum(operand.size for operand in operands if operand.strides[-1] not in (0, 1))
    rows = operands[0].size // operands[0].shape[-1]
    return memory_cycles(sum(operand.nbytes for operand in operands)) + gathered + rows * _CYCLES_PER_ROW


def _transposition(source: Operand, out: Operand) -> list[int] | None:
    """If the two are contiguous along different long axes: an order that ends with the source's, then out's."""
    long = [axis for axis, size in enumerate(out.shape) if size >= _SHORTEST_TRANSPOSED]
    for axes in itertools.permutations(long, 2) if out.element.dtype in FLOATS else ():
        if source.strides[axes[0]] == out.strides[axes[1]] == 1 and source.strides[axes[1]] not in (0, 1):
            return [*(axis for axis in range(out.ndim) if axis not in axes), *axes]
    return None


def _transpose(plan: Plan, source: Operand, out: Operand) -> None:
    *items, rows, columns = out.shape
    job = Transpose(
        source, source.walk(0, -2), source.strides[-1], out, out.walk(0, -2), out.strides[-2], rows, columns
    )
    units = math.prod([*items, *job.blocks])
    plan.run(transpose, job, units, memory_cycles(4 * out.nbytes), scratch_bytes(job.scratch_piece))


def copy(plan: Plan, source: Operand, out: Operand, divisor: float = 1.0) -> None:
    """out = source / divisor, for any layouts and types. The source broadcasts."""
    if out.size == 0:
        return
    source, out = as_rows(source.broadcast_to(out.shape), out)
    if source.element is out.element and divisor == 1 and (order := _transposition(source, out)):
        _transpose(plan, source.transpose(order), out.transpose(order))
        return
    streaming = streams(source.nbytes + out.nbytes) if out.strides[-1] == 1 else 0
    job = Copy(source.rows(-1), out.shape[-1], divisor, out, out.walk(0, -1), out.strides[-1], streaming)
    scratch = gather_bytes([job.source], PIECE) + scratch_bytes((out.element, PIECE))
    plan.run(elementwise.copy, job, out.size, row_cycles(source, out), scratch, ELEMENT_ALIGN)


def zero(plan: Plan, out: Operand, divisor: float = 1.0) -> None:
    """out = 0 / divisor."""
    word = plan.table([0])
    copy(plan, Operand(word.slot, out.element, (), (), word.offset), out, divisor)


def contiguous(plan: Plan, operand: Operand, element: Element | None = None) -> Operand:
    """`operand` itself if it is contiguous and of this type, or else a copy that is."""
    element = element or operand.element
    if operand.is_contiguous and operand.element is element:
        return operand.view(operand.shape)
    converted = plan.temporary(operand.shape, element)
    copy(plan, operand, converted)
    return converted


def untransposed(plan: Plan, operand: Operand) -> Operand:
    """A contiguous copy of a transposed operand, which is several times faster than gathering its rows."""
    return contiguous(plan, operand) if _transposition(*as_rows(operand, operand.view(operand.shape))) else operand


def parameter(plan: Plan, operand: Operand | None, element: Element) -> Operand:
    """A small array as kernels take it: contiguous in the working type, or null."""
    return contiguous(plan, operand, element.wide) if operand else Operand.null(element.wide)


def gradient(plan: Plan, needed: bool, out: Operand | None, shape: Shape, element: Element) -> Operand | None:
    return plan.result("out", out, shape, element) if needed else None


def map_elements(
    plan: Plan, formula: str, sources: Sequence[Operand], result: Operand, cycles: float, factor: float = 1.0
) -> None:
    """result = formula(*sources), which takes about `cycles` for each element. The sources broadcast."""
    if result.size == 0:
        return
    sources = [untransposed(plan, source) for source in sources]
    out, *sources = as_rows(plan.dense(result, *sources), *(source.broadcast_to(result.shape) for source in sources))
    rows = tuple(source.rows(-1) for source in sources)
    job = Map(formula, rows, out.shape[-1], factor, out, streams(out.nbytes + sum(s.nbytes for s in sources)))
    total = row_cycles(out, *sources) + int(cycles * out.size)
    plan.run(elementwise.map_elements, job, out.size, total, gather_bytes(rows, PIECE), ELEMENT_ALIGN)
