"""What most planners need: copying, converting and filling."""

import itertools
import math

from fastnorm._ops.common.copying import Copy, copy_elements
from fastnorm._ops.common.layout_plan import as_rows, row_cycles, rows_of, walk_of
from fastnorm._ops.common.transpose import Transpose, transpose
from fastnorm._plan.operand import Operand, Shape, absent
from fastnorm._plan.plan import Plan, memory_cycles, streams
from fastnorm._runtime import tuning
from fastnorm._simd.element import FLOATS, Element
from fastnorm._simd.memory import Pointer


def _transposition(source: Operand, out: Operand) -> list[int] | None:
    """If the two are contiguous along different long axes: an order that ends with the source's, then out's."""
    long = [axis for axis, size in enumerate(out.shape) if size >= tuning.Copies.SHORTEST_TRANSPOSED]
    for axes in itertools.permutations(long, 2) if out.element.dtype in FLOATS else ():
        if source.strides[axes[0]] == out.strides[axes[1]] == 1 and source.strides[axes[1]] not in (0, 1):
            return [*(axis for axis in range(out.ndim) if axis not in axes), *axes]
    return None


def _transpose(plan: Plan, source: Operand, out: Operand) -> None:
    *items, rows, columns = out.shape
    job = Transpose(
        source.data,
        walk_of(source, 0, -2),
        source.strides[-1],
        out.data,
        walk_of(out, 0, -2),
        out.strides[-2],
        rows,
        columns,
    )
    units = math.prod(items) * job.blocks[0] * job.blocks[1]
    plan.run(transpose, job, units, memory_cycles(4 * out.nbytes))


def copy(plan: Plan, source: Operand, out: Operand, divisor: int = 1) -> None:
    """out = source / divisor, for any layouts and types. The source broadcasts."""
    if out.size == 0:
        return
    source, out = as_rows(source.broadcast_to(out.shape), out)
    if source.element is out.element and divisor == 1 and (order := _transposition(source, out)):
        _transpose(plan, source.transpose(order), out.transpose(order))
        return
    streaming = streams(source.nbytes + out.nbytes) if out.strides[-1] == 1 else 0
    job = Copy(rows_of(source), out.shape[-1], divisor, out.data, walk_of(out, 0, -1), out.strides[-1], streaming)
    plan.run(copy_elements, job, out.size, row_cycles(source, out), tuning.Copies.ALIGN)


def zero(plan: Plan, out: Operand, divisor: int = 1) -> None:
    """out = 0 / divisor."""
    copy(plan, plan.zero(out.element), out, divisor)


def contiguous(plan: Plan, operand: Operand, element: Element | None = None) -> Operand:
    """`operand` itself if it is contiguous and of this type, or else a copy that is."""
    element = element or operand.element
    if operand.is_contiguous and operand.element is element:
        return operand.view(operand.shape)
    converted = plan.temporary(operand.shape, element)
    copy(plan, operand, converted)
    return converted


def is_transposed(operand: Operand) -> bool:
    return bool(_transposition(*as_rows(operand, operand.view(operand.shape))))


def untransposed(plan: Plan, operand: Operand) -> Operand:
    """A contiguous copy of a transposed operand, which is several times faster than gathering its rows."""
    return contiguous(plan, operand) if is_transposed(operand) else operand


def parameter(plan: Plan, operand: Operand | None, element: Element) -> Pointer:
    """A small array as kernels take it: contiguous in the working type, or null."""
    return contiguous(plan, operand, element.wide).data if operand else absent(element.wide)


def gradient(plan: Plan, needed: bool, out: Operand | None, shape: Shape, element: Element) -> Operand | None:
    return plan.result("out", out, shape, element) if needed else None


def dense(plan: Plan, result: Operand, *aliases: Operand | None) -> Operand:
    """Contiguous memory for computing `result`. It may be the very same array as one of `aliases`."""
    if not result.is_contiguous:
        staging = plan.temporary(result.shape, result.element)
        plan.deferred.append(lambda: copy(plan, staging, result))
        return staging
    for alias in aliases:
        if alias and alias.is_contiguous and (alias.shape, alias.element) == (result.shape, result.element):
            plan.in_place.add((result.base, alias.base))
    return result.view(result.shape)
