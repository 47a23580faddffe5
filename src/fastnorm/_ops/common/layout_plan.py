"""An operand's layout in the terms that kernels read: walks and rows."""

from collections.abc import Iterable

from fastnorm._ops.common.rows import Rows, Walk
from fastnorm._plan.operand import Operand, Table, merge_axes
from fastnorm._plan.plan import memory_cycles
from fastnorm._runtime import tuning


def walk(shape: Iterable[int], strides: Iterable[int]) -> Walk:
    (_, stride), *inner = merge_axes(shape, strides) or [(1, 0)]
    return Walk(stride, len(inner), Table([number for axis in reversed(inner) for number in axis]))


def walk_of(operand: Operand, start: int = 0, stop: int | None = None) -> Walk:
    return walk(operand.shape[start:stop], operand.strides[start:stop])


def rows_of(operand: Operand, first_row_axis: int = -1) -> Rows:
    """The axes from this one on must have a `step`."""
    return Rows(operand.data, walk_of(operand, 0, first_row_axis), operand.step(first_row_axis))


def as_rows(*operands: Operand) -> list[Operand]:
    """Equally shaped operands with the longest last axis that they can share."""
    axes = merge_axes(operands[0].shape, *(operand.strides for operand in operands)) or [(1,) * (len(operands) + 1)]
    shape, *strides = zip(*axes, strict=True)
    return [operand.view(shape, own) for operand, own in zip(operands, strides, strict=True)]


def in_memory_order(lead: Operand, *others: Operand) -> list[Operand]:
    """All with their axes in the order in which `lead` has them in memory. The others may lack its first axes."""
    if lead.is_contiguous:
        return [lead, *others]
    axes = lead.memory_order()
    return [each.broadcast_to((1,) * (lead.ndim - each.ndim) + each.shape).transpose(axes) for each in (lead, *others)]


def row_cycles(*operands: Operand) -> int:
    """About how long it takes to pass once over these results of `as_rows`."""
    gathered = sum(operand.size for operand in operands if operand.strides[-1] not in (0, 1))
    rows = operands[0].size // operands[0].shape[-1]
    return memory_cycles(sum(operand.nbytes for operand in operands)) + gathered + rows * tuning.Copies.CYCLES_PER_ROW
